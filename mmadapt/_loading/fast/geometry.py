"""Resizing, cropping, flipping and padding. Stock code moves the boxes and makes the draws."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import cv2
import mmcv
import numpy as np

from mmadapt._loading.fast.deferred import settle
from mmadapt._loading.fast.images import defer, is_deferrable, pixels_of, resized, take_over
from mmadapt._loading.fast.twin import Twin, twin_of

RESIZING = ('mmcv:imresize', 'mmcv:imrescale', 'mmcv:rescale_size')
_MOST_COUNTED = 2**24  # OpenCV counts pixels in float32.


@twin_of('mmcv.Resize', 'mmdet.Resize', 'mmseg.Resize')
class Resize(Twin):
    relies_on = RESIZING

    def _resize_img(self, results: dict) -> None:
        image, size = results.get('img'), results['scale']
        is_known = (self.interpolation, self.backend) == ('bilinear', 'cv2')
        if not (is_known and is_deferrable(image) and (self.keep_ratio or _is_size(size))):
            super()._resize_img(settle(results, 'img'))
            return
        height, width = results['img'].shape[:2]
        if self.keep_ratio:
            size = mmcv.rescale_size((width, height), size)
        results['img'] = resized(defer(image), int(size[0]), int(size[1]))
        results['img_shape'] = results['img'].shape[:2]
        results['scale_factor'] = size[0] / width, size[1] / height
        results['keep_ratio'] = self.keep_ratio


def _is_size(size: Any) -> bool:
    return type(size) is tuple and len(size) == 2 and all(isinstance(n, Integral) for n in size)


@twin_of('mmcv.RandomFlip', 'mmdet.RandomFlip', 'mmseg.RandomFlip')
class Flip(Twin):
    """Whatever reads stock's flipped view has to copy it, one pixel at a time."""

    relies_on = ('mmcv:imflip',)

    def _choose_direction(self) -> Any:
        if (
            type(self.direction) is not str
            or type(self.prob) is not float
            or not 0 <= self.prob <= 1
        ):
            return super()._choose_direction()
        # The one draw and the sum of np.random.choice, which spends far longer on its checks.
        share = self.prob / (self.prob + (1 - self.prob))
        return self.direction if np.random.random_sample() < share else None

    def _flip(self, results: dict) -> None:
        if is_deferrable(results['img']):
            results['img'] = defer(results['img'])
        super()._flip(results)


@twin_of('mmcv.Pad', 'mmdet.Pad')
class Pad(Twin):
    relies_on = ('mmcv:impad',)

    def _pad_img(self, results: dict) -> None:
        results['img'] = pixels_of(results['img'])
        super()._pad_img(results)
        if is_deferrable(results['img']):
            results['img'] = take_over(results['img'])


@twin_of('mmdet.RandomAffine')
class Affine(Twin):
    """It only reads the image and makes a new one, so neither needs a copy."""

    def accepts(self, results: dict) -> bool:
        return is_deferrable(results.get('img'))

    def transform(self, results: dict) -> dict:
        results['img'] = pixels_of(results['img'])
        results = super().transform(results)
        results['img'] = take_over(results['img'])
        return results


@twin_of('mmdet.RandomCrop', 'mmdet.FilterAnnotations')
class Unchanged(Twin):
    """Stock's own code works on deferred images and masks."""


@twin_of('mmseg.RandomCrop')
class SegmentationCrop(Twin):
    def crop_bbox(self, results: dict) -> Any:
        labels = results.get('gt_seg_map')
        is_map = type(labels) is np.ndarray and labels.dtype == np.uint8
        fits = is_map and labels.shape == results['img'].shape[:2]  # type: ignore[union-attr]
        if self.cat_max_ratio >= 1 or not fits or np.prod(self.crop_size) > _MOST_COUNTED:
            return super().crop_bbox(results)
        box = self._draw_box(results['img'].shape)
        for _ in range(10):
            if self._is_mixed(self.crop(labels, box)):
                break
            box = self._draw_box(results['img'].shape)
        return box

    def _draw_box(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        height, width = self.crop_size
        top = np.random.randint(0, max(shape[0] - height, 0) + 1)
        left = np.random.randint(0, max(shape[1] - width, 0) + 1)
        return top, top + height, left, left + width

    def _is_mixed(self, labels: np.ndarray) -> bool:
        """Stock sorts the pixels to count them."""
        areas = cv2.calcHist([labels], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        areas = areas[(areas > 0) & (np.arange(256) != self.ignore_index)]
        return len(areas) > 1 and areas.max() / areas.sum() < self.cat_max_ratio


@twin_of('mmpretrain.RandomResizedCrop')
class ResizedCrop(Twin):
    relies_on = (*RESIZING, 'mmcv:imcrop')

    def accepts(self, results: dict) -> bool:
        return is_deferrable(results.get('img'))

    def transform(self, results: dict) -> dict:
        top, left, height, width = self.rand_crop_params(results['img'])
        box = np.array([left, top, left + width - 1, top + height - 1])
        crop = mmcv.imcrop(pixels_of(results['img']), box)
        if self.backend == 'pillow':  # It reads a view one pixel at a time.
            crop = np.ascontiguousarray(crop)
        size = tuple(self.scale[::-1])
        image = mmcv.imresize(crop, size, interpolation=self.interpolation, backend=self.backend)
        results.update(img=image, img_shape=image.shape)
        return results
