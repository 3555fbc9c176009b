"""Values in a form that a checkpoint can hold, and that any tool opens: plain data and tensors."""

from __future__ import annotations

import functools
import random
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch

from mmadapt._state import objects
from mmadapt._state.object_copies import generator_undo
from mmadapt._state.tensors import SMALL_ELEMENTS, checksums, has_checksum

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {k.__name__: k for k in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {k.__name__: k for k in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {k.__name__: k for k in (int, float, list, set, dict)}
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class NotPlainError(Exception):
    """The value is, or holds, an object that only its own code could build."""


class Packed:
    """A value as an outline of plain data, and the tensors and arrays that the outline numbers.

    Args:
        elsewhere: The ``id`` of each tensor that is stored in another place.
        is_own: Whether an object belongs to this value alone. Without it, no instances are taken.
    """

    def __init__(
        self,
        value: Any,
        elsewhere: Container[int] = (),
        is_own: Callable[[Any], bool] | None = None,
    ) -> None:
        self._elsewhere, self._is_own = elsewhere, is_own
        self._blocks: list[Any] = []
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self._outline = ('generator', self._pack(generator_undo(value).args[-1]))
        else:
            try:
                self._outline = self._pack(value)
            except RecursionError:
                raise NotPlainError from None
        self.nbytes = sum(each.nbytes for each in self._blocks)

    @functools.cached_property
    def outline_sum(self) -> int:
        """A checksum of all but the elements of tensors and arrays."""
        return zlib.crc32(ascii(self._outline).encode())

    def checksum(self) -> int:
        if not self._blocks:
            return self.outline_sum
        blocks = [*map(_small_as_array, self._blocks)]
        tensors = [each for each in blocks if isinstance(each, torch.Tensor)]
        arrays = [each for each in blocks if isinstance(each, np.ndarray)]
        sums = [*checksums(tensors).tolist(), *(zlib.crc32(_bytes_of(each)) for each in arrays)]
        return zlib.crc32(repr(sums).encode(), self.outline_sum)

    def to_plain(self) -> dict[str, Any]:
        blocks = [
            each.detach().to('cpu', copy=True)
            if isinstance(each, torch.Tensor)
            else torch.from_numpy(_bytes_of(each).copy())
            for each in self._blocks
        ]
        return dict(outline=self._outline, tensors=blocks)

    def _pack(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _COLLECTIONS.values():
            items = [*map(self._pack, value)]
            return kind.__name__, sorted(items, key=repr) if kind in (set, frozenset) else items
        if kind is deque:
            return 'deque', [*map(self._pack, value)], value.maxlen
        if kind in _MAPPINGS.values():
            return kind.__name__, self._pack_items(value)
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return 'defaultdict', self._pack_items(value), value.default_factory.__name__
        if kind is bytes:
            return 'bytes', value.hex()
        if kind is torch.dtype:
            return 'dtype', str(value).removeprefix('torch.')
        if kind is torch.device:
            return 'device', value.type != 'cpu'
        if isinstance(value, np.generic) and value.dtype.kind in 'biuf':
            return 'scalar', value.dtype.str, value.tobytes().hex()
        if kind is np.ndarray and value.dtype.kind in 'biufcSU':
            self._blocks.append(value)
            return 'array', len(self._blocks) - 1, value.dtype.str, list(value.shape)
        is_tensor = kind in (torch.Tensor, torch.nn.Parameter)
        if is_tensor and has_checksum(value) and id(value) not in self._elsewhere:
            self._blocks.append(value)
            is_on_device = value.device.type != 'cpu'
            return 'tensor', len(self._blocks) - 1, is_on_device, list(value.shape)
        if self._is_own is not None and self._is_own(value) and _is_just_attributes(kind):
            return 'instance', self._pack_items(vars(value)), kind.__module__, kind.__qualname__
        raise NotPlainError

    def _pack_items(self, mapping: Mapping) -> list:
        return [(self._pack(key), self._pack(value)) for key, value in mapping.items()]


def _small_as_array(block: Any) -> Any:
    """A tensor's checksum misses changes that cancel nearby, as a generator's counters do."""
    if isinstance(block, np.ndarray) or block.numel() > SMALL_ELEMENTS:
        return block
    flat = block.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy()


def _is_just_attributes(kind: Any) -> bool:
    """Whether an empty instance and its ``__dict__`` make up the object, as for a data sample."""
    special = ('__new__', '__del__', '__reduce__', '__reduce_ex__', '__getstate__', '__setstate__')
    return (
        bool(kind.__dictoffset__)
        and all(getattr(kind, name, None) is getattr(object, name, None) for name in special)
        and not (objects.slots_of(kind) or objects.has_hidden_state(kind))
        and not objects.is_stateless(kind)
        and _class_named(kind.__module__, kind.__qualname__) is kind
    )


def _class_named(module: str, name: str) -> Any:
    """Nothing is imported for a checkpoint's sake."""
    found = sys.modules.get(module)
    for part in name.split('.'):
        found = getattr(found, part, None)
    return found


def _bytes_of(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def unpack(plain: Mapping[str, Any], device: torch.device) -> Any:
    """The value that ``Packed.to_plain`` stands for; of a generator, its state."""

    def build(outline: Any) -> Any:
        if type(outline) in _PLAIN:
            return outline
        kind, first, *rest = outline
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind]([*map(build, first)])
        if kind == 'deque':
            return deque(map(build, first), *rest)
        if kind in _MAPPINGS or kind == 'defaultdict':
            items = {build(key): build(value) for key, value in first}
            return defaultdict(_FACTORIES[rest[0]], items) if rest else _MAPPINGS[kind](items)
        if kind == 'instance':
            if not isinstance(cls := _class_named(*rest), type) or not _is_just_attributes(cls):
                raise NotPlainError
            instance: Any = object.__new__(cls)
            vars(instance).update({key: build(value) for key, value in first})
            return instance
        if kind == 'generator':
            return build(first)
        if kind == 'bytes':
            return bytes.fromhex(first)
        if kind == 'dtype':
            return getattr(torch, first)
        if kind == 'device':
            return device if first else torch.device('cpu')
        if kind == 'scalar':
            return np.frombuffer(bytes.fromhex(rest[0]), first)[0]
        # Runner.resume has moved every tensor to the model's device.
        tensor = plain['tensors'][first]
        if kind == 'array':
            return np.frombuffer(tensor.cpu().numpy().tobytes(), rest[0]).reshape(rest[1]).copy()
        return tensor.to(device if rest[0] else 'cpu', copy=True)

    return build(plain['outline'])


def refill(target: Any, value: Any) -> bool:
    """Give ``target`` this value in place, so that other references see it. False if it cannot."""
    if isinstance(target, GENERATORS):
        undo = generator_undo(target)
        undo.func(*undo.args[:-1], value)
    elif isinstance(target, torch.Tensor) and getattr(value, 'shape', None) == target.shape:
        with torch.inference_mode():
            target.data.copy_(value)
    elif type(target) is not type(value):
        return False
    elif isinstance(target, np.ndarray) and target.shape == value.shape and target.flags.writeable:
        np.copyto(target, value)
    elif isinstance(target, (list, deque, set, dict)):
        target.clear()
        (target.extend if isinstance(target, (list, deque)) else target.update)(value)
    else:
        return False
    return True
