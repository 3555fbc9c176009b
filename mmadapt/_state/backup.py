"""Backups that are cheap enough to take at every step."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from mmengine.logging import MMLogger
from torch import nn

from mmadapt import _torch
from mmadapt._state.frozen import FrozenCopies
from mmadapt._state.object_copies import ObjectCopies
from mmadapt._state.tensors import SMALL_ELEMENTS, RunningStatistics, TensorCopies
from mmadapt._state.walk import Contents


class ModuleBackup:
    """All that a module holds but the values of its trained parameters, which are the optimizer's.

    Args:
        module: The model, or a part of it.
        on_host: Whether the copies of large tensors go to host memory.
        cache: Kept from step to step, it spares the walk through children that have not changed.
    """

    def __init__(
        self, module: nn.Module, on_host: bool = False, cache: dict[str, ObjectCopies] | None = None
    ) -> None:
        self._module, self._objects = module, walk_parts(module, cache)
        found = functools.partial(found_in, self._objects)
        self.parameters = [each for each in found('parameters') if each is not None]
        frozen = [each for each in self.parameters if not each.requires_grad]
        self._frozen = FrozenCopies(frozen + found('averaged'), on_host)
        self._copies: list[Any] = []
        tensors = found('tensors')
        try:
            self._copies.append(RunningStatistics(found('statistics')))
        except (TypeError, RuntimeError, ValueError):  # none, or some are None or on another device
            tensors += found('statistics')
        # An activation that a module keeps is replaced at each step, and not written to.
        tensors = [each for each in tensors if each is not None and each.grad_fn is None]
        self._copies.append(TensorCopies(tensors, on_host))

    @property
    def is_complete(self) -> bool:
        return all(part.is_complete for part in self._objects)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Those of which it has a copy."""
        return [each for copies in (*self._copies, self._frozen.copies) for each in copies.tensors]

    def bytes_on(self, device: torch.device) -> int:
        return sum(copies.bytes_on(device) for copies in (*self._copies, self._frozen.copies))

    def try_to_restore(self) -> list[str]:
        """Returns the names of what may have kept a change."""
        lost = [name for part in self._objects for name in part.restore()]
        for copies in self._copies:
            copies.restore()
        return lost + self._restore_frozen()

    def restore(self) -> None:
        warn_of_lost(self.try_to_restore())

    def restore_frozen(self) -> None:
        """Take back only the update that a momentum teacher makes in each forward pass."""
        warn_of_lost(self._restore_frozen())

    def _restore_frozen(self) -> list[str]:
        lost = set(self._frozen.restore())
        named = self._module.named_parameters(type(self._module).__name__) if lost else ()
        names: dict[Any, str] = {parameter: name for name, parameter in named}
        return sorted(names.get(parameter, 'a frozen parameter') for parameter in lost)


def walk_parts(module: nn.Module, cache: dict[str, ObjectCopies] | None) -> list[ObjectCopies]:
    """Copies of a module's objects. A ``cache`` spares the walk through unchanged children."""
    root = type(module).__name__
    if cache is None:
        return [ObjectCopies(Contents({root: module}))]
    children = {f'{root}.{name}': child for name, child in module.named_children()}
    parts = {root: module, **children}
    for name, part in parts.items():
        if name not in cache or not cache[name].are_current(part):
            without = children.values() if part is module else [module]
            cache[name] = ObjectCopies(Contents({name: part}, without=without))
    return [cache[name] for name in parts]


def found_in(parts: Sequence[ObjectCopies], kind: str) -> list[Any]:
    return [*chain.from_iterable(getattr(part.contents, kind) for part in parts)]


def warn_of_lost(names: Sequence[str]) -> None:
    if names:
        _warn_once(MMLogger.get_current_instance(), ', '.join(names))


@functools.cache
def _warn_once(logger: logging.Logger, names: str) -> None:
    logger.warning(
        f'mmadapt cannot restore {names}. If a training step changes that, it changes again when '
        'the step is retried or runs in micro-batches, and the result is affected. Keep such state '
        'in numbers, containers or buffers.'
    )


class BatchBackup:
    """A batch's containers, data elements, tensors and arrays.

    Args:
        batch: The collated batch.
        copy_large: Whether to copy images and masks too. A model on an accelerator works on its
            own copies of those, so they are only watched.
        watch_pixels: Only watch large tensors of bytes even so. A model works on floats.
    """

    def __init__(self, batch: Any, copy_large: bool, watch_pixels: bool = False) -> None:
        contents = Contents({'batch': batch})
        if not copy_large:
            contents.arrays = [each for each in contents.arrays if each.size <= SMALL_ELEMENTS]
        self._objects = ObjectCopies(contents)
        self._versions: list[tuple[torch.Tensor, int]] = []
        copied = []
        for tensor in filter(torch.is_tensor, contents.tensors):
            is_copied = copy_large and not (watch_pixels and tensor.dtype is torch.uint8)
            if is_copied or tensor.numel() <= SMALL_ELEMENTS or tensor.is_inference():
                copied.append(tensor)
            else:
                self._versions.append((tensor, _torch.version_of(tensor)))
        self._tensors = TensorCopies(copied, on_host=True)

    def bytes_on(self, device: torch.device) -> int:
        arrays = self._objects.arrays if device.type == 'cpu' else ()
        return sum(array.nbytes for array, _ in arrays) + self._tensors.bytes_on(device)

    def lost_a_tensor(self) -> bool:
        """Whether a tensor that was only watched has been written to."""
        return any(_torch.version_of(tensor) != version for tensor, version in self._versions)

    def restore(self) -> None:
        self._objects.restore()
        self._tensors.restore()


class GradientBackup:
    """The gradients that earlier iterations have accumulated. Usually there are none."""

    def __init__(self, parameters: list[Any], on_host: bool) -> None:
        self._gradients = [(p, p.grad) for p in parameters]
        self._values = TensorCopies([g for _, g in self._gradients if g is not None], on_host)

    def restore(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._values.restore()


def backup_bytes(model: nn.Module, batch: Any, accumulates: bool) -> int:
    """The memory of the model's device that recovery's backups hold during a step.

    Args:
        model: The bare model.
        batch: A collated batch, before the data preprocessor.
        accumulates: Whether ``accumulative_counts`` is above 1 on a single rank. The gradients of
            earlier iterations are copied then. Those of earlier pieces of an iteration are not.
    """
    device = next(model.parameters(), torch.empty(0)).device
    held = ModuleBackup(model).bytes_on(device)
    if device.type == 'cpu':
        held += BatchBackup(batch, copy_large=True, watch_pixels=True).bytes_on(device)
    if accumulates:
        held += sum(p.nbytes for p in model.parameters() if p.requires_grad)
    return held
