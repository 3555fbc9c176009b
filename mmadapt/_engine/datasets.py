"""Looking inside data sets without disturbing them: annotations, and copies to experiment on."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from mmengine.dataset import Compose

from mmadapt._engine.config import class_names

INSTANCES, WIDTH, HEIGHT = range(3)
_GLANCE = 64


def scan_annotations(dataset: Any, *, read_headers: bool = False) -> np.ndarray:
    """The instances, width and height of every sample, as three columns; 0 where unknown.

    Args:
        dataset: Any data set. Wrappers that repeat samples cost no extra reads.
        read_headers: Open the header of each segmentation image, whose size is not annotated.
    """
    names = class_names(type(dataset))
    if 'ConcatDataset' in names:
        parts = [scan_annotations(part, read_headers=read_headers) for part in dataset.datasets]
        return np.concatenate(parts)
    if 'RepeatDataset' in names:
        inner = scan_annotations(dataset.dataset, read_headers=read_headers)
        return np.tile(inner, (dataset.times, 1))
    if 'ClassBalancedDataset' in names:
        return scan_annotations(dataset.dataset, read_headers=read_headers)[dataset.repeat_indices]

    count = len(dataset)
    table = np.zeros((count, 3), dtype=np.int32)
    if not hasattr(dataset, 'get_data_info'):
        return table
    glance = range(0, count, max(count // _GLANCE, 1))
    if any(any(_describe(dataset.get_data_info(index), read_headers)) for index in glance):
        # Unpickling annotations makes no cycles, and the collector would double its cost.
        collecting = gc.isenabled()
        gc.disable()
        try:
            for index in range(count):
                table[index] = _describe(dataset.get_data_info(index), read_headers)
        finally:
            if collecting:
                gc.enable()
    return table


def _describe(info: Mapping[str, Any], read_headers: bool) -> tuple[int, int, int]:
    width, height = info.get('width') or 0, info.get('height') or 0
    if not width and read_headers and 'seg_fields' in info:
        width, height = _image_size(info['img_path'])
    instances = info.get('instances')
    return (0 if instances is None else len(instances)), width, height


def _image_size(path: str) -> tuple[int, int]:
    from PIL import Image

    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.size
    return 0, 0


def scratch_copy(dataset: Any) -> Any:
    """A copy that shares the annotations and has transforms of its own.

    Transforms such as ``CachedMosaic`` remember the samples that pass through them.
    """
    if type(dataset).__name__ == '_SlicedDataset':
        return type(dataset)(scratch_copy(dataset._dataset), len(dataset))
    twin = copy.copy(dataset)
    for name, value in getattr(dataset, '__dict__', {}).items():
        if name == 'dataset' and hasattr(value, '__getitem__'):
            twin.dataset = scratch_copy(value)
        elif name == 'datasets':
            twin.datasets = [scratch_copy(part) for part in value]
        elif name in ('pipeline', 'transform', 'transforms') or _is_generator(value):
            setattr(twin, name, copy.deepcopy(value))
    return twin


def _is_generator(value: Any) -> bool:
    return type(value).__name__ in ('Generator', 'RandomState', 'Random')


def layers_of(dataset: Any) -> Iterator[Any]:
    """A data set and those that it wraps."""
    yield dataset
    attributes = getattr(dataset, '__dict__', {})
    for inner in (
        attributes.get('dataset'),
        attributes.get('_dataset'),
        *attributes.get('datasets', ()),
    ):
        if hasattr(inner, '__getitem__'):
            yield from layers_of(inner)


def switched_copies(dataset: Any, hooks: list[Any]) -> Iterator[Any]:
    """A scratch copy for each pipeline that one of the hooks will turn on later."""
    for hook in hooks:
        names = class_names(type(hook))
        if 'YOLOXModeSwitchHook' in names and hasattr(dataset, 'update_skip_type_keys'):
            twin = scratch_copy(dataset)
            twin.update_skip_type_keys(hook.skip_type_keys)
            yield twin
        elif 'PipelineSwitchHook' in names:
            twin = scratch_copy(dataset)
            twin.pipeline = Compose(copy.deepcopy(hook.switch_pipeline))
            yield twin
        elif 'SwitchRecipeHook' in names:
            for recipe in hook.schedule.values():
                if 'train_pipeline' in recipe:
                    twin = scratch_copy(dataset)
                    for layer in layers_of(twin):
                        if hasattr(layer, 'pipeline'):
                            layer.pipeline = copy.deepcopy(recipe['train_pipeline'])
                    yield twin
