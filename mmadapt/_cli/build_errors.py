"""The name that a registry could not build from, and the names that it would have taken."""

from __future__ import annotations

import inspect
import re
import traceback
from typing import Any

from mmengine.registry import build_from_cfg
from mmengine.runner import Runner


def unknown_name(error: BaseException) -> tuple[str, dict[str, str]] | None:
    """The config's ``type`` or argument that ``error`` is about, and how to spell known ones."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    builds = [frame.f_locals for frame in frames if frame.f_code is build_from_cfg.__code__]
    build = builds[-1] if builds else {}
    built = build.get('obj_cls')
    if isinstance(error, KeyError) and built is None and isinstance(build.get('obj_type'), str):
        return build['obj_type'].rpartition('.')[2], _types(build['registry'])
    match = re.match(r"(\w+).* unexpected keyword argument '(\w+)'", str(error))
    if not (isinstance(error, TypeError) and match):
        return None
    callee, argument = match.groups()
    if frames[-1].f_globals['__name__'] == Runner.__module__:
        built = frames[-1].f_globals.get(callee)  # It builds loops and loaders without a registry.
    elif argument not in build.get('args', ()):
        return None
    return (argument, {name: name for name in _arguments(built)}) if built else None


def _types(registry: Any) -> dict[str, str]:
    types: dict[str, str] = {}
    while registry is not None:
        for name, cls in registry.module_dict.items():
            # Only the dotted name works where nothing has imported mmadapt.
            is_ours = getattr(cls, '__module__', '').startswith('mmadapt.')
            types.setdefault(name, f'mmadapt.{name}' if is_ours else name)
        registry = registry.parent
    return types


def _arguments(built: Any) -> list[str]:
    """A class's arguments, with those that ``**kwargs`` hands on to its bases."""
    names = []
    takers = [vars(cls).get('__init__') for cls in getattr(built, '__mro__', ())] or [built]
    for taker in filter(inspect.isfunction, takers):
        parameters = inspect.signature(taker).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        names += [parameter.name for parameter in named if parameter.name != 'self']
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names
