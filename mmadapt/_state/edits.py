"""What has been done to one replica of a model, in a form that can be done to the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from mmadapt._state import object_copies
from mmadapt._state.object_copies import ABSENT, ObjectCopies
from mmadapt._state.replica import Replica
from mmadapt._state.tensors import differ, write_back


@dataclass
class _Edit:
    """A new value for one place in ``holder``."""

    name: str
    holder: Any
    old: Any
    read: Callable[[], Any]
    write: Callable[[], Any]


class Edits:
    """The changes from ``before`` to ``now``, which is the model's present state."""

    def __init__(self, before: Replica, now: Replica) -> None:
        self._before, kept = before, {*map(id, now.parts)}
        self._objects = [e for part in before.parts if id(part) not in kept for e in _edits(part)]
        self._hooks = [
            edit
            for key, (hooks, _) in {**before.hooks.saved, **now.hooks.saved}.items()
            for edit in _entries(hooks, before.hooks.saved.get(key, (None, {}))[1], hooks)
        ]
        self._has_tensors = not now.has_tensors_of(before)
        self._values = []
        if self._has_tensors:
            new = [v for key, v in now.values.items() if v is not before.values.get(key)]
            self._values = [*compress(new, differ([(_value_in(before, t), v) for t, _, v in new]))]

    def __bool__(self) -> bool:
        return bool(self._objects or self._hooks or self._has_tensors)

    def apply(self, replica: Replica) -> list[str]:
        """Make them to the model, while it is ``replica``. Names those in which that differed."""
        holders = {id(holder) for part in replica.parts for holder in part.holders()}
        own = [
            edit.name
            for edit in self._objects
            if id(edit.holder) not in holders or not _are_equal(edit.read(), edit.old)
        ]
        targets = [self._counterpart(tensor, replica) for tensor, *_ in self._values]
        # BatchNorm's statistics always differ, and a hook that sets them does so outright.
        statistics = {*map(id, replica.statistics)}
        pairs = [
            (_value_in(replica, target), old)
            for target, (tensor, *_) in zip(targets, self._values)
            if id(tensor) not in statistics and (old := _value_in(self._before, tensor)) is not None
        ]
        own += ['a tensor'] * any(differ([pair for pair in pairs if pair[0] is not pair[1]]))
        for edit in (*self._objects, *self._hooks):
            edit.write()
        for target, (tensor, data, values) in zip(targets, self._values):
            write_back(target, data if target is tensor else target.data, values)
        return own

    def _counterpart(self, tensor: torch.Tensor, replica: Replica) -> torch.Tensor:
        """Where a forward pass replaces a tensor, each replica has another in its place."""
        if id(tensor) in replica.values or id(tensor) not in self._before.values:
            return tensor
        others = (
            dict.get(holder, key)
            for part in self._before.parts
            for holder, saved in part.mappings()
            for key, value in saved.items()
            if value is tensor
        )
        alike = (t for t in others if isinstance(t, torch.Tensor) and t.shape == tensor.shape)
        return next(alike, tensor)


def _value_in(replica: Replica, tensor: Any) -> Any:
    return replica.values.get(id(tensor), (None,))[-1]


def _edits(part: ObjectCopies) -> Iterator[_Edit]:
    found = part.contents
    write: Callable[[], Any]
    for holder, saved in part.mappings():
        yield from _entries(holder, saved, dict(dict.items(holder)))
    for (holder, read), saved in zip(found.attributes, part.attributes):
        for name, old, new in _differences(saved, read(holder)):
            write = partial(object_copies.set_attribute, holder, name, new)
            yield _Edit(name, holder, old, partial(_attribute, read, holder, name), write)
    for holder, items in zip(found.collections, part.collections):
        if not _are_equal([*holder], items):
            write = partial(object_copies.refill, holder, [*holder])
            yield _Edit(found.name_of(holder), holder, items, partial(list, holder), write)
    for array, values in part.arrays:
        if array.tobytes() != values.tobytes():
            write = partial(np.copyto, array, array.copy())
            yield _Edit(found.name_of(array), array, values.tobytes(), array.tobytes, write)
    for generator, undo in zip(found.generators, part.generators):
        redo = object_copies.generator_undo(generator)
        if (old := _plain(undo.args[-1])) != _plain(redo.args[-1]):
            read_state = partial(_state_of, generator)
            yield _Edit(found.name_of(generator), generator, old, read_state, redo)
    for value, was in part.pickles:
        if was is not None and (now := object_copies.pickled(value)) != was:
            write = partial(object_copies.put_back, value, now)
            yield _Edit(
                found.name_of(value), value, was, partial(object_copies.pickled, value), write
            )


def _entries(holder: dict, saved: dict, present: dict) -> Iterator[_Edit]:
    for key, old, new in _differences(saved, present):
        write = partial(object_copies.set_item, holder, key, new)
        yield _Edit(str(key), holder, old, partial(dict.get, holder, key, ABSENT), write)


def _differences(saved: dict, present: dict) -> list[tuple[Any, Any, Any]]:
    found = ((k, saved.get(k, ABSENT), present.get(k, ABSENT)) for k in {**saved, **present})
    return [each for each in found if each[1] is not each[2]]


def _attribute(read: Callable[[Any], dict[str, Any]], holder: Any, name: str) -> Any:
    return read(holder).get(name, ABSENT)


def _state_of(generator: Any) -> Any:
    return _plain(object_copies.generator_undo(generator).args[-1])


def _plain(state: Any) -> Any:
    """A generator's state, as something that ``==`` compares."""
    if isinstance(state, (tuple, dict)):
        return [*map(_plain, state.values() if isinstance(state, dict) else state)]
    return state.tolist() if hasattr(state, 'tolist') else state


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return isinstance(first, (int, float, str, bytes)) and first == second
