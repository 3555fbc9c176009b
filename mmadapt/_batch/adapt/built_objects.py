"""Applying the rescaling rules to hooks and modules that are already built.

Only attributes are set. No constructor runs, since it would wipe the object's state.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner, get_priority
from torch import nn

from mmadapt._batch.adapt.class_facts import facts_of
from mmadapt._core.recipe import Path, hook_specs, lookup, refuse, type_name
from mmadapt._core.rescale import Fitted, Rescaled
from mmadapt._core.rulebook import RuleBook, UserRules
from mmadapt._core.rules import Field, Kind, Row
from mmadapt._engine.config import class_names, resolve

# In the message hub, and so in checkpoints: what declared settings were before the rescaling.
_AS_BUILT = 'mmadapt_settings_as_built'
_ABSENT = object()


@dataclass(frozen=True)
class Assignment:
    """A new value for an attribute of a built object.

    Attributes:
        setting: ``'Class.name'``.
        declared: Whether its rule is not from the table.
        may_be_state: Whether a checkpoint could have put the present value there.
    """

    setting: str
    owner: Any
    attribute: str
    old: Any
    new: Any
    declared: bool = False
    may_be_state: bool = False


def per_batch_settings(model: nn.Module, rules: UserRules | None = None) -> list[str]:
    """The model's settings that count something in one forward pass, as ``'Class.name'``."""
    book = RuleBook(rules or {})
    return [
        f'{cls.__name__}.{name}'
        for cls in dict.fromkeys(map(type, model.modules()))
        for name, field in book.row('model', facts_of(cls)).fields.items()
        if field.kind is Kind.PER_BATCH
    ]


def built_parts(runner: Runner) -> Iterator[tuple[str, Any]]:
    """Each hook and module, after its role."""
    yield from (('hook', hook) for hook in runner.hooks)
    yield from (('model', module) for module in runner.model.modules())


def plan_assignments(
    runner: Runner, recipe: Mapping[str, Any], rescaled: Rescaled
) -> list[Assignment]:
    """What to set. It changes nothing, and refuses a setting that it cannot reach."""
    hooks = _built_hooks(runner, recipe)
    paths = {change.path[:2] for change in rescaled.changes if change.path[2:] == ('batch_size',)}
    resized = {id(hook): lookup(recipe, path) for path, hook in hooks.items() if path in paths}
    rows: dict[type, Row] = {}
    found = [
        each for fitted in rescaled.fitted for each in _of_fitted(runner, hooks, fitted, rescaled)
    ]
    for role, part in built_parts(runner):
        if type(part) not in rows:
            rows[type(part)] = rescaled.book.row(role, facts_of(type(part)))
        row = rows[type(part)]
        if id(part) in resized:
            row = replace(
                row, fields={'batch_size': Field(Kind.PER_BATCH, declared=True), **row.fields}
            )
        if row.fields:
            found += _assignments(part, row, rescaled)
        if id(part) in resized and 'SwAVHook' in class_names(type(part)):
            # Its before_run has rounded the queue down to whole batches of the old size.
            length = resized[id(part)].get('queue_length', 0)
            length -= length % rescaled.scaler.per_batch(part.batch_size)
            found.append(Assignment('', part, 'queue_length', part.queue_length, length))
    return found


def adapt_built_objects(
    runner: Runner, assignments: list[Assignment], rescaled: Rescaled, *, resumed: bool
) -> None:
    as_built = runner.message_hub.get_info(_AS_BUILT, {}) if resumed else {}
    for each in assignments:
        if each.may_be_state:
            # What a checkpoint has put there was rescaled when the run began.
            known = [*as_built.get(each.setting, ()), *rescaled.arguments.get(each.setting, ())]
            if resumed and each.old not in known:
                continue
            as_built[each.setting] = [*known, each.old] if each.old not in known else known
        if torch.is_tensor(tensor := getattr(each.owner, each.attribute)):
            tensor.detach().copy_(torch.as_tensor(each.new, dtype=tensor.dtype))
        else:
            setattr(each.owner, each.attribute, each.new)
    in_config = {setting.partition('.')[0] for setting in rescaled.arguments}
    declared = dict.fromkeys(each.setting for each in assignments if each.declared)
    if unwritten := [name for name in declared if name.partition('.')[0] not in in_config]:
        runner.logger.warning(
            f'This run rescales {", ".join(unwritten)}, which no argument in the config sets. A '
            'run from adapted_config.py will have the old values.'
        )
    if as_built:
        runner.message_hub.update_info(_AS_BUILT, as_built)
    for hook in runner.hooks:
        if {'YOLOv5ParamSchedulerHook', 'PPYOLOEParamSchedulerHook'} & {*class_names(type(hook))}:
            hook.before_train(runner)  # It only notes the base LRs, and has done so too early.


