"""Putting back what the walk has found. Objects are restored in place, so references stay valid."""

from __future__ import annotations

import copy
import functools
import operator
import pickle
import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from mmadapt._state.walk import Contents

# An object with a larger pickle, such as a tokenizer, would slow every step down.
_MOST_PICKLED_BYTES = 2**16
_too_large_to_pickle: set[type] = set()
ABSENT = object()


class ObjectCopies:
    """Copies of all contents but the tensors, for which each kind of backup has its own way.

    An iterator cannot be wound back, so a copy takes its place.

    Args:
        contents: What to copy.
        is_frequent: Whether one is taken at every step.
    """

    def __init__(self, contents: Contents, is_frequent: bool = True) -> None:
        self.contents = contents
        self._namespaces = [*map(dict.copy, contents.namespaces)]
        self._dicts = [[*_base_of(each).items(each)] for each in contents.dicts]
        self.collections = [*map(list, contents.collections)]
        self.attributes = [read(holder) for holder, read in contents.attributes]
        self.arrays = [(array, array.copy()) for array in contents.arrays]
        self.generators = [*map(generator_undo, contents.generators)]
        self._iterators: dict[int, Any] = {}
        self.pickles: list[tuple[Any, bytes | None]] = []
        for value in contents.opaque:
            with suppress(Exception):
                is_replaceable = not isinstance(contents.holder_of(value), (tuple, frozenset))
                if isinstance(value, Iterator) and is_replaceable:
                    self._iterators[id(value)] = self._copy_iterator(value)
                    continue
            self.pickles.append((value, pickled(value, is_frequent)))

    @property
    def is_complete(self) -> bool:
        return all(saved is not None for _, saved in self.pickles)

    def mappings(self) -> Iterator[tuple[dict, dict]]:
        """Each namespace and dict, with what it held."""
        yield from zip(self.contents.namespaces, self._namespaces)
        yield from zip(self.contents.dicts, map(dict, self._dicts))
        yield from ((each, {}) for each in self.contents.empty if isinstance(each, dict))

    def holders(self) -> Iterator[Any]:
        """Every object into which ``restore`` may write."""
        return chain(self.contents.found.values(), self.contents.namespaces, self.contents.empty)

    def are_current(self, root: Any) -> bool:
        """Whether another walk would give the same, which is quicker to see than to walk."""
        found = self.contents
        if found.arrays or found.generators or found.opaque or any(found.empty):
            return False
        views, sizes, items = self._views
        return (
            next(iter(found.found)) == id(root)
            and [*map(len, views)] == sizes
            and all(map(operator.is_, chain.from_iterable(views), items))
            and all(
                _are_same(read(holder).values(), saved.values())
                for (holder, read), saved in zip(found.attributes, self.attributes)
            )
        )

    @functools.cached_property
    def _views(self) -> tuple[list[Any], list[int], list[Any]]:
        """Live views of the containers, with the sizes and the items that their copies have."""
        found, dicts = self.contents, [*map(dict, self._dicts)]
        views = [*map(dict.values, found.namespaces + found.dicts), *found.dicts]
        copies = [*map(dict.values, self._namespaces + dicts), *dicts, *self.collections]
        return views + found.collections, [*map(len, copies)], [*chain.from_iterable(copies)]

    def _copy_iterator(self, iterator: Any) -> Any:
        """The copy goes over the same layers and tensors, and not over copies of them."""
        contents = self.contents
        held = (*contents.found.values(), *contents.parameters, *contents.tensors)
        shared = {id(each): each for each in held if isinstance(each, (nn.Module, torch.Tensor))}
        return copy.deepcopy(iterator, shared)

    def restore(self, replaces_iterators: bool = True) -> list[str]:
        """Returns the names of the objects that may have kept a change."""
        contents = self.contents
        spares = self._iterators if replaces_iterators else {}
        stand_ins = {key: self._copy_iterator(spare) for key, spare in spares.items()}

        def current(values: Any) -> Any:
            return [stand_ins.get(id(each), each) for each in values] if stand_ins else values

        for namespace, saved in zip(contents.namespaces, self._namespaces):
            if namespace.keys() != saved.keys():
                namespace.clear()
            namespace.update(zip(saved, current(saved.values())) if stand_ins else saved)
        for container in filter(None, contents.empty):
            container.clear()
        for target, items in zip(contents.dicts, self._dicts):
            _refill_dict(target, [key for key, _ in items], current([value for _, value in items]))
        for collection, items in zip(contents.collections, self.collections):
            refill(collection, current(items))
        for (holder, read), saved in zip(contents.attributes, self.attributes):
            _set_attributes(holder, read(holder), dict(zip(saved, current(saved.values()))))
        for array, values in self.arrays:
            np.copyto(array, values)
        for undo in self.generators:
            undo()
        return [contents.name_of(each) for each, was in self.pickles if not put_back(each, was)]


def _base_of(target: dict) -> Any:
    """A subclass's own methods may store copies, as those of a ConfigDict do."""
    return OrderedDict if isinstance(target, OrderedDict) else dict


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill_dict(target: dict, keys: list[Any], values: list[Any]) -> None:
    base = _base_of(target)
    if not (_are_same(base.keys(target), keys) and _are_same(base.values(target), values)):
        base.clear(target)
        for key, value in zip(keys, values):
            base.__setitem__(target, key, value)


def refill(collection: Any, items: list[Any]) -> None:
    if not _are_same(collection, items):
        while collection:  # an array has no clear()
            collection.pop()
        (collection.update if isinstance(collection, set) else collection.extend)(items)


def _set_attributes(holder: Any, present: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in {**present, **saved}:
        if present.get(name, ABSENT) is not (value := saved.get(name, ABSENT)):
            set_attribute(holder, name, value)


def set_attribute(holder: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(holder, type) else object
    if value is not ABSENT:
        base.__setattr__(holder, name, value)
    else:
        with suppress(AttributeError):
            base.__delattr__(holder, name)


def set_item(target: dict, key: Any, value: Any) -> None:
    if value is not ABSENT:
        _base_of(target).__setitem__(target, key, value)
    elif dict.__contains__(target, key):
        _base_of(target).__delitem__(target, key)


def generator_undo(generator: Any) -> functools.partial:
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, 'state', bits.state)
    return functools.partial(generator.set_state, generator.get_state())


def pickled(value: Any, is_frequent: bool = False) -> bytes | None:
    if isinstance(value, np.memmap) or (is_frequent and type(value) in _too_large_to_pickle):
        return None
    try:
        dumped = pickle.dumps(value)
    except Exception:
        return None
    if len(dumped) > _MOST_PICKLED_BYTES:
        _too_large_to_pickle.add(type(value))
    return dumped


def put_back(value: Any, saved: bytes | None) -> bool:
    """Whether an object whose state shows only in its pickle is as it was, or could be made so."""
    if saved is not None and pickled(value) != saved:
        with suppress(Exception):
            value.__setstate__(pickle.loads(saved).__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2])
        return pickled(value) == saved
    return saved is not None
