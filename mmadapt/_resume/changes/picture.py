"""All that some objects hold at one moment, by paths that are the same in another process."""

from __future__ import annotations

import io
import re
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import BaseOptimWrapper, _ParamScheduler
from mmengine.runner import BaseLoop
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from mmadapt import _torch
from mmadapt._resume.changes.values import NotPlainError, Packed
from mmadapt._state import objects
from mmadapt._state.object_copies import ABSENT, pickled, set_attribute, set_item

# These resume in their own way, whoever refers to them.
_OF_THE_RUNNER = (Hook, BaseLoop, BaseOptimWrapper, _ParamScheduler, DataLoader, Sampler)
# A larger dict, such as a vocabulary, is one value. A data set's larger collections and arrays are
# its annotations, of which only a replacement is noticed.
_MOST_ITEMS, _MOST_DATASET_BYTES = 256, 2**24
_SEQUENCES = (list, tuple, deque)
UNSAVED_BUFFERS = '_non_persistent_buffers_set'


@dataclass
class Place:
    """One attribute or item.

    Attributes:
        owner: The path of the nearest object that is no mere container.
        sign: Equal in two pictures if the place is unchanged, whatever happened further inside.
            None for what mmadapt itself has put there.
        packed: The value, if it is plain data.
        home: The path of the value, if this is a second reference to it.
    """

    parent: str
    key: Any
    owner: str
    value: Any
    sign: Any = None
    packed: Packed | None = None
    home: str | None = None
    is_unreadable: bool = False
    is_too_large: bool = False


