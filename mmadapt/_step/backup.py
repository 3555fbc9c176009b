"""Cheap backups of what a step may change before it updates the weights.

One is taken at every step, so these loops are written for speed, and small tensors are copied
together in one kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseAveragedModel
from torch import nn

from mmadapt import _torch

_SMALL_ELEMENTS = 2**14
_IMMUTABLE = frozenset((str, bytes, int, float, bool, type(None)))
_MUTABLE = frozenset((torch.Tensor, list, dict, set))
_BATCH_NORMS = frozenset((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm))
with torch.random.fork_rng(devices=[]):
    # With the number of attributes that torch gives each. None of those is mutable.
    _STOCK_LAYERS = {
        type(layer): len(vars(layer))
        for layer in (
            *(kind(1) for kind in (*_BATCH_NORMS, nn.LayerNorm)),
            *(kind(1, 1, 1) for kind in (nn.Conv2d, nn.Conv3d)),
            *(kind() for kind in (nn.ReLU, nn.Identity, nn.Dropout, nn.Sequential, nn.ModuleList)),
            nn.Linear(1, 1),
        )
    }
_NOT_DATA = (type, FunctionType, ModuleType, nn.Module)


class TensorCopies:
    """Copies of tensors' values, to be written back in place."""

    def __init__(self, tensors: Iterable[torch.Tensor], on_host: bool) -> None:
        self._alone: list[tuple[torch.Tensor, torch.Tensor]] = []
        groups = defaultdict(list)
        with torch.no_grad():
            for tensor in tensors:
                if tensor.numel() > _SMALL_ELEMENTS or tensor.layout is not torch.strided:
                    device = 'cpu' if on_host else tensor.device
                    self._alone.append((tensor, tensor.to(device, copy=True)))
                else:
                    groups[tensor.dtype, tensor.device].append(tensor)
            self._together = [
                (group, [tensor.shape for tensor in group], _torch.concatenate_flat(group))
                for group in groups.values()
            ]

    def bytes_on(self, device: torch.device) -> int:
        copies = [copy for *_, copy in self._alone + self._together]
        return sum(c.numel() * c.element_size() for c in copies if c.device == device)

    def restore(self) -> None:
        for tensor, saved in self._alone:
            _write_back(tensor, saved)
        for group, shapes, flat in self._together:
            values = flat.split([shape.numel() for shape in shapes])
            for tensor, shape, saved in zip(group, shapes, values):
                _write_back(tensor, saved.view(shape))


@torch.no_grad()
def _write_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    # An expanded tensor cannot be written to, and one that changed shape has no room.
    if tensor.shape == saved.shape and (
        tensor.layout is not torch.strided or 0 not in tensor.stride()
    ):
        tensor.copy_(saved)
    else:
        tensor.data = saved.to(tensor.device, copy=True)


class _RunningStatistics:
    """Copies of BatchNorm's buffers. Their shapes are known, so no tensor is looked at."""

    def __init__(self, buffers: list[Any]) -> None:
        self._statistics, self._counts = buffers[0::3] + buffers[1::3], buffers[2::3]
        self.copies = (torch.cat(self._statistics), torch.stack(self._counts))

    def restore(self) -> None:
        statistics = self.copies[0].split([len(each) for each in self._statistics])
        for tensor, saved in zip(self._statistics + self._counts, (*statistics, *self.copies[1])):
            _write_back(tensor, saved)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, (list, np.ndarray)):
        container[:] = contents
    else:
        container.clear()
        container.update(contents)


