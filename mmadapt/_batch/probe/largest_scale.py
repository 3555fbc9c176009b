"""Pinning random resizes to their largest scale, which a few random draws would miss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from mmadapt._engine.config import class_names
from mmadapt._engine.datasets import walk_datasets
from mmadapt._engine.patch import Patch


def _pin_random_resize(transform: Any) -> Patch:
    if isinstance(transform.scale[0], int):
        return Patch(transform, 'ratio_range', (max(transform.ratio_range),) * 2)
    return Patch(transform, 'scale', [tuple(map(max, *transform.scale))] * 2)


def _pin_choice(transform: Any) -> Patch:
    def area(scale: Any) -> float:
        return math.prod(scale) if isinstance(scale, (list, tuple)) else scale**2

    return Patch(transform, 'scales', [max(transform.scales, key=area)])


def _pin_rescale(transform: Any) -> Patch:
    return Patch(transform, 'scale_range', (max(transform.scale_range),) * 2)


_PINS: Mapping[str, Callable[[Any], Patch]] = {
    'RandomResize': _pin_random_resize,
    'RandomChoiceResize': _pin_choice,
    'RandomRescale': _pin_rescale,
}


@contextmanager
def pinned_transforms(dataset: Any) -> Iterator[bool]:
    """Pin the random resizes of a data set for a while. Yields whether it has any."""
    with ExitStack() as stack:
        pins = [
            stack.enter_context(_PINS[name](transform))
            for layer in walk_datasets(dataset)
            for attribute in ('pipeline', 'transform', 'transforms')
            for transform in _transforms_in(getattr(layer, '__dict__', {}).get(attribute))
            for name in _PINS.keys() & class_names(type(transform))
        ]
        yield bool(pins)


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
    height, width = arguments[0][0].shape[-2:]  # PP-YOLOE's takes a list of images
    steps, divisor = max(augment._random_size_range), augment._size_divisor
    augment._random_size_range = (steps, steps)  # PP-YOLOE's draws again before it resizes
    # The first iterations run at the pipeline's own size, which may be the larger.
    largest = (divisor * steps, divisor * int(width / height * steps))
    augment._input_size = max(largest, (height, width), key=math.prod)
