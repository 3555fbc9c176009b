"""What each device of a job holds for itself: buffers, and the attributes that a step changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import torch
from torch import nn

from mmadapt import _torch
from mmadapt._state.backup import ModuleBackup
from mmadapt._state.tensors import differ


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
        self._backup = ModuleBackup(self._model)
        self._buffers = [
            (module, buffers, name, own)
            for module in (self._model.modules() if self._per_device else ())
            if (buffers := vars(module)[_torch.BUFFERS])
            and (module.training or not isinstance(module, _torch.BatchNorm))
            for name, own in buffers.items()
            if own is not None
        ]

    @contextmanager
    def as_rank(self, rank: int | None) -> Iterator[None]:
        """Run a step as another rank. ``None`` is one whose every change is dropped."""
        copies = {} if rank is None else self._copies[rank]
        for module, buffers, name, own in self._buffers:
            copy = copies.get((module, name))
            buffers[name] = own.clone() if copy is None else copy
        try:
            yield
        finally:
            unsure = []
            for module, buffers, name, own in self._buffers:
                left, buffers[name] = buffers[name], own
                if (module, name) in copies or isinstance(module, _torch.BatchNorm):
                    copies[module, name] = left
                elif rank is not None:
                    unsure.append(((module, name), left, own))
            changed = differ([(left, own) for _, left, own in unsure])
            copies.update((key, left) for key, left, _ in compress(unsure, changed))
            (self._backup.restore if self._per_device else self._backup.restore_frozen)()

    def end_iteration(self) -> None:
        del self._backup, self._buffers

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
