"""Putting a model, a data set or the message hub back exactly as it was."""

from __future__ import annotations

import array
import copy
import logging
import pickle
import random
import tempfile
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from mmadapt._state import objects
from mmadapt._state.rng import RngState

# Objects, each with the step that leads to it from its holder, such as '.count' or '[3]'.
_Held = list[tuple[str, Any]]
# The containers in which a module keeps what looks like its own attributes.
_MODULE_DICTS = ('._modules', '._parameters', '._buffers')


class Snapshot:
    """Everything reachable from some objects, with the random number generators.

    ``state_dict`` is not enough: models keep counters, sizes and thresholds in attributes, slots,
    closures, classes and helpers. Objects are restored in place, so references stay valid. An
    iterator cannot be wound back, so a copy stands in for it until :meth:`close`.

    Args:
        roots: The objects to follow, by name.
        spill: A file for the values of CPU tensors, whose copies would count as resident memory.
    """

    def __init__(self, roots: Mapping[str, Any], spill: IO[bytes]) -> None:
        self._spill = spill
        self._undo: list[Callable[[], Any]] = [RngState().restore]
        self._stand_ins: dict[int, Any] = {}
        self._iterators: list[Any] = []
        self._hidden: list[tuple[str, Any, bytes | None]] = []
        seen: dict[int, Any] = {}
        pending = deque(roots.items())
        while pending:
            path, value = pending.popleft()
            if id(value) not in seen and not objects.is_stateless(value):
                seen[id(value)] = value
                pending.extend((path + step, held) for step, held in self._record(path, value))
        # A copy of an iterator goes over the same layers and tensors, and not over copies.
        self._shared = {
            key: v for key, v in seen.items() if isinstance(v, (nn.Module, torch.Tensor))
        }

    def restore(self) -> None:
        """Go back, and be ready for more changes."""
        memo = dict(self._shared)
        for iterator in self._iterators:
            with suppress(Exception):  # close() names it.
                self._stand_ins[id(iterator)] = copy.deepcopy(iterator, memo)
        self._undo_all()

    def prepare(self) -> None:
        """Call it before the first change."""
        if self._iterators:
            self.restore()

    def close(self) -> list[str]:
        """Go back for good. Returns the paths of the objects that may have kept a change."""
        self._stand_ins.clear()
        self._undo_all()
        return [path for path, value, saved in self._hidden if not _put_back(value, saved)]

    def _undo_all(self) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _current(self, value: Any) -> Any:
        return self._stand_ins.get(id(value), value)

    def _record(self, path: str, value: Any) -> _Held:
        """Remember one object's own state, and return the objects that it holds."""
        if isinstance(value, type):
            return self._record_attributes(value, objects.class_attributes)
        attributes = objects.own_dict(value)  # First: creating it may change the pickle.
        held = self._record_contents(path, value)
        if held is None:
            held = []
            if objects.has_hidden_state(type(value)):
                self._hidden.append((path, value, _pickled(value)))
                if isinstance(value, Iterator):
                    self._iterators.append(value)
        if objects.slots_of(type(value)):
            held += self._record_attributes(value, objects.slot_values)
        if isinstance(attributes, dict):
            held += self._record_dict(attributes, '.{}')
        return held + [('', cls) for cls in objects.own_classes(type(value))]

    def _record_contents(self, path: str, value: Any) -> _Held | None:
        """The part that is specific to a known type; ``None`` for any other."""
        if isinstance(value, torch.Tensor):
            self._record_tensor(value)
        elif isinstance(value, np.memmap):
            if value.flags.writeable and value.mode != 'c':
                self._hidden.append((path, value, None))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
            if value.dtype == object:
                return [('[...]', item) for item in value.flat]
        elif isinstance(value, (bytearray, array.array)):
            self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif isinstance(value, (torch.Generator, np.random.RandomState)):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, 'state', bits.state))
        elif isinstance(value, random.Random):
            if not isinstance(value, random.SystemRandom):
                self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, dict):
            return self._record_dict(value, '.{}' if path.endswith(_MODULE_DICTS) else '[{!r}]')
        elif isinstance(value, (list, deque, set, tuple, frozenset)):
            items = list(value)
            if not isinstance(value, (tuple, frozenset)):
                self._undo.append(lambda: _restore_collection(value, [*map(self._current, items)]))
            return [(f'[{at}]', item) for at, item in enumerate(items)]
        elif isinstance(value, types.CellType):
            return self._record_attributes(value, objects.cell_value, '')
        else:
            return objects.held_by_callable(value)
        return []

    def _record_dict(self, target: dict, step: str) -> _Held:
        items = list(target.items())

        def undo() -> None:
            current = [(k, self._current(v)) for k, v in items] if self._stand_ins else items
            _restore_dict(target, current)

        self._undo.append(undo)
        return [
            (step.format(key if isinstance(key, (str, int)) else ...), item)
            for key, item in items
            if not objects.is_stateless(item)
        ]

    def _record_attributes(
        self, target: Any, read: Callable[[Any], dict[str, Any]], step: str = '.{}'
    ) -> _Held:
        """Attributes that are not in a dict of their own."""
        saved = read(target)
        base: Any = type if isinstance(target, type) else object

        def undo() -> None:
            now = read(target)
            for name in now.keys() - saved.keys():
                base.__delattr__(target, name)
            for name, value in saved.items():
                if name not in now or now[name] is not self._current(value):
                    base.__setattr__(target, name, self._current(value))

        self._undo.append(undo)
        return [(step.format(name), value) for name, value in saved.items()]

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


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _put_back(value: Any, saved: bytes | None) -> bool:
    """Whether an object whose state shows only in its pickle is as it was, or could be made so."""
    if saved is not None and _pickled(value) != saved:
        with suppress(Exception):
            value.__setstate__(pickle.loads(saved).__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2])
        return _pickled(value) == saved
    return saved is not None


@contextmanager
def snapshot_of(*, logger: logging.Logger, **roots: Any) -> Iterator[Snapshot]:
    """A snapshot that is restored on the way out, with a warning of what may not have been."""
    with tempfile.TemporaryFile() as spill:
        snapshot = Snapshot(roots, spill)
        try:
            snapshot.prepare()
            yield snapshot
        finally:
            names = ', '.join(snapshot.close())
            for container in _MODULE_DICTS:
                names = names.replace(f'{container}.', '.')
            if names:
                logger.warning(
                    f'AutoBatchSizeHook cannot restore {names}. If a training step changes that, '
                    "the run starts with the probe's changes. Keep such state in plain attributes, "
                    'or train adapted_config.py, which needs no probe.'
                )