class BatchBackup:
    """A batch's containers, data elements, tensors and arrays.

    Args:
        batch: The collated batch.
        copy_large: Whether to copy images and masks too. A model on an accelerator works on its
            own copies of those, so they are only watched.
        watch_pixels: Only watch large tensors of bytes even so. A model works on floats.
    """

    def __init__(self, batch: Any, copy_large: bool, watch_pixels: bool = False) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        tensors, seen, pending = [], set(), [batch]
        while pending:
            node = pending.pop()
            if type(node) in _IMMUTABLE or id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, tuple):
                pending.extend(node)
            elif isinstance(node, (dict, list, set)):
                self._containers.append((node, node.copy()))
                if not isinstance(node, set):
                    pending.extend(node.values() if isinstance(node, dict) else node)
            elif isinstance(node, torch.Tensor):
                is_copied = copy_large and not (watch_pixels and node.dtype is torch.uint8)
                if is_copied or node.numel() <= _SMALL_ELEMENTS or node.is_inference():
                    tensors.append(node)
                else:
                    self._versions.append((node, _torch.version_of(node)))
            elif isinstance(node, np.ndarray):
                if (
                    (copy_large or node.size <= _SMALL_ELEMENTS)
                    and node.ndim
                    and node.flags.writeable
                ):
                    self._containers.append((node, node.copy()))
            elif hasattr(node, '__dict__') and not isinstance(node, _NOT_DATA):
                pending.append(vars(node))
        self._tensors = TensorCopies(tensors, on_host=True)

    def bytes_on(self, device: torch.device) -> int:
        arrays = [copy for _, copy in self._containers if isinstance(copy, np.ndarray)]
        in_arrays = sum(array.nbytes for array in arrays) if device.type == 'cpu' else 0
        return in_arrays + self._tensors.bytes_on(device)

    def lost_a_tensor(self) -> bool:
        """Whether a tensor that was only watched has been written to."""
        return any(_torch.version_of(tensor) != version for tensor, version in self._versions)

    def restore(self) -> None:
        for container, contents in self._containers:
            _refill(container, contents)
        self._tensors.restore()


class ModuleBackup:
    """The buffers and plain attributes of a module and of everything in it."""

    def __init__(self, root: nn.Module, on_host: bool) -> None:
        self._containers: list[tuple[Any, Any]] = []
        dicts: list[dict] = []
        parameters: list[Any] = []
        statistics: list[Any] = []
        tensors: list[Any] = []
        averages: list[Any] = []
        modules: list[Any] = [root]
        children_key, parameters_key, buffers_key = (
            _torch.MODULES,
            _torch.PARAMETERS,
            _torch.BUFFERS,
        )
        for module in modules:
            if module is None:
                continue
            state, kind = module.__dict__, type(module)
            dicts.append(state)
            if children := state[children_key]:
                modules += children.values()
            if owned := state[parameters_key]:
                parameters += owned.values()
            if buffers := state[buffers_key]:
                if isinstance(buffers, dict):  # those of a scripted module are not
                    dicts.append(buffers)
                is_batch_norm = kind in _BATCH_NORMS and len(buffers) == 3
                (statistics if is_batch_norm else tensors).extend(buffers.values())
            if _STOCK_LAYERS.get(kind) != len(state):
                if isinstance(module, BaseAveragedModel):
                    averages += [module.steps, *module.parameters()]
                for name, value in state.items():
                    if type(value) in _MUTABLE and name not in _torch.MODULE_INTERNALS:
                        if type(value) is not torch.Tensor:
                            self._containers.append((value, value.copy()))
                        elif value.grad_fn is None:
                            tensors.append(value)
        self.parameters = [parameter for parameter in parameters if parameter is not None]
        self._dicts = dicts, list(map(dict.copy, dicts))
        self._statistics = None
        if statistics:
            try:
                self._statistics = _RunningStatistics(statistics)
            except (TypeError, RuntimeError):  # some are None, or they are on several devices
                tensors += statistics
        self._tensors = TensorCopies([t for t in tensors if t is not None], on_host)
        self._averages = TensorCopies(averages, on_host)

    def bytes_on(self, device: torch.device) -> int:
        statistics = self._statistics.copies if self._statistics else ()
        held = sum(copy.nbytes for copy in statistics if copy.device == device)
        return held + self._tensors.bytes_on(device) + self._averages.bytes_on(device)

    def restore(self) -> None:
        for container, contents in (*zip(*self._dicts), *self._containers):
            _refill(container, contents)
        self._tensors.restore()
        if self._statistics is not None:
            self._statistics.restore()
        self.restore_averages()

    def restore_averages(self) -> None:
        """Take back the update that a momentum encoder (MoCo, BYOL) makes in each forward pass."""
        self._averages.restore()


class GradientBackup:
    """The gradients that earlier iterations have accumulated. Usually there are none."""

    def __init__(self, parameters: list[Any], on_host: bool) -> None:
        self._gradients = [(p, p.grad) for p in parameters if p is not None]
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
    held = ModuleBackup(model, on_host=False).bytes_on(device)
    if device.type == 'cpu':
        held += BatchBackup(batch, copy_large=True, watch_pixels=True).bytes_on(device)
    if accumulates:
        held += sum(p.nbytes for p in model.parameters() if p.requires_grad)
    return held
