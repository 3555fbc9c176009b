"""The recipes' augmentations in albumentations, where it has them. Its samples are not stock's."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))
from setup_env import ROOT, STACKS, pip_install, run_step


def install_peer() -> None:
    folder, pins = ROOT / '.envs' / 'image-peers', STACKS / 'image-peers.txt'

    def install() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        pip_install(sys.executable, '--no-deps', '--no-compile', '--target', folder, '-r', pins)

    run_step(folder / '.stamp', [pins, Path(sys.executable)], install)
    sys.path.insert(0, str(folder))
    os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'


def peer_transform(name: str) -> Albumentations | None:
    """What replaces all between loading and packing. It has neither mixup nor RandAugment."""
    import albumentations as A

    flip = A.HorizontalFlip()
    if name == 'ResNet-50':
        return Albumentations(A.Compose([A.RandomResizedCrop((224, 224)), flip]))
    if name in ('Faster R-CNN', 'Mask R-CNN'):
        boxes = A.BboxParams('pascal_voc', clip=True, filter_invalid_bboxes=False)
        return Albumentations(A.Compose([A.SmallestMaxSize(800), flip], bbox_params=boxes))
    if name in ('ADE20K', 'Cityscapes'):
        short, crop = (512, (512, 512)) if name == 'ADE20K' else (1024, (512, 1024))
        steps = [
            A.SmallestMaxSize(list(range(short // 2, 2 * short))),
            A.RandomCrop(*crop, pad_if_needed=True, border_mode=cv2.BORDER_CONSTANT),
            flip,
            A.RandomBrightnessContrast(0.125, 0.5, p=0.75),
            A.HueSaturationValue(18, 60, 0, p=0.75),
        ]
        return Albumentations(A.Compose(steps))
    return None


class Albumentations:
    def __init__(self, compose: Any) -> None:
        self._compose = compose

    def __call__(self, results: dict) -> dict:
        given = dict(image=results['img'])
        if 'gt_seg_map' in results:
            given['mask'] = results['gt_seg_map']
        if 'gt_masks' in results:
            given['masks'] = results['gt_masks'].masks
        if 'gt_bboxes' in results:
            given['bboxes'] = results['gt_bboxes'].numpy()
        made = self._compose(**given)
        results.update(img=made['image'], img_shape=made['image'].shape[:2])
        if 'mask' in made:
            results['gt_seg_map'] = made['mask']
        if 'masks' in made:
            masks = results['gt_masks']
            masks.masks, (masks.height, masks.width) = (
                np.asarray(made['masks']),
                results['img_shape'],
            )
        if 'bboxes' in made:
            results['gt_bboxes'] = type(results['gt_bboxes'])(made['bboxes'])
        return results
