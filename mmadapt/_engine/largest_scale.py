"""Pinning random resizes to their largest scale, which a few random draws would miss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from mmadapt._engine.config import class_names
from mmadapt._engine.datasets import walk_datasets


def _pin_random_resize(transform: Any) -> None:
    if isinstance(transform.scale[0], int):
        transform.ratio_range = (max(transform.ratio_range),) * 2
    else:
        transform.scale = [tuple(map(max, *transform.scale))] * 2


def _pin_choice(transform: Any) -> None:
    def area(scale: Any) -> float:
        return math.prod(scale) if isinstance(scale, (list, tuple)) else scale**2

    transform.scales = [max(transform.scales, key=area)]


def _pin_rescale(transform: Any) -> None:
    transform.scale_range = (max(transform.scale_range),) * 2


_PINS: Mapping[str, Callable[[Any], None]] = {
    'RandomResize': _pin_random_resize,
    'RandomChoiceResize': _pin_choice,
    'RandomRescale': _pin_rescale,
}


def pin_transforms(scratch_dataset: Any) -> bool:
    """Pin the random resizes of a scratch copy, and tell whether it had any."""
    pinned = False
    for layer in walk_datasets(scratch_dataset):
        for transform in _transforms_in(getattr(layer, 'pipeline', None)):
            for name in _PINS.keys() & class_names(type(transform)):
                _PINS[name](transform)
                pinned = True
    return pinned


def _transforms_in(node: Any) -> Iterator[Any]:
    if isinstance(node, (Mapping, list, tuple)):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _transforms_in(child)
    elif node is not None:
        yield node
        for name in ('transforms', 'branch_pipelines'):
            yield from _transforms_in(getattr(node, name, None))


def pin_batch_augments(model: nn.Module) -> None:
    """Pin the resizes that happen inside the model. A snapshot undoes this."""
    for module in model.modules():
        if 'BatchSyncRandomResize' in class_names(type(module)):
            module.register_forward_pre_hook(_use_largest_input_size)


def _use_largest_input_size(augment: Any, arguments: tuple[Any, ...]) -> None:
    height, width = arguments[0].shape[-2:]
    steps, divisor = max(augment._random_size_range), augment._size_divisor
    # The first iterations run at the pipeline's own size, which may be the larger.
    largest = (divisor * steps, divisor * int(width / height * steps))
    augment._input_size = max(largest, (height, width), key=math.prod)
