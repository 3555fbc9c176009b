"""Applying the rescaling rules to hooks and modules that are already built."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from mmengine.runner import Runner
from torch import nn

from mmadapt._core import rules
from mmadapt._core.recipe import (
    hook_specs,
    lookup,
)
from mmadapt._core.rescale import Rescaled, find_row, hook_row
from mmadapt._core.rules import Kind, Row
from mmadapt._core.scaling import Scaler
from mmadapt._engine.config import class_names, resolve


def adapt_built_objects(runner: Runner, recipe: Mapping[str, Any], rescaled: Rescaled) -> None:
    _adapt_hooks(runner, recipe, rescaled)
    for module in runner.model.modules():
        if row := find_row(rules.MODELS, class_names(type(module))):
            _adapt_object(module, row, rescaled.scaler)


def per_batch_settings(model: nn.Module) -> list[str]:
    names = {name for module in model.modules() for name in class_names(type(module))}
    return ['OhemCrossEntropy.min_kept'] if 'OhemCrossEntropy' in names else []


def _adapt_hooks(runner: Runner, recipe: Mapping[str, Any], rescaled: Rescaled) -> None:
    resized = {change.path[:2] for change in rescaled.changes if change.path[2:] == ('batch_size',)}
    hooks = list(runner.hooks)
    for path, spec in hook_specs(recipe):
        if path in resized:
            # A hook derives other values from its batch size, so it starts over.
            cls = resolve('hook', spec)
            hook = hooks.pop([type(hook) for hook in hooks].index(cls))
            reserved = ('type', 'priority', '_scope_')
            hook.__init__(**{k: v for k, v in lookup(recipe, path).items() if k not in reserved})
            hook.before_run(runner)
    for hook in hooks:
        if row := hook_row(recipe, class_names(type(hook))):
            _adapt_object(hook, row, rescaled.scaler)


def _adapt_object(target: Any, row: Row, scaler: Scaler) -> None:
    """Apply a row to the attributes in which a built object keeps its arguments."""
    attributes = {name: field.attribute or name for name, field in row.fields.items()}
    settings: dict[str, Any] = {'by_epoch': getattr(target, 'by_epoch', True)}
    for name, attribute in attributes.items():
        settings[name] = None
        with suppress(AttributeError):
            settings[name] = attrgetter(attribute)(target)
    for name, new in scaler.apply(row, settings, Kind).items():
        owner, _, leaf = attributes[name].rpartition('.')
        setattr(attrgetter(owner)(target) if owner else target, leaf, new)