def _assignments(part: Any, row: Row, rescaled: Rescaled) -> Iterator[Assignment]:
    cls = type(part)
    attributes = {name: field.attribute or name for name, field in row.fields.items()}
    values = {name: _read(part, attribute) for name, attribute in attributes.items()}
    _check_reach(cls, row, values, rescaled)
    settings = {name: None if value is _ABSENT else value for name, value in values.items()}
    settings.setdefault('by_epoch', getattr(part, 'by_epoch', True))
    for name, new in rescaled.scaler.apply(row, settings, Kind).items():
        owner, leaf = _place_of(part, attributes[name])
        if getattr(getattr(type(owner), leaf, None), 'fset', True) is None:
            refuse(f'{cls.__name__}.{name} has a rule, but is a property that cannot be set')
        setting, declared = f'{cls.__name__}.{name}', row.fields[name].declared
        may_be_state = declared and _loads_state(part, owner, leaf)
        yield Assignment(setting, owner, leaf, settings[name], new, declared, may_be_state)


def _read(part: Any, attribute: str) -> Any:
    try:
        value = attrgetter(attribute)(part)
    except AttributeError:
        return _ABSENT
    return value.tolist() if torch.is_tensor(value) else value


def _check_reach(cls: type, row: Row, values: Mapping[str, Any], rescaled: Rescaled) -> None:
    """An argument that is not kept under its own name needs a rule for what is made from it."""
    declared = [n for n, f in row.fields.items() if f.declared and f.kind is not Kind.UNCHANGED]
    arguments = facts_of(cls).arguments
    has_derived = any(name not in arguments and values[name] is not _ABSENT for name in declared)
    for name in declared:
        setting = f'{cls.__name__}.{name}'
        if values[name] is not _ABSENT:
            continue
        if setting in rescaled.arguments and not has_derived:
            refuse(
                f'{setting} must change, but the built object has no attribute of that name. Add '
                'the attributes that are made from it to its batch_size_rules, or to rules='
            )
        if name not in arguments and setting not in rescaled.arguments:
            refuse(f'{setting} has a rule, but is neither an argument nor an attribute')


def _loads_state(part: Any, owner: Any, attribute: str) -> bool:
    if isinstance(part, Hook):
        return type(part).after_load_checkpoint is not Hook.after_load_checkpoint
    return torch.is_tensor(getattr(owner, attribute)) or any(
        getattr(type(part), name) is not getattr(nn.Module, name)
        for name in ('set_extra_state', 'state_dict')
    )


def _of_fitted(
    runner: Runner, hooks: Mapping[Path, Hook], fitted: Fitted, rescaled: Rescaled
) -> Iterator[Assignment]:
    """The loop and the schedulers are built anew, which leaves the hooks and the model."""
    spec = lookup(rescaled.config, fitted.path[:-1])
    if fitted.path[0] == 'model':
        kind = type_name(spec)
        modules = (m for m in runner.model.modules() if not kind or kind in class_names(type(m)))
        parts = [each for each in modules if _read(each, fitted.attribute) == fitted.old]
    elif fitted.path[0] in ('default_hooks', 'custom_hooks'):
        parts = [hooks[fitted.path[:2]]] if fitted.path[:2] in hooks else []
    else:
        return
    for part in parts:
        if fitted.attribute == 'max_epochs' and hasattr(part, 'scheduler_maps'):
            # mmyolo's YOLOv5 hook keeps it only inside a function.
            make = part.scheduler_maps[spec.get('scheduler_type', 'linear')]
            curve = make(lr_factor=spec.get('lr_factor', 0.01), max_epochs=fitted.new)
            yield Assignment(fitted.setting, part, 'scheduler_fn', part.scheduler_fn, curve)
        elif (old := _read(part, fitted.attribute)) is _ABSENT:
            parts = []
        else:
            new = fitted.follow(old) if fitted.follow else fitted.new
            yield Assignment(fitted.setting, *_place_of(part, fitted.attribute), old, new)
    if not parts:
        refuse(
            f'{fitted.setting} must be fitted to the length of the run, but no built object has an '
            'attribute of that name. Set it in your own config, and it stays as you write it'
        )


def _place_of(part: Any, attribute: str) -> tuple[Any, str]:
    path, _, leaf = attribute.rpartition('.')
    return attrgetter(path)(part) if path else part, leaf


def _built_hooks(runner: Runner, recipe: Mapping[str, Any]) -> dict[Path, Hook]:
    """The hook that each spec has built."""
    # Hooks of one priority keep the order in which they were registered.
    unmatched, found = list(runner.hooks), {}
    for path, spec in hook_specs(recipe):
        cls = resolve('hook', spec)
        alike = [hook for hook in unmatched if type(hook) is cls]
        if 'priority' in spec:
            alike = [h for h in alike if get_priority(h.priority) == get_priority(spec['priority'])]
        else:
            alike.sort(key=lambda hook: hook.priority != type(hook).priority)
        if alike:
            unmatched = [hook for hook in unmatched if hook is not alike[0]]
            found[path] = alike[0]
    return found
