"""Stand-ins for ImageNet, COCO, ADE20K and Cityscapes, with their layouts, sizes and formats."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1]))
from image_data import label_map, picture, polygon

_INSTANCES_PER_IMAGE = 7.3  # as in COCO


def make_data(root: Path) -> None:
    rng = np.random.default_rng(0)
    for make in (_imagenet, _coco, _ade20k, _cityscapes):
        make(root, rng)


def _sizes(count: int, shares: dict[tuple[int, int], float]) -> Iterator[tuple[int, int]]:
    for size, share in shares.items():
        yield from [size] * round(count * share)


def _save(path: Path, pixels: np.ndarray, **options: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def _imagenet(root: Path, rng: np.random.Generator) -> None:
    shares = {(500, 375): 0.45, (500, 333): 0.25, (375, 500): 0.17, (300, 225): 0.1}
    for number, size in enumerate(_sizes(96, shares | {(1024, 768): 0.03})):
        path = root / f'imagenet/train/n{number % 4}/{number}.JPEG'
        _save(path, picture(rng, *size, grain=5), quality=96, subsampling=0)


def _coco(root: Path, rng: np.random.Generator) -> None:
    shares = {(640, 480): 0.35, (640, 427): 0.3, (480, 640): 0.2, (500, 375): 0.1, (612, 612): 0.05}
    images, annotations = [], []
    for number, (width, height) in enumerate(_sizes(80, shares)):
        path = root / f'coco/train2017/{number}.jpg'
        _save(path, picture(rng, width, height, grain=4), quality=96, subsampling=0)
        images.append(dict(id=number, file_name=path.name, width=width, height=height))
        for _ in range(rng.geometric(1 / _INSTANCES_PER_IMAGE)):
            points = polygon(rng, width, height)
            box = [*points.min(0), *np.ptp(points, axis=0)]
            annotations.append(
                dict(id=len(annotations), image_id=number, category_id=1, bbox=box)
                | dict(area=box[2] * box[3], iscrowd=0, segmentation=[points.ravel().tolist()])
            )
    content = dict(images=images, annotations=annotations, categories=[dict(id=1, name='person')])
    (root / 'coco/annotations').mkdir()
    (root / 'coco/annotations/instances_train2017.json').write_text(json.dumps(content))


def _ade20k(root: Path, rng: np.random.Generator) -> None:
    folder = root / 'ade/ADEChallengeData2016'
    shares = {(683, 512): 0.55, (512, 683): 0.1, (256, 256): 0.2, (400, 300): 0.15}
    for number, size in enumerate(_sizes(60, shares)):
        _save(folder / f'images/training/{number}.jpg', picture(rng, *size, grain=3), quality=75)
        _save(folder / f'annotations/training/{number}.png', label_map(rng, *size, range(151)))


def _cityscapes(root: Path, rng: np.random.Generator) -> None:
    folder, size = root / 'cityscapes', (2048, 1024)
    for number in range(4):
        path = folder / f'leftImg8bit/train/a/{number}_leftImg8bit.png'
        _save(path, picture(rng, *size, grain=0))
        path = folder / f'gtFine/train/a/{number}_gtFine_labelTrainIds.png'
        _save(path, label_map(rng, *size, [*range(19), 255]))
