"""The two ends of a pipeline: loading a sample, and packing it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cv2
import numpy as np

from mmadapt._loading.fast.deferred import Deferred, settle
from mmadapt._loading.fast.images import is_deferrable, pixels_of, take_over
from mmadapt._loading.fast.masks import DeferredMasks, Patch
from mmadapt._loading.fast.twin import Twin, twin_of

_decoded: ContextVar[dict | None] = ContextVar('decoded', default=None)


@contextmanager
def decoding_once() -> Iterator[None]:
    """For the making of one sample. Mixup reads a file to see its boxes, and then again."""
    token = _decoded.set({})
    try:
        yield
    finally:
        _decoded.reset(token)


@twin_of('mmcv.LoadImageFromFile')
class LoadImage(Twin):
    def transform(self, results: dict) -> Any:
        decoded, key = _decoded.get(), (id(vars(self)), str(results['img_path']))
        if decoded and key in decoded:
            image = decoded[key]
            results.update(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])
            return results
        if super().transform(results) is None:
            return None
        if is_deferrable(image := results['img']) and image.flags.c_contiguous:
            results['img'] = take_over(image)
            if decoded is not None:
                decoded[key] = results['img']
        return results


@twin_of('mmdet.LoadAnnotations')
class LoadInstances(Twin):
    relies_on = ('mmdet.structures.mask:BitmapMasks',)

    def transform(self, results: dict) -> dict:
        return super().transform(settle(results, 'instances'))

    def _load_masks(self, results: dict) -> None:
        from mmdet.structures.mask import BitmapMasks
        from pycocotools import mask as coco

        if not self.poly2mask:
            super()._load_masks(results)
            return
        shape, patches = tuple(results['ori_shape']), []
        for annotation in self._process_masks(results):
            if isinstance(annotation, list):
                code = coco.merge(coco.frPyObjects(annotation, *shape))['counts']
                patches.append(Patch.of_runs(code, shape[0]))
                continue
            mask = self._poly2mask(annotation, *shape)
            if mask.shape != shape:  # A crowd's mask has a size of its own, which may be wrong.
                super()._load_masks(results)
                return
            patches.append(Patch.of_columns(mask.T))
        results['gt_masks'] = DeferredMasks.of(BitmapMasks, patches, *shape)


@twin_of('mmseg.LoadAnnotations')
class LoadLabelMap(Twin):
    """It does not look at the image, which can therefore stay deferred."""


@twin_of('mmdet.PackDetInputs', 'mmseg.PackSegInputs', 'mmpretrain.PackInputs')
class Pack(Twin):
    def accepts(self, results: dict) -> bool:
        named = (*self.meta_keys, *vars(self).get('algorithm_keys', ()))
        passes_on = any(key == 'img' or isinstance(results.get(key), Deferred) for key in named)
        packs_image = vars(self).get('input_key', 'img') == 'img'
        return packs_image and not passes_on and 'mix_results' not in results

    def transform(self, results: dict) -> dict:
        image = results.get('img')
        if is_deferrable(image):
            planes = np.empty((3, *results['img'].shape[:2]), np.uint8)
            cv2.split(pixels_of(image), list(planes))
            # Stock puts the channels first, which for this view needs no copy.
            results = {**results, 'img': planes.transpose(1, 2, 0)}
        packed = super().transform(results)
        for name in ('gt_instances', 'ignored_instances'):
            instances = packed['data_samples'].get(name)
            if instances is not None and isinstance(instances.get('masks'), Deferred):
                instances.masks = instances.masks.settle()
        return packed
