"""All that one rank's copy of a model holds, so that one model can be each of them in turn."""

from __future__ import annotations

import operator
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import nn

from mmadapt import _torch
from mmadapt._state.backup import found_in, walk_parts
from mmadapt._state.frozen import MOST_COPIED_ELEMENTS, find_still, put_back_moved
from mmadapt._state.gradient_hooks import GradientHooks
from mmadapt._state.object_copies import ObjectCopies
from mmadapt._state.tensors import (
    SMALL_ELEMENTS,
    RunningStatistics,
    TensorCopies,
    differ,
    has_values,
    is_dense,
    write_back,
)

# A tensor, the memory that it had, and a copy of its values.
Value = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Replica:
    """A module's state as of construction, but for the values of its trained parameters.

    Replicas share the copies of what is the same in them, unless it is a small tensor. Finding
    that out waits for the device, so only a model with large buffers or frozen weights does.

    Args:
        module: The model.
        last: The replica that the model was before its latest changes.
        cache: See ``ModuleBackup``.
        trained: The storages of the trained parameters. A view of one is the optimizer's too.
        left_out: The ``id`` of each parameter whose values are kept in another way.
    """

    def __init__(
        self,
        module: nn.Module,
        last: Replica | None,
        cache: dict[str, ObjectCopies],
        trained: Collection[int],
        left_out: Collection[int] = (),
    ) -> None:
        self.parts = walk_parts(module, cache)
        parameters = found_in(self.parts, 'parameters')
        self.hooks = GradientHooks([each for each in parameters if each is not None])
        tensors = found_in(self.parts, 'tensors') + found_in(self.parts, 'averaged')
        self._small: list[Any] = []
        self.statistics = found_in(self.parts, 'statistics')
        try:
            self._small.append(RunningStatistics(self.statistics))
        except (TypeError, RuntimeError, ValueError):  # none, or some are None or on another device
            tensors += self.statistics
        self._still, moving = find_still(
            _untrained([each for each in parameters if id(each) not in left_out], trained)
        )
        tensors = _untrained(tensors, trained) + moving
        most = _most_elements_copied(tensors)
        self._small.append(TensorCopies((t for t in tensors if t.numel() <= most), on_host=False))
        large = [each for each in tensors if each.numel() > most]
        earlier = last._large if last else {}  # noqa: SLF001
        self._large: dict[int, Value] = _copy_large(large, earlier)

    def restore(self, present: Replica | None) -> list[str]:
        """Make the model this replica. Returns the names of what may have kept a change."""
        held = {*map(id, present.parts)} if present else ()
        lost = [name for part in self.parts if id(part) not in held for name in part.restore()]
        self.hooks.restore()
        for copies in self._small:
            copies.restore()
        for key, value in self._large.items():
            if present is None or present._large.get(key) is not value:  # noqa: SLF001
                write_back(*value)
        return lost + ['a frozen parameter'] * bool(put_back_moved(self._still))

    @cached_property
    def values(self) -> dict[int, Value]:
        """Each tensor of which it has a copy, by its ``id``."""
        small = (zip(each.tensors, each.data, each.values) for each in self._small)
        return {**{id(value[0]): value for group in small for value in group}, **self._large}

    def has_tensors_of(self, other: Replica) -> bool:
        """Whether both hold the same tensors with the same values. It waits for the device once."""
        ours, theirs = self._outline(), other._outline()
        return all(
            len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in zip(ours[:2], theirs[:2])
        ) and not (len(ours[2]) != len(theirs[2]) or any(differ([*zip(ours[2], theirs[2])])))

    def _outline(self) -> tuple[list[Any], list[Any], list[Any]]:
        tensors = [tensor for each in self._small for tensor in each.tensors]
        return tensors, [*self._large.values()], [c for each in self._small for c in each.copies]


def trained_storages(module: nn.Module, cache: dict[str, ObjectCopies]) -> set[int]:
    parameters = found_in(walk_parts(module, cache), 'parameters')
    return {_storage(each) for each in parameters if each is not None and each.requires_grad} - {0}


def _storage(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and is_dense(tensor)
    return _torch.storage_id(tensor.untyped_storage()) if is_plain else 0


def _untrained(tensors: list[Any], trained: Collection[int]) -> list[torch.Tensor]:
    found = (each for each in tensors if each is not None and not each.requires_grad)
    return [each for each in found if _storage(each) not in trained]


def _most_elements_copied(tensors: list[torch.Tensor]) -> int:
    """A frozen first stage is copied for each replica, which costs less than comparing it."""
    sizes = (each.numel() for each in tensors)
    middling = sum(size for size in sizes if SMALL_ELEMENTS < size <= MOST_COPIED_ELEMENTS)
    return MOST_COPIED_ELEMENTS if middling <= 8 * MOST_COPIED_ELEMENTS else SMALL_ELEMENTS


def _copy_large(tensors: list[torch.Tensor], earlier: dict[int, Value]) -> dict[int, Value]:
    tensors = [*filter(has_values, tensors)]
    known = [earlier.get(id(tensor)) for tensor in tensors]
    changed = differ([(value and value[2], tensor) for value, tensor in zip(known, tensors)])
    return {
        id(tensor): (tensor, tensor.data, tensor.data.clone()) if is_new or not value else value
        for tensor, value, is_new in zip(tensors, known, changed)
    }
