"""Rescaling a whole recipe: one pure function from a config and a batch size to a config."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmadapt._core import rules
from mmadapt._core.recipe import (
    HOOK_NAME,
    Lineage,
    Path,
    check_supported,
    configured_batch_size,
    copy_tree,
    counts_iterations,
    hook_specs,
    loader_batch_size,
    loader_batch_sizes,
    loader_specs,
    lookup,
    name_only,
    nested_dicts,
    scheduler_specs,
    type_name,
)
from mmadapt._core.rules import Kind, Row
from mmadapt._core.scaling import Phase, Scaler

_NO_END = 10**9  # mmengine's INF
_LOOKS_BATCH_DEPENDENT = re.compile(r'(^|_)(iters?|iterations?|lr|momentum)$')


@dataclass(frozen=True)
class Change:
    path: Path
    old: Any
    new: Any

    @property
    def setting(self) -> str:
        """The path as ``--cfg-options`` spells it."""
        return '.'.join(map(str, self.path))


@dataclass
class Rescaled:
    """A rescaled config, what changed in it, and the scaler to apply to objects already built."""

    config: dict[str, Any]
    scaler: Scaler
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def set(self, path: Path, new: Any, default: Any = None) -> None:
        parent = lookup(self.config, path[:-1])
        old = parent.get(path[-1], default)
        if new != old:
            parent[path[-1]] = new
            self.changes.append(Change(path, old, new))


def rescale(
    config: Mapping[str, Any],
    batch_size: int,
    scale: float,
    lr_factor: float,
    *,
    run_length: tuple[int, int] | None = None,
    lineage: Lineage = name_only,
    keeps_clock: bool = False,
) -> Rescaled:
    """Rewrite a recipe for another batch size, and take ``AutoBatchSizeHook`` out of it.

    Args:
        config: The recipe, as plain dicts and lists. It is not changed.
        batch_size: The new batch size of each rank.
        scale: k, the new global batch over the one that the recipe was tuned for.
        lr_factor: f, what learning rates are multiplied by.
        run_length: The iterations of an epoch-based run, before and after.
        lineage: Lets a subclass follow the rules of its base.
        keeps_clock: Whether ``num_batch_per_epoch`` counts the recipe's global batches, and not
            batches of the configured size.

    Raises:
        AdaptError: The recipe has a part that cannot be rescaled.
    """
    check_supported(config)
    if counts_iterations(config):
        max_iters = config['train_cfg']['max_iters']
        run_length = max_iters, Scaler(scale, lr_factor).count(max_iters)
    phases = [
        Phase(spec.get('begin', 0), end, _scheduler_row(lineage('scheduler', spec)).shortest)
        for _, spec in scheduler_specs(config)
        if not spec.get('by_epoch', True)
        and spec.get('begin', 0) < (end := spec.get('end', (run_length or [0])[0])) < _NO_END
    ]
    result = Rescaled(copy_tree(config), Scaler(scale, lr_factor, phases, run_length))
    _rescale_loaders(result, batch_size, keeps_clock)
    _rescale_optimizers(result)
    if counts_iterations(config):
        _apply_row(result, ('train_cfg',), rules.ITERATION_LOOP)
        if run_length and (longer := result.config['train_cfg']['max_iters']) > run_length[1]:
            result.warnings.append(
                f'The run takes {longer} iterations, not {run_length[1]}, so that no phase of '
                'its schedule is empty. Lower max_scale to see no more samples than configured.'
            )
    for path, spec in scheduler_specs(config):
        _rescale_scheduler(result, path, lineage('scheduler', spec))
    for path, spec in hook_specs(config):
        _rescale_hook(result, path, lineage('hook', spec))
        if spec.get('batch_size') == configured_batch_size(config):
            result.set((*path, 'batch_size'), batch_size)
    for path, spec in nested_dicts(config.get('model'), ('model',)):
        if 'type' in spec and (row := find_row(rules.MODELS, lineage('model', spec))):
            _apply_row(result, path, row)
    _remove_own_hook(result.config, lineage)
    return result


def shortest_epoch(config: Mapping[str, Any], lineage: Lineage = name_only) -> int:
    """The fewest iterations per epoch with which no converted scheduler becomes too short."""
    shortest = 1
    for _, spec in scheduler_specs(config):
        if spec.get('convert_to_iter_based'):
            begin, end = (
                spec.get('begin', 0),
                spec.get('end', config['train_cfg'].get('max_epochs')),
            )
            steps = _scheduler_row(lineage('scheduler', spec)).shortest
            if end is not None and end > begin:
                # Each end is rounded down by itself, which can cost a fractional range a step.
                steps += bool(begin % 1)
                shortest = max(shortest, int(-(-steps // (end - begin))))
    return shortest


def find_row(table: Mapping[str, Row], names: Sequence[str]) -> Row | None:
    return next((table[name] for name in names if name in table), None)


def hook_row(config: Mapping[str, Any], names: Sequence[str]) -> Row | None:
    row = find_row(rules.HOOKS, names)
    if row and row.iteration_loop_only and not counts_iterations(config):
        return Row()
    return row


def _family(scheduler_name: str) -> str:
    return re.sub(f'({"|".join(rules.SCHEDULER_SUFFIXES)})$', '', scheduler_name)


def _scheduler_row(names: Sequence[str]) -> Row:
    return find_row(rules.SCHEDULERS, [_family(name) for name in names]) or Row()


def _apply_row(
    result: Rescaled,
    path: Path,
    row: Row,
    kinds: Sequence[Kind] = tuple(Kind),
    defaults: Mapping[str, Any] | None = None,
) -> None:
    settings = {**(defaults or {}), **lookup(result.config, path)}
    for name, new in result.scaler.apply(row, settings, kinds).items():
        result.set((*path, name), new, settings.get(name, row.fields[name].default))


def _rescale_loaders(result: Rescaled, batch_size: int, keeps_clock: bool) -> None:
    sizes = loader_batch_sizes(result.config, batch_size)
    for (path, loader), new in zip(loader_specs(result.config), sizes):
        old = loader_batch_size(loader)
        if new == old:
            continue
        result.set((*path, 'batch_size'), new, default=1)
        for key in ('sampler', 'batch_sampler'):
            if 'batch_size' in (loader.get(key) or {}):
                result.set((*path, key, 'batch_size'), new)
        if loader.get('num_batch_per_epoch'):
            # Rounded down, because a longer slice could run past the end of the data set.
            count = loader['num_batch_per_epoch']
            batches = max(
                int(count / result.scaler.scale) if keeps_clock else count * old // new, 1
            )
            result.set((*path, 'num_batch_per_epoch'), batches)


def _rescale_optimizers(result: Rescaled) -> None:
    absolute_lr = Row({'lr': rules.Field(Kind.LR)})
    for path, spec in nested_dicts(result.config['optim_wrapper'], ('optim_wrapper',)):
        if isinstance(spec.get('lr'), (int, float)):
            _apply_row(result, path, absolute_lr)
    # mmengine multiplies the LR by batch / base_batch_size, and that ratio must not grow too.
    base = (result.config.get('auto_scale_lr') or {}).get('base_batch_size')
    if base:
        grown = round(base * result.scaler.scale, 9)
        result.set(('auto_scale_lr', 'base_batch_size'), int(grown) if grown % 1 == 0 else grown)


def _rescale_scheduler(result: Rescaled, path: Path, names: Sequence[str]) -> None:
    spec, scaler = lookup(result.config, path), result.scaler
    by_iteration = not spec.get('by_epoch', True)
    kinds: list[Kind] = [kind for kind in Kind if kind is not Kind.LR] if by_iteration else []
    if spec.get('convert_to_iter_based'):
        kinds.append(Kind.DECAY)
    if spec.get('param_name') == 'lr' or any(re.search('LR', name) for name in names):
        kinds.append(Kind.LR)

    old_step = spec.get('step_size')
    _apply_row(result, path, _scheduler_row(names), kinds)
    if by_iteration:
        for key in ('begin', 'end'):
            if spec.get(key, _NO_END) < _NO_END:
                result.set((*path, key), scaler.count(spec[key]))
        exact_step = (old_step or 0) / scaler.scale
        if exact_step > 1 and abs(spec['step_size'] / exact_step - 1) > 0.05:
            result.warnings.append(
                f'The step_size of {names[0]} would be {exact_step:.2f} iterations and is '
                f'rounded to {spec["step_size"]}, which changes the pace of its decay.'
            )
    if _family(names[0]) not in rules.SCHEDULERS and (scaler.scale, scaler.lr_factor) != (1, 1):
        known = next((name for name in names if _family(name) in rules.SCHEDULERS), None)
        rescaled = f'the arguments that it shares with {known}' if known else 'its begin and end'
        result.warnings.append(
            f'{HOOK_NAME} does not know the scheduler {names[0]}, and rescales only {rescaled}. '
            'Check its other lengths and learning rates in adapted_config.py.'
        )


def _rescale_hook(result: Rescaled, path: Path, names: Sequence[str]) -> None:
    spec = lookup(result.config, path)
    if row := hook_row(result.config, names):
        ema_type = type_name({'type': spec.get('ema_type', '')})
        _apply_row(result, path, row, defaults=rules.EMA_DEFAULTS.get(ema_type))
    elif result.scaler.scale != 1:
        keys = [key for key in spec if _LOOKS_BATCH_DEPENDENT.search(key)]
        if keys:
            result.warnings.append(
                f'{HOOK_NAME} does not know the hook {names[0]}, and leaves its '
                f'{", ".join(keys)} unchanged. Check whether that depends on the batch size.'
            )


def _remove_own_hook(config: dict[str, Any], lineage: Lineage) -> None:
    own = [path for path, spec in hook_specs(config) if HOOK_NAME in lineage('hook', spec)]
    for group, key in reversed(own):
        if isinstance(config[str(group)], tuple):
            config[str(group)] = list(config[str(group)])
        del config[str(group)][key]
