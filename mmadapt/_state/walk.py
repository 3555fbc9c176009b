"""The one definition of an object's state: all that can change, and can be reached from it.

``state_dict`` is not enough. Models keep counters, sizes and thresholds in attributes, containers,
slots, closures, classes and helpers. The walk runs at every step, so it is written for speed.
"""

from __future__ import annotations

import array
import random
import types
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseAveragedModel
from mmengine.model.utils import _BatchNormXd
from torch import nn

from mmadapt import _torch
from mmadapt._state import objects

_PLAIN = frozenset((str, bytes, int, float, bool, type(None)))
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_BATCH_NORMS = frozenset(
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, _BatchNormXd)
)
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
_hooks_of = itemgetter(*_torch.MODULE_HOOKS)
_members_of = itemgetter(_torch.MODULES, _torch.PARAMETERS, _torch.BUFFERS)


class Contents:
    """Everything that some objects hold, sorted by how it is copied.

    Attributes:
        namespaces: The dicts in which objects keep their attributes, and modules their members.
        empty: Those of modules' containers for members and hooks that hold nothing.
        attributes: Slots, cells and classes, each with the function that reads them.
        statistics: The three buffers of each stock BatchNorm.
        averaged: The counters of momentum encoders, which belong with their parameters.
        opaque: Objects whose state Python cannot see, such as iterators and open files.
    """

    def __init__(self, roots: Mapping[str, Any], without: Iterable[Any] = ()) -> None:
        self.namespaces: list[dict] = []
        self.empty: list[Any] = []
        self.dicts: list[dict] = []
        self.collections: list[Any] = []
        self.attributes: list[tuple[Any, Callable[[Any], dict[str, Any]]]] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.parameters: list[Any] = []
        self.statistics: list[Any] = []
        self.tensors: list[Any] = []
        self.averaged: list[Any] = []
        self.opaque: list[Any] = []
        self.found: dict[int, Any] = {}
        self._roots = roots
        self._classes: set[type] = set()
        self._pending = pending = [*roots.values()]
        # Where in the queue the members of each found object begin.
        self._starts: list[int] = []
        found, mark, skipped = self.found, self._starts.append, {*map(id, without)}
        for value in pending:
            if (visit := _VISITS[type(value)]) is not None and (key := id(value)) not in found:
                found[key] = value
                mark(len(pending))
                if key not in skipped:
                    visit(self, value)

    def holder_of(self, value: Any) -> Any:
        """The object in which ``value`` was first found; ``None`` for a root."""
        position = next(at for at, each in enumerate(self._pending) if each is value)
        return [None, *self.found.values()][bisect_right(self._starts, position)]

    def name_of(self, value: Any) -> str:
        """A path such as ``model.head.ramps[0]``."""
        holder = self.holder_of(value)
        if holder is None:
            return next(name for name, root in self._roots.items() if root is value)
        steps = (step for step, held in _members(holder) if held is value)
        return self.name_of(holder) + next(steps, '')

    def visit_each(self, values: Collection[Any]) -> None:
        if not _PLAIN.issuperset(map(type, values)):
            self._pending += values

    def visit_module(self, module: nn.Module) -> None:
        state, kind, namespaces = module.__dict__, type(module), self.namespaces
        namespaces.append(state)
        if _STOCK_LAYERS.get(kind) != len(state):
            internal = _torch.MODULE_INTERNALS
            self._pending += [
                v for name, v in state.items() if type(v) not in _PLAIN and name not in internal
            ]
            self._slots_and_classes(module)
            if isinstance(module, BaseAveragedModel):
                self.averaged.append(module.steps)
        (self._pending if any(hooks := _hooks_of(state)) else self.empty).extend(hooks)
        members = children, parameters, buffers = _members_of(state)
        if isinstance(buffers, dict):  # those of a scripted module are not
            for each in members:
                (namespaces if each else self.empty).append(each)
        if children:
            self._pending += children.values()
        if parameters:
            self.parameters += parameters.values()
        if buffers:
            is_batch_norm = kind in _BATCH_NORMS and len(buffers) == 3
            (self.statistics if is_batch_norm else self.tensors).extend(buffers.values())

    def visit_object(self, value: Any) -> None:
        if isinstance(state := objects.own_dict(value), dict):
            self.namespaces.append(state)
            self.visit_each(state.values())
        self._slots_and_classes(value)

    def _slots_and_classes(self, value: Any) -> None:
        kind: Any = type(value)
        if objects.slots_of(kind):
            self._attributes(value, objects.slot_values)
        if kind not in self._classes:
            self._classes.add(kind)
            self._pending += objects.own_classes(kind)

    def _attributes(self, holder: Any, read: Callable[[Any], dict[str, Any]]) -> None:
        self.attributes.append((holder, read))
        self.visit_each(read(holder).values())

    def visit_class(self, cls: Any) -> None:
        if cls in objects.own_classes(cls):
            self._attributes(cls, objects.class_attributes)

    def visit_cell(self, cell: types.CellType) -> None:
        self._attributes(cell, objects.cell_value)

    def visit_callable(self, value: Any) -> None:
        self.visit_each(objects.held_by_callable(value).values())

    def visit_dict(self, value: dict) -> None:
        self.dicts.append(value)
        self.visit_each(dict.values(value))

    def visit_collection(self, value: Any) -> None:
        self.collections.append(value)
        self.visit_each(value)

    def visit_tensor(self, tensor: torch.Tensor) -> None:
        (self.parameters if isinstance(tensor, nn.Parameter) else self.tensors).append(tensor)

    def visit_array(self, value: np.ndarray) -> None:
        if value.flags.writeable:
            is_file = isinstance(value, np.memmap) and value.mode != 'c'
            (self.opaque if is_file else self.arrays).append(value)
        if value.dtype == object:
            self._pending += [*value.flat]

    def visit_generator(self, generator: Any) -> None:
        if not isinstance(generator, random.SystemRandom):
            self.generators.append(generator)

    def visit_opaque(self, value: Any) -> None:
        self.visit_object(value)
        self.opaque.append(value)


