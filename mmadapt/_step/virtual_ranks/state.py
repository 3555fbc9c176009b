"""What each device of a job holds for itself: buffers, and the attributes that a step changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.model import BaseAveragedModel
from torch import nn

from mmadapt import _torch


class DeviceStates:
    """Lets a model stand for other ranks, and keeps its own state that of the first.

    A buffer that steps write to, such as BatchNorm's statistics, has a copy for each rank. Any
    other change that a rank makes is dropped, so that counters advance once in an iteration.

    Args:
        model: The bare model.
        per_device: False lets every rank write to the one state, as a gathered queue needs.
    """

    def __init__(self, model: nn.Module, per_device: bool = True) -> None:
        self._model, self._per_device = model, per_device
        self._copies: dict[int, dict[tuple[nn.Module, str], torch.Tensor]] = defaultdict(dict)

    def begin_iteration(self) -> None:
        """Look at the model again: a hook may have changed it."""
        self._attributes: list[tuple[dict, dict]] = []
        self._lists: list[tuple[list, list]] = []
        self._buffers: list[tuple[nn.Module, dict, str, torch.Tensor]] = []
        self._averages: list[tuple[torch.Tensor, torch.Tensor]] = []
        modules: list[Any] = [self._model]
        for module in modules:
            state = vars(module)
            modules.extend(child for child in state[_torch.MODULES].values() if child is not None)
            if isinstance(module, BaseAveragedModel):
                tensors = (module.steps, *module.parameters())
                self._averages += [(tensor, tensor.detach().clone()) for tensor in tensors]
            if isinstance(module, _torch.BatchNorm):
                if module.training and self._per_device:
                    self._note_buffers(module)
            elif self._per_device:
                self._note_buffers(module)
                self._attributes.append((state, state.copy()))
                if list in map(type, state.values()):
                    self._lists += [(held, held[:]) for held in lists_of(module).values()]

    def _note_buffers(self, module: nn.Module) -> None:
        if buffers := vars(module)[_torch.BUFFERS]:
            found = buffers.items()
            self._buffers += [(module, buffers, n, own) for n, own in found if own is not None]

    @contextmanager
    def as_rank(self, rank: int | None) -> Iterator[None]:
        """Run a step as another rank. ``None`` is one whose every change is dropped."""
        copies = {} if rank is None else self._copies[rank]
        given = []
        for module, buffers, name, own in self._buffers:
            copy = copies.get((module, name))
            copy = buffers[name] = own.clone() if copy is None else copy
            given.append((copy, _torch.version_of(copy)))
        try:
            yield
        finally:
            for (module, buffers, name, own), (copy, version) in zip(self._buffers, given):
                left = buffers[name]
                written = left is not copy or _torch.version_of(left) != version
                # BatchNorm's kernel writes without advancing the version.
                if written or isinstance(module, _torch.BatchNorm):
                    copies[module, name] = left
                buffers[name] = own
            self._drop_changes()

    def _drop_changes(self) -> None:
        for state, before in self._attributes:
            if len(state) != len(before):
                state.clear()
            state.update(before)
        for held, items in self._lists:
            held[:] = items
        with torch.no_grad():
            for tensor, values in self._averages:
                tensor.copy_(values)

    def end_iteration(self) -> None:
        self._attributes, self._lists, self._buffers, self._averages = [], [], [], []

    @torch.no_grad()
    def average(self, kind: type = nn.Module) -> None:
        """Give all ranks the mean of their buffers, in modules of one kind."""
        found = defaultdict(list)
        for copies in self._copies.values():
            for key in [key for key in copies if isinstance(key[0], kind)]:
                found[key].append(copies.pop(key))
        for (module, name), others in found.items():
            own = getattr(module, name)
            if own.is_floating_point() and all(other.shape == own.shape for other in others):
                own.copy_(torch.stack([own, *others]).mean(0))


def lists_of(module: nn.Module) -> dict[str, list]:
    state = vars(module)
    return {
        name: state[name]
        for name in state.keys() - _torch.MODULE_INTERNALS
        if type(state[name]) is list
    }
