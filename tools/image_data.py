"""Synthetic pictures and annotations, for the benchmark, audit and tests of FastPipelineHook."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.dataset import BaseDataset
from PIL import Image

# How each awkward image is stored: its mode, its format and its EXIF orientation.
_STORAGE = [
    ('RGB', 'jpg', 1),
    ('L', 'jpg', 1),
    ('P', 'png', 1),
    ('RGB', 'jpg', 6),
    ('RGBA', 'png', 1),
    ('RGB', 'jpg', 3),
    ('I;16', 'png', 1),
    ('CMYK', 'jpg', 1),
]
_ORIENTATION_TAG, _QUARTER_TURN = 0x0112, 6


def picture(rng: np.random.Generator, width: int, height: int, grain: float) -> np.ndarray:
    """Detail at every scale, as in a photo. ``grain`` sets how well it compresses."""
    image = rng.normal(128, 45, (3, 4, 3)).astype(np.float32)
    for divisor in (64, 16, 4):
        size = max(width // divisor, 1), max(height // divisor, 1)
        image = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
        image += rng.normal(0, 2.5 * divisor**0.6, (*size[::-1], 1))
        image += rng.normal(0, 0.3 * divisor, image.shape)
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
    image += grain * rng.standard_normal((height, width, 1), np.float32)
    return image.clip(0, 255).astype(np.uint8)


def polygon(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """An outline of 24 points, from a hundredth to a third of the image in radius."""
    radii = max(width, height) * np.exp(rng.uniform(np.log(0.01), np.log(0.33)))
    radii = radii * rng.uniform(0.7, 1.3, 2) * rng.uniform(0.8, 1, (24, 1))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    points = rng.uniform(0.1, 0.9, 2) * (width, height)
    points = points + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
    return points.clip(0, (width, height)).round(2)


def label_map(rng: np.random.Generator, width: int, height: int, labels: Sequence[int]) -> Any:
    """Two large regions, such as a wall and a floor, with objects on them."""
    canvas = np.full((height, width), rng.choice(labels), np.uint8)
    canvas[int(height * rng.uniform(0.3, 0.7)) :] = rng.choice(labels)
    for _ in range(25):
        cv2.fillPoly(
            canvas, [polygon(rng, width, height).astype(np.int32)], int(rng.choice(labels))
        )
    return canvas


def awkward_records(folder: Path, sizes: Sequence[tuple[int, int]], seed: int = 0) -> list[dict]:
    """Records for every task, over grey, palette, 16-bit and EXIF-rotated files among others.

    Some have no instances, some crowds with run-length masks, and some a single label.
    """
    rng, records = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number, (width, height) in enumerate(sizes):
        mode, suffix, orientation = _STORAGE[number % len(_STORAGE)]
        path, map_path = folder / f'{number}.{suffix}', folder / f'{number}_labels.png'
        noise = rng.normal(0, 60, (height, width, 3))  # for every hue, and both ends of the range
        pixels = (picture(rng, width, height, grain=0) + noise).clip(0, 255).astype(np.uint8)
        _save(pixels, path, mode, orientation)
        labels = label_map(rng, width, height, [3] if number % 7 == 6 else [0, 1, 2, 3, 254, 255])
        Image.fromarray(labels).convert('P' if number % 2 else 'L').save(map_path)
        count = 0 if number % 5 == 4 else rng.integers(1, 6)
        records.append(
            dict(
                img_path=str(path),
                img_id=number,
                width=width,
                height=height,
                gt_label=number % 4,
                instances=[_instance(rng, width, height) for _ in range(count)],
                seg_map_path=str(map_path),
                seg_fields=[],
                reduce_zero_label=False,
            )
        )
    return records


def _save(pixels: np.ndarray, path: Path, mode: str, orientation: int) -> None:
    if orientation == _QUARTER_TURN:  # So that it has the record's size once it is turned.
        pixels = np.rot90(pixels).copy()
    if mode == 'I;16':
        image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)
    else:
        image = Image.fromarray(pixels).convert(mode)
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    image.save(path, exif=exif)


def _instance(rng: np.random.Generator, width: int, height: int) -> dict:
    from pycocotools import mask as coco

    outlines = [polygon(rng, width, height) for _ in range(rng.integers(1, 3))]
    points, mask = np.concatenate(outlines), [outline.ravel().tolist() for outline in outlines]
    kind = rng.choice(['polygons', 'compressed', 'counts', 'broken'], p=[0.7, 0.1, 0.1, 0.1])
    if kind == 'compressed':
        counts = coco.merge(coco.frPyObjects(mask, height, width))['counts'].decode()
        mask = dict(size=[height, width], counts=counts)
    elif kind == 'counts':
        ends = [*sorted(rng.integers(width * height, size=6)), width * height]
        mask = dict(size=[height, width], counts=np.diff(ends, prepend=0).tolist())
    elif kind == 'broken':
        mask = [mask[0][:4]]
    return dict(
        bbox=[*points.min(0).tolist(), *points.max(0).tolist()],
        bbox_label=int(rng.integers(4)),
        ignore_flag=int(kind == 'counts'),
        mask=mask,
    )


class Records(BaseDataset):
    """A data set of given records."""

    def __init__(self, records: list[dict], pipeline: Sequence[Any], **options: Any) -> None:
        self._records = records
        super().__init__(pipeline=list(pipeline), **options)

    def load_data_list(self) -> list[dict]:
        return list(self._records)
