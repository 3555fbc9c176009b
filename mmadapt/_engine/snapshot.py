"""Putting a model and the message hub back exactly as they were."""

from __future__ import annotations

import logging
import random
import tempfile
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from mmengine.runner import Runner
from mmengine.utils import ManagerMixin
from torch import nn

from mmadapt._engine.rng import RngState

# Shared with the rest of the process, and not the model's state.
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger, ManagerMixin, Runner)


class Snapshot:
    """Everything reachable from some objects, with the random number generators.

    ``state_dict`` is not enough: models keep counters, sizes and thresholds in plain attributes
    and in helpers that are not modules. Objects are restored in place, so references stay valid.

    Args:
        roots: The objects to follow.
        spill: A file for the values of CPU tensors, whose copies would count as resident memory.
    """

    def __init__(self, roots: list[Any], spill: IO[bytes]) -> None:
        self._spill = spill
        self._undo: list[Callable[[], Any]] = [RngState().restore]
        seen: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, (str, int, float, *_OPAQUE)):
                seen[id(value)] = value
                pending.extend(self._record(value))

    def restore(self) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _record(self, value: Any) -> list[Any]:
        """Remember one object's own state, and return the objects that it holds."""
        if isinstance(value, torch.Tensor):
            self._record_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, (torch.Generator, np.random.RandomState)):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, 'state', bits.state))
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, dict):
            items = list(value.items())
            self._undo.append(partial(_restore_dict, value, items))
            return [item for _, item in items]
        elif isinstance(value, (list, deque, set)):
            self._undo.append(partial(_restore_collection, value, list(value)))
            return list(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(getattr(value, '__dict__', None), dict):
            return [value.__dict__]
        return []

    def _record_tensor(self, tensor: torch.Tensor) -> None:
        data, grad, requires_grad = (
            tensor.data,
            tensor.grad if tensor.is_leaf else None,
            tensor.requires_grad,
        )
        if tensor.is_meta or 0 in _strides(tensor):
            return  # no values, or an expanded view that cannot be written to
        read = self._store(data)

        def undo() -> None:
            tensor.data = data
            data.copy_(read())
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
                tensor.grad = grad

        self._undo.append(undo)

    def _store(self, data: torch.Tensor) -> Callable[[], torch.Tensor]:
        if data.device.type != 'cpu' or data.layout != torch.strided or data.is_quantized:
            copy = data.to('cpu', copy=True)
            return lambda: copy
        offset, shape, dtype = self._spill.tell(), data.shape, data.dtype
        self._spill.write(_bytes_of(data.contiguous()))

        def read() -> torch.Tensor:
            values = torch.empty(shape, dtype=dtype)
            self._spill.seek(offset)
            self._spill.readinto(_bytes_of(values))  # type: ignore[attr-defined]
            return values

        return read


def _strides(tensor: torch.Tensor) -> list[int]:
    if tensor.layout != torch.strided:
        return []
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _same_objects(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))


def _restore_dict(target: dict, items: list[tuple[Any, Any]]) -> None:
    keys, values = [key for key, _ in items], [value for _, value in items]
    if list(target) != keys or not _same_objects(list(target.values()), values):
        target.clear()
        # A ConfigDict's own __setitem__ would store copies.
        store = dict.__setitem__ if hasattr(target, 'to_dict') else type(target).__setitem__
        for key, value in items:
            store(target, key, value)


def _restore_collection(target: Any, items: list[Any]) -> None:
    if not _same_objects(target, items):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(items)


@contextmanager
def snapshot_of(model: nn.Module, message_hub: Any, *others: Any) -> Iterator[Snapshot]:
    """A snapshot that is restored on the way out, whatever happens inside."""
    with tempfile.TemporaryFile() as spill:
        snapshot = Snapshot([model, vars(message_hub), *others], spill)
        try:
            yield snapshot
        finally:
            snapshot.restore()
