"""Lending a model to the CPU, for a sample that its device has no room for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mmadapt._state.object_copies import set_attribute, set_item
from mmadapt._state.tensors import has_values
from mmadapt._state.walk import Contents


def is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.device.type not in ('cpu', 'meta')


def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu()


def to_device(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor.to(like.device)


def tensor_on_device(root: Any) -> torch.Tensor | None:
    """One of those that ``root`` holds, if it holds any."""
    found = Contents(dict(root=root))
    tensors = (*found.parameters, *found.statistics, *found.tensors)
    return next((each for each in tensors if each is not None and is_on_device(each)), None)


@contextmanager
def on_cpu(root: Any) -> Iterator[None]:
    """Put copies on the CPU in the place of all that ``root`` holds on a device.

    ``Module.to`` would miss tensors in plain attributes. It would also give each parameter a new
    gradient accumulator, on which DDP has no hook, and the ranks would silently drift apart.
    """
    like = tensor_on_device(root)
    # By the id of the first of each pair, which the pair keeps alive.
    copies: dict[int, tuple[Any, Any]] = {}

    def lend(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = value, _copy_on_cpu(value)
        return copies[id(value)][1]

    _replace(root, lend)
    originals = {id(copy): original for original, copy in copies.values()}
    try:
        yield
    finally:
        _replace(root, lambda value: originals.get(id(value), value))
    # What the call has changed or made stays, as in a tracker or a cache of anchors.
    for original, copy in copies.values():
        is_state = torch.is_tensor(original) and not isinstance(original, nn.Parameter)
        if is_state and copy is not original and has_values(original):
            with torch.inference_mode():
                original.data.copy_(copy)

    def keep(value: Any) -> Any:
        is_new = id(value) not in copies and torch.is_tensor(value)
        return to_device(value, like) if is_new and like is not None else value

    _replace(root, keep)


def _copy_on_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):  # as a data preprocessor keeps one
        return value if value.type == 'cpu' else torch.device('cpu')
    if not is_on_device(value):
        return value
    copy = to_cpu(value.detach())
    return nn.Parameter(copy, value.requires_grad) if isinstance(value, nn.Parameter) else copy


def _replace(root: Any, change: Callable[[Any], Any]) -> None:
    """Put what ``change`` returns in the place of each tensor and device that ``root`` holds."""

    def changed(value: Any) -> Any:
        if isinstance(value, (torch.Tensor, torch.device)):
            return change(value)
        if isinstance(value, tuple):
            items = [*map(changed, value)]
            if any(new is not old for new, old in zip(items, value)):
                return getattr(value, '_make', type(value))(items)
        return value

    found = Contents(dict(root=root))
    for mapping in (*found.namespaces, *found.dicts):
        for key, old in [*dict.items(mapping)]:
            if (new := changed(old)) is not old:
                set_item(mapping, key, new)
    for items in (each for each in found.collections if isinstance(each, (list, deque))):
        for at, old in enumerate([*items]):
            if (new := changed(old)) is not old:
                items[at] = new
    for holder, read in found.attributes:
        for name, old in read(holder).items():
            if (new := changed(old)) is not old:
                set_attribute(holder, name, new)
