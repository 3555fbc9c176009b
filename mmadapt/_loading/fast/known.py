"""Whether a stock class is the one that its twin was written for.

A version number does not tell: toolboxes are often installed from a clone and edited there, and
other libraries patch them. So the code itself is compared, by a digest of its source.
"""

from __future__ import annotations

import hashlib
import inspect
import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any

import cv2
import numpy as np
from mmengine.utils import digit_version

from mmadapt._loading.fast.digests import DIGESTS

# From the first up to, but not including, the second.
_VERSIONS = {'OpenCV': (cv2, '4.8', '4.15'), 'NumPy': (np, '1.23', '3')}


def unknown_library() -> str | None:
    for name, (module, first, beyond) in _VERSIONS.items():
        if not digit_version(first) <= digit_version(module.__version__) < digit_version(beyond):
            return f'it needs {name} >={first},<{beyond}, and this is {module.__version__}.'
    return None


def name_of(kind: type) -> str:
    return f'{str(kind.__module__).partition(".")[0]}.{kind.__qualname__}'


@cache
def is_known(kind: type, relies_on: tuple[str, ...] = ()) -> bool:
    try:
        return digest_of(kind, relies_on) in DIGESTS.get(name_of(kind), ())
    except (OSError, TypeError, ImportError, AttributeError):  # There is no source to compare.
        return False


def digest_of(kind: type, relies_on: tuple[str, ...] = ()) -> str:
    parts = [kind, *map(pkgutil.resolve_name, relies_on)]
    source = ''.join(_source(function) for part in parts for function in _functions(part))
    return hashlib.sha256(source.encode()).hexdigest()[:16]


@cache
def _source(function: Any) -> str:
    return inspect.getsource(function.__code__)


def _functions(value: Any) -> Iterator[Any]:
    """All that a class or a function is made of, from under any decorators."""
    if inspect.isclass(value):
        for base in value.__mro__[:-1]:
            for name, member in vars(base).items():
                if name != '__repr__' and not inspect.isclass(member):
                    yield from _functions(member)
    elif inspect.isfunction(value):
        yield value
        for cell in value.__closure__ or ():
            if inspect.isfunction(inner := cell.cell_contents) and inner is not value:
                yield from _functions(inner)
    else:
        for name in ('__func__', 'func', 'fget'):
            if (inner := getattr(value, name, None)) is not None:
                yield from _functions(inner)