Visit = Callable[[Contents, Any], None]


class _Visits(dict[type, Visit | None]):
    """How an instance of each class is walked."""

    def __missing__(self, cls: type) -> Visit | None:
        self[cls] = visit = None if objects.is_stateless(cls) else _visit_for(cls)
        return visit


def _visit_for(cls: type) -> Visit:
    whole: dict[Any, Visit] = {
        nn.Module: Contents.visit_module,
        type: Contents.visit_class,
        types.CellType: Contents.visit_cell,
        objects.CALLABLES: Contents.visit_callable,
    }
    # A subclass of these may have attributes as well.
    partly: dict[Any, Visit] = {
        dict: Contents.visit_dict,
        (list, deque, set, bytearray, array.array): Contents.visit_collection,
        (tuple, frozenset): Contents.visit_each,
        torch.Tensor: Contents.visit_tensor,
        np.ndarray: Contents.visit_array,
        _GENERATORS: Contents.visit_generator,
    }
    for kinds, visit in {**whole, **partly}.items():
        if issubclass(cls, kinds):
            is_whole = kinds in whole or not (cls.__dictoffset__ or objects.slots_of(cls))
            return visit if is_whole else _with_attributes(visit)
    return Contents.visit_opaque if objects.has_hidden_state(cls) else Contents.visit_object


def _with_attributes(visit: Visit) -> Visit:
    def visit_both(contents: Contents, value: Any) -> None:
        visit(contents, value)
        contents.visit_object(value)

    return visit_both


# A batch has many tensors, and none of them has attributes.
_VISITS = _Visits({torch.Tensor: Contents.visit_tensor})


def _members(holder: Any) -> list[tuple[str, Any]]:
    """What an object holds, each with the step that leads to it. Only names need this."""
    named = {**(objects.own_dict(holder) or {}), **objects.slot_values(holder)}
    if isinstance(holder, nn.Module):
        named.update(named[_torch.MODULES].items())
    elif isinstance(holder, objects.CALLABLES):
        named = objects.held_by_callable(holder)
    members = [(f'.{name}', held) for name, held in named.items()]
    if isinstance(holder, (dict, list, tuple, deque)):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        members += [(f'[{key!r}]', held) for key, held in items]
    return members
