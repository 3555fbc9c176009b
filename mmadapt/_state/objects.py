"""Where Python objects keep their state."""

from __future__ import annotations

import enum
import functools
import logging
import numbers
import queue
import re
import struct
import sys
import sysconfig
import threading
import types
import weakref
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from mmengine.registry import Registry
from mmengine.runner import Runner
from mmengine.utils import ManagerMixin

_IMMUTABLE = (
    *(str, bytes, int, float, type(None), numbers.Number, range, slice, enum.Enum, PurePath),
    *(re.Pattern, np.generic, np.dtype, torch.dtype, torch.device, torch.layout),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.CodeType),
)
# Shared with the rest of the process, and not the state of whatever refers to them.
_SHARED = (
    *(types.ModuleType, logging.Logger, ManagerMixin, Registry, Runner, weakref.ref),
    *weakref.ProxyTypes,
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event),
    *(threading.Thread, queue.Queue, torch.optim.Optimizer),
    getattr(torch.distributed, 'ProcessGroup', Runner),
)
CALLABLES = (
    *(types.FunctionType, types.MethodType, functools.partial),
    *(types.BuiltinMethodType, types.MethodWrapperType),
)
_LIBRARIES = ('builtins', 'torch', 'numpy', 'mmengine', 'mmadapt')
_POINTER_BYTES = struct.calcsize('P')


def is_stateless(cls: type) -> bool:
    """Whether there is nothing in an instance to put back."""
    return issubclass(cls, (*_IMMUTABLE, *_SHARED))


@functools.cache
def _is_own_module(name: str) -> bool:
    """Whether it belongs to the model's code, and not to a library under it."""
    file = getattr(sys.modules.get(name), '__file__', None) or ''
    is_standard = name in sys.builtin_module_names or (
        file.startswith(sysconfig.get_path('stdlib')) and '-packages' not in file
    )
    return name.partition('.')[0] not in _LIBRARIES and not is_standard


@functools.cache
def own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if _is_own_module(str(base.__module__))]


def class_attributes(cls: type) -> dict[str, Any]:
    """The data that a class holds for all its instances."""
    members = vars(cls)
    return {name: members[name] for name in _names_of_data(cls, (*members,))}


@functools.cache
def _names_of_data(cls: type, names: tuple[str, ...]) -> list[str]:
    return [
        name
        for name in names
        if not name.startswith(('__', '_abc_')) and not hasattr(type(vars(cls)[name]), '__get__')
    ]


def own_dict(value: Any) -> Any:
    """``__dict__``, without asking a ``__getattr__`` that forwards to another object."""
    return object.__getattribute__(value, '__dict__') if type(value).__dictoffset__ else None


@functools.cache
def slots_of(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if '__slots__' in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def slot_values(value: Any) -> dict[str, Any]:
    found = {}
    kind: Any = type(value)
    for name in slots_of(kind):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def cell_value(cell: types.CellType) -> dict[str, Any]:
    with suppress(ValueError):  # an empty cell
        return {'cell_contents': cell.cell_contents}
    return {}


def held_by_callable(value: Any) -> dict[str, Any]:
    """What a function, a method or a partial holds."""
    if isinstance(value, types.FunctionType):
        # functools.wraps gives a library's wrapper the __module__ of what it wraps.
        if not _is_own_module(value.__globals__.get('__name__', '')):
            return {}
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or ()))
        return {**cells, '__defaults__': value.__defaults__, '__dict__': vars(value)}
    if isinstance(value, functools.partial):
        return {'func': value.func, 'args': value.args, 'keywords': value.keywords}
    owner = value.__self__
    # pybind11 binds each of its functions to a record of that function. A method of ours, put in
    # the place of a model's own, belongs to what watches the step.
    if re.match('PyCapsule|pybind11_detail', type(owner).__name__) or _is_ours(owner):
        return {}
    return {'__self__': owner, '__func__': getattr(value, '__func__', None)}


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith('mmadapt.')


def has_hidden_state(cls: type) -> bool:
    """Whether instances are larger than their attributes and slots explain, as in a C type."""
    pointers = len(slots_of(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    explained = object.__basicsize__ + pointers * _POINTER_BYTES
    return cls is not types.SimpleNamespace and cls.__basicsize__ > explained
