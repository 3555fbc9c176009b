"""Reading the sizes and instance counts of a data set from its annotations."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mmadapt._engine.config import class_names
from mmadapt._engine.datasets import inner_datasets

INSTANCES, WIDTH, HEIGHT = range(3)
_GLANCE = 64


def scan_annotations(dataset: Any, *, read_headers: bool = False) -> np.ndarray:
    """The instances, width and height of every sample, as three columns; 0 where unknown.

    Args:
        dataset: Any data set. Wrappers that repeat samples cost no extra reads.
        read_headers: Open the header of each segmentation image, whose size is not annotated.
    """
    names = class_names(type(dataset))
    if {'ConcatDataset', 'RepeatDataset', 'ClassBalancedDataset'}.intersection(names):
        parts = inner_datasets(dataset)
        inner = np.concatenate([scan_annotations(one, read_headers=read_headers) for one in parts])
        if 'RepeatDataset' in names:
            return np.tile(inner, (dataset.times, 1))
        return inner[dataset.repeat_indices] if 'ClassBalancedDataset' in names else inner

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
