"""Reading from a class what the rescaling rules need."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS

from mmadapt._core.rulebook import ClassFacts
from mmadapt._core.rules import AUDITED_PACKAGES
from mmadapt._engine.config import class_names, resolve


def facts_of_spec(role: str, spec: Mapping[str, Any]) -> ClassFacts | None:
    """The facts of the class that a spec builds, if it can be found."""
    cls = spec.get('type')
    with suppress(RuntimeError):  # A model's dicts also name things from other registries.
        if role != 'constructor':
            cls = resolve(role, spec)
        elif isinstance(cls, str):
            scope = spec.get('_scope_')
            with OPTIM_WRAPPER_CONSTRUCTORS.switch_scope_and_registry(scope) as registry:
                cls = registry.get(cls)
    return facts_of(cls) if isinstance(cls, type) else None


def facts_of(cls: type) -> ClassFacts:
    declarations = {
        base.__name__: vars(base)['batch_size_rules']
        for base in reversed(cls.__mro__)
        if 'batch_size_rules' in vars(base)
    }
    arguments: dict[str, Any] = {}
    unaudited: list[str] = []
    for base in cls.__mro__:
        if not inspect.isfunction(constructor := vars(base).get('__init__')):
            continue
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for each in parameters:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                arguments.setdefault(
                    each.name, None if each.default is each.empty else each.default
                )
                if base.__module__.partition('.')[0] not in ('torch', *AUDITED_PACKAGES):
                    unaudited.append(each.name)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return ClassFacts(class_names(cls), declarations, arguments, list(dict.fromkeys(unaudited)))
