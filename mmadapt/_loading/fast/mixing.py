"""mmdet's mosaic and mixup, with and without a cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch

from mmadapt._loading.fast.deferred import settle
from mmadapt._loading.fast.geometry import RESIZING
from mmadapt._loading.fast.images import (
    DeferredImage,
    Window,
    defer,
    filled,
    is_deferrable,
    pixels_of,
    resized,
    take_over,
)
from mmadapt._loading.fast.known import is_known, name_of
from mmadapt._loading.fast.samples import CachedSample, copy_sample
from mmadapt._loading.fast.twin import Twin, twin_of

_CORNERS = ('top_left', 'top_right', 'bottom_left', 'bottom_right')
_PER_BOX = ('gt_bboxes_labels', 'gt_ignore_flags')


class _Mixing(Twin):
    relies_on = RESIZING

    def accepts(self, results: dict) -> bool:
        others = vars(self).get('results_cache', results.get('mix_results'))
        if others is None or not _is_colour(self.pad_val):
            return False
        samples = (results, *others)
        # A sample was accepted before it became a CachedSample.
        if not all(type(each) is CachedSample or _can_mix(each) for each in samples):
            return False
        return len({'gt_masks' in each for each in samples}) == 1

    def _remember(self, results: dict) -> list[dict]:
        cache = self.results_cache
        cache.append(CachedSample.of(results))
        if len(cache) > self.max_cached_images:
            cache.pop(np.random.randint(0, len(cache) - 1) if self.random_pop else 0)
        return cache


def _is_colour(value: Any) -> bool:
    levels = value if type(value) in (tuple, list) and len(value) == 3 else [value]
    return all(type(n) in (int, float) and 0 <= n <= 255 and n == int(n) for n in levels)


def _can_mix(sample: Any) -> bool:
    return (
        isinstance(sample, dict)
        and is_deferrable(sample.get('img'))
        and hasattr(sample.get('gt_bboxes'), 'is_inside')  # Stock also takes bare arrays.
        and sample.get('gt_masks', ()) is not None
    )


def _join(results: dict, parts: Sequence[dict], boxes: Any, masks: list, shape: tuple) -> None:
    """Give ``results`` those instances of all parts whose boxes are inside the image."""
    inside = boxes.is_inside(list(shape)).numpy()
    for key in _PER_BOX:
        results[key] = np.concatenate([part[key] for part in parts])[inside]
    results.update(gt_bboxes=boxes[inside], img_shape=shape)
    if masks:
        results['gt_masks'] = masks[-1].cat(masks)[inside]


def _moved(masks: Any, shape: tuple[int, int], right: int, down: int) -> Any:
    masks = masks.translate(out_shape=shape, offset=right, direction='horizontal')
    return masks.translate(out_shape=shape, offset=down, direction='vertical')


@twin_of('mmdet.Mosaic')
class Mosaic(_Mixing):
    def accepts(self, results: dict) -> bool:
        centre_is_inside = all(0 <= ratio <= 2 for ratio in self.center_ratio_range)
        is_whole = all(type(side) is int for side in self.img_scale)
        return centre_is_inside and is_whole and super().accepts(results)

    def transform(self, results: dict) -> dict:
        if np.random.uniform(0, 1) <= self.prob:
            others = [results['mix_results'][number] for number in range(3)]
            self._combine(results, others, with_masks=False)
        return results

    def _combine(self, results: dict, others: Sequence[dict], with_masks: bool) -> None:
        width, height = self.img_scale
        centre = [int(np.random.uniform(*self.center_ratio_range) * n) for n in (width, height)]
        parts = [copy_sample(each) if with_masks else each for each in (results, *others)]
        tiles, moves, masks = [], [], []
        for corner, part in zip(_CORNERS, parts):
            image = defer(part['img'])
            ratio = min(height / image.height, width / image.width)
            image = resized(image, int(image.width * ratio), int(image.height * ratio))
            (left, top, right, bottom), crop = self._mosaic_combine(
                corner, centre, (image.width, image.height)
            )
            dx, dy = left - crop[0], top - crop[1]
            tiles.append((image, Window(top, bottom, left, right), dx, dy))
            moves.append((ratio, dx, dy))
            if with_masks:
                scaled = settle(part, 'gt_masks')['gt_masks'].rescale(float(ratio))
                masks.append(_moved(scaled, (2 * width, 2 * height), dx, dy))  # in stock's order
        shape = 2 * height, 2 * width
        boxes = _placed([part['gt_bboxes'] for part in parts], moves)
        if self.bbox_clip_border:
            boxes.clip_(list(shape))
        results['img'] = DeferredImage(*shape, partial(_draw_tiles, tiles, self.pad_val))
        _join(results, parts, boxes, masks, shape)


def _placed(groups: list, moves: list[tuple[float, int, int]]) -> Any:
    """Each group of boxes scaled and then shifted, all joined."""
    kind: Any = type(groups[0])
    is_plain = all(type(each) is kind and each.tensor.dtype == torch.float32 for each in groups)
    if is_plain and name_of(kind) == 'mmdet.HorizontalBoxes' and is_known(kind):
        # The same two roundings, without torch's overhead for each group.
        corners = [
            boxes.tensor.numpy() * np.float32(ratio) + np.array([dx, dy, dx, dy], np.float32)
            for boxes, (ratio, dx, dy) in zip(groups, moves)
        ]
        return kind(torch.from_numpy(np.concatenate(corners)), clone=False)
    groups = [boxes.clone() for boxes in groups]
    for boxes, (ratio, dx, dy) in zip(groups, moves):
        boxes.rescale_([ratio, ratio])
        boxes.translate_([dx, dy])
    return kind.cat(groups, 0)


def _draw_tiles(tiles: list, colour: Any, window: Window) -> np.ndarray:
    canvas = filled(window.bottom - window.top, window.right - window.left, colour)
    for image, place, dx, dy in tiles:
        top, bottom = max(place.top, window.top), min(place.bottom, window.bottom)
        left, right = max(place.left, window.left), min(place.right, window.right)
        if top < bottom and left < right:
            shown = Window(top, bottom, left, right)
            shown.moved(-window.top, -window.left).of(canvas)[:] = image.draw(shown.moved(-dy, -dx))
    return canvas


@twin_of('mmdet.CachedMosaic')
class CachedMosaic(Mosaic):
    def transform(self, results: dict) -> dict:
        cache = self._remember(results)
        if len(cache) > len(_CORNERS) and np.random.uniform(0, 1) <= self.prob:
            others = [cache[index] for index in self.get_indexes(cache)]
            self._combine(results, others, with_masks='gt_masks' in results)
        return results


@twin_of('mmdet.MixUp')
class MixUp(_Mixing):
    def accepts(self, results: dict) -> bool:
        others = results.get('mix_results')
        has_one = 'results_cache' in vars(self) or (others is not None and len(others) == 1)
        return has_one and super().accepts(results)

    def transform(self, results: dict) -> dict:
        self._blend(results, results['mix_results'][0], with_masks=False)
        return results

    def _blend(self, results: dict, other: dict, with_masks: bool) -> None:
        if not len(other['gt_bboxes']):
            return
        jitter = np.random.uniform(*self.ratio_range)
        is_flipped = np.random.uniform(0, 1) > self.flip_ratio
        second, ratio = self._scaled(defer(other['img']), jitter)
        if is_flipped:
            second = np.flip(second, axis=1)
        shape = height, width = results['img'].shape[:2]
        top = np.random.randint(0, second.height - height) if second.height > height else 0
        left = np.random.randint(0, second.width - width) if second.width > width else 0
        shown = self._padded(second[top : top + height, left : left + width].pixels(), *shape)
        # Stock cuts off the mean's fraction, which is 0 or a half. OpenCV rounds to the nearest.
        results['img'] = take_over(
            cv2.addWeighted(pixels_of(results['img']), 0.5, shown, 0.5, -0.25)
        )

        boxes, masks = other['gt_bboxes'], []
        boxes.rescale_([ratio, ratio])
        if self.bbox_clip_border:
            boxes.clip_([second.height, second.width])
        if is_flipped:
            boxes.flip_([second.height, second.width], direction='horizontal')
        boxes = boxes.clone()
        boxes.translate_([-left, -top])
        if self.bbox_clip_border:
            boxes.clip_([height, width])
        if with_masks:
            scaled = settle(other, 'gt_masks')['gt_masks'].rescale(ratio)
            moved = _moved(scaled.flip() if is_flipped else scaled, shape, -left, -top)
            masks = [settle(results, 'gt_masks')['gt_masks'], moved]
        _join(results, [results, other], boxes.cat((results['gt_bboxes'], boxes), 0), masks, shape)

    def _scaled(self, image: DeferredImage, jitter: float) -> tuple[Any, float]:
        """The image fitted into ``dynamic_scale`` and then resized by ``jitter``, and its scale."""
        width, height = self.dynamic_scale
        ratio = min(height / image.height, width / image.width)
        image = resized(image, int(image.width * ratio), int(image.height * ratio))
        canvas = self._padded(image.pixels(), height, width)
        size = int(width * jitter), int(height * jitter)
        # Stock's canvas has the type of this product, which is float64 by default.
        dtype = (np.ones(3, np.uint8) * self.pad_val).dtype
        if size == (width, height) or dtype == np.uint8:
            return resized(take_over(canvas), *size), ratio * jitter
        # One channel at a time gives the same values, and stays in the processor's cache.
        planes = [cv2.resize(each.astype(dtype), size) for each in cv2.split(canvas)]

        def draw(window: Window) -> np.ndarray:
            return cv2.merge([window.of(each).astype(np.uint8) for each in planes])

        return DeferredImage(size[1], size[0], draw), ratio * jitter

    def _padded(self, pixels: np.ndarray, height: int, width: int) -> np.ndarray:
        if pixels.shape[:2] == (height, width):
            return pixels
        canvas = filled(height, width, self.pad_val)
        canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
        return canvas


@twin_of('mmdet.CachedMixUp')
class CachedMixUp(MixUp):
    def transform(self, results: dict) -> dict:
        cache = self._remember(results)
        if len(cache) > 1 and np.random.uniform(0, 1) <= self.prob:
            other = copy_sample(cache[self.get_indexes(cache)])
            self._blend(results, other, with_masks='gt_masks' in results)
        return results