class Picture:
    """The places under each root, parents first. ``_state.objects`` says where state can be.

    The values of the root ``model``'s parameters and persistent buffers are left to mmengine.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.places: dict[str, Place] = {}
        self._homes = {id(root): name for name, root in roots.items()}
        self._weights: set[int] = set()
        if 'model' in roots:
            self._note_model(roots['model'])
        for name, root in roots.items():
            pending = deque([(name, Place('', name, name, root), name == 'dataset')])
            while pending:
                path, place, in_dataset = pending.popleft()
                try:
                    pending += self._visit(path, place, in_dataset)
                except Exception:  # Any object may be met here, and none is a reason to stop a run.
                    place.sign, place.is_unreadable = 'unreadable', True

    def _note_model(self, model: nn.Module) -> None:
        """Layers and weights keep their own names, whatever else comes to refer to them."""
        for path, module in model.named_modules(prefix='model'):
            state = vars(module)
            self._homes.setdefault(id(module), path)
            for name, value in (*state[_torch.PARAMETERS].items(), *state[_torch.BUFFERS].items()):
                if value is not None and name not in state[UNSAVED_BUFFERS]:
                    self._homes.setdefault(id(value), f'{path}.{name}')
                    self._weights.add(id(value))

    def _visit(self, path: str, place: Place, in_dataset: bool) -> list[tuple[str, Place, bool]]:
        value = place.value
        self.places[path] = place
        if is_ours(value):
            return []
        place.sign = type(value).__qualname__
        is_mutable = not objects.is_stateless(type(value)) and not isinstance(value, tuple)
        if is_mutable and (home := self._homes.setdefault(id(value), path)) != path:
            place.sign = place.home = home
            return []
        in_dataset = in_dataset or isinstance(value, Dataset)
        if in_dataset and _is_annotations(value):
            place.sign, place.is_too_large = (place.sign, id(value), len(value)), True
            return []
        has_keys_as_places = isinstance(value, dict) and len(value) <= _MOST_ITEMS
        if not has_keys_as_places and self._pack(place, in_dataset):
            return []
        if place.parent and _is_shared(value):
            with suppress(Exception):
                place.sign = (place.sign, hash(value))
            return []
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            state = pickled(value)
            place.sign, place.is_unreadable = (place.sign, zlib.crc32(state or b'')), not state
            return []
        place.sign = (place.sign, _shape_of(value))
        owner = place.owner if isinstance(value, (dict, torch.Tensor, *_SEQUENCES)) else path
        return [
            (path + step, Place(path, key, owner, member), in_dataset)
            for step, key, member in self._members(value)
        ]

    def _pack(self, place: Place, in_dataset: bool) -> bool:
        try:
            packed = Packed(place.value, self._weights)
        except NotPlainError:
            return False
        if in_dataset and packed.nbytes > _MOST_DATASET_BYTES:
            place.sign, place.is_too_large = (place.sign, id(place.value), packed.nbytes), True
        else:
            place.packed, place.sign = packed, packed.checksum()
        return True

    def _members(self, value: Any) -> list[tuple[str, Any, Any]]:
        """Each with the step that leads to it. An item's key is in a list, an attribute's not."""
        if isinstance(value, (dict, *_SEQUENCES)):
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            return [(f'[{_show(key)}]', [key], item) for key, item in items]
        if isinstance(value, type):
            named = objects.class_attributes(value) if value in objects.own_classes(value) else {}
        elif isinstance(value, torch.Tensor):
            named = dict(requires_grad=value.requires_grad) if value.is_leaf else {}
        elif isinstance(value, types.CellType):
            named = objects.cell_value(value)
        elif isinstance(value, objects.CALLABLES):
            named = objects.held_by_callable(value)
        else:
            named = {**_attributes(value), **objects.slot_values(value)}
            kind: Any = type(value)
            classes = (c for c in objects.own_classes(kind) if id(c) not in self._homes)
            named.update({f'<{each.__qualname__}>': each for each in classes})
        return [(f'.{name}', name, member) for name, member in named.items()]

    def changes_since(self, earlier: Picture) -> list[str]:
        """The outermost paths that are new, gone or different."""
        changed, covered = [], set()
        for path in {**self.places, **earlier.places}:
            now, then = self.places.get(path), earlier.places.get(path)
            present = [each for each in (now, then) if each is not None]
            if present[0].parent in covered or any(each.sign is None for each in present):
                covered.add(path)
            elif now is None or then is None or now.sign != then.sign:
                covered.add(path)
                changed.append(path)
        return changed

    def pack_whole(self, path: str) -> Packed:
        """The value at a path, with the objects in it that nothing else holds."""

        def is_own(value: Any) -> bool:
            return is_within(self._homes.get(id(value), path), [path]) and not _is_shared(value)

        return Packed(self.places[path].value, self._weights, is_own)

    def sign_at(self, path: str) -> Any:
        return self.places[path].sign if path in self.places else None

    def take_over(self, later: Picture, paths: list[str]) -> None:
        """Show these parts as the later picture does."""
        kept = {path: each for path, each in self.places.items() if not is_within(path, paths)}
        self.places = {**kept, **{p: e for p, e in later.places.items() if is_within(p, paths)}}

    def write(self, parent: str, key: Any, value: Any) -> None:
        """Set an item or attribute of the object at ``parent``. ``ABSENT`` deletes it."""
        holder = self.places[parent].value
        if isinstance(key, list):
            if isinstance(holder, dict):
                set_item(holder, key[0], value)
            else:
                holder[key[0]] = value
        elif isinstance(holder, nn.Module) and key in vars(holder)[_torch.BUFFERS]:
            set_item(vars(holder)[_torch.BUFFERS], key, value)
        elif isinstance(holder, nn.Module) and value is not ABSENT:
            vars(holder)[key] = value
        else:
            set_attribute(holder, key, value)

    def can_write(self, place: Place) -> bool:
        holder = self.places[place.parent].value if place.parent else ()
        if isinstance(holder, (tuple, *objects.CALLABLES)):
            return False
        if isinstance(holder, nn.Module) and place.key not in vars(holder):
            state = vars(holder)
            return place.key in state[UNSAVED_BUFFERS] or not hasattr(holder, place.key)
        return True


def root_of(path: str) -> str:
    return re.split(r'[.[]', path, maxsplit=1)[0]


def is_within(path: str, others: Iterable[str]) -> bool:
    return any(path == each or path.startswith((f'{each}.', f'{each}[')) for each in others)


def _attributes(value: Any) -> dict[str, Any]:
    state = objects.own_dict(value) or {}
    if not isinstance(value, nn.Module):
        return dict(state)
    own = {name: each for name, each in state.items() if name not in _torch.MODULE_INTERNALS}
    for members in (_torch.MODULES, _torch.PARAMETERS, _torch.BUFFERS):
        own.update(state[members].items())
    return own


def _shape_of(value: Any) -> Any:
    """What sets an object apart from others of its class, other than its members."""
    if isinstance(value, nn.Module):
        hooks = (hook for name in _torch.MODULE_HOOKS for hook in vars(value)[name].values())
        return sum(not is_ours(hook) for hook in hooks)
    if isinstance(value, (*_SEQUENCES, set, frozenset)):
        return len(value)
    return value.__qualname__ if isinstance(value, (types.FunctionType, type)) else None


def _show(key: Any) -> str:
    is_named_by_address = type(key).__repr__ is object.__repr__
    return f'<{type(key).__name__} {id(key)}>' if is_named_by_address else repr(key)


def _is_annotations(value: Any) -> bool:
    is_collection = isinstance(value, (dict, set, np.memmap, *_SEQUENCES))
    return is_collection and len(value) > _MOST_ITEMS


def _is_shared(value: Any) -> bool:
    if objects.is_stateless(type(value)) or isinstance(value, _OF_THE_RUNNER):
        return True
    return isinstance(value, nn.Module) and is_model_wrapper(value)


def is_ours(value: Any) -> bool:
    """Whether mmadapt has put it in the place of a method, or around a data set."""
    while isinstance(value, (partial, types.MethodType)):
        value = value.func if isinstance(value, partial) else value.__func__
    if isinstance(value, types.FunctionType):
        return str(value.__module__).startswith('mmadapt.')
    # An object whose class has been given a mixin of ours keeps the name, and is still the user's.
    kinds = [kind for kind in type(value).__mro__ if kind.__name__ == type(value).__name__]
    return all(str(kind.__module__).startswith('mmadapt.') for kind in kinds)
