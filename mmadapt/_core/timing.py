"""The settings that say when something happens in a run, and those that a run falls short of."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mmadapt._core import rules
from mmadapt._core.recipe import (
    Path,
    counts_iterations,
    dotted,
    hook_specs,
    nested_dicts,
    scheduler_specs,
    type_name,
)
from mmadapt._core.rescale import NO_END, FindClass
from mmadapt._core.rulebook import ClassFacts, RuleBook
from mmadapt._core.rules import IN_EPOCHS, Field, Kind, Row

EPOCHS, ITERATIONS = 'epochs', 'iterations'
_TIMELESS = (Kind.LR, Kind.PER_BATCH, Kind.LOADER_BATCH, Kind.UNCHANGED)
# A decay may be planned this much longer than its run, as some published ones are.
_SLACK = 1.25
# After three times its horizon, an average has 5% of the initial weights left.
_HORIZONS = 3


class Length(NamedTuple):
    """Of a run. An iteration-based one has no ``epochs``."""

    epochs: int | None
    iterations: int

    def of(self, unit: str) -> int | None:
        return self.epochs if unit == EPOCHS else self.iterations


@dataclass(frozen=True)
class Part:
    """A scheduler, a hook, a module or the loop, with those of its settings that count time.

    Attributes:
        values: Its settings, with the defaults of those in ``row``.
        by_epoch: Whether the kinds that usually count iterations count epochs here.
    """

    role: str
    path: Path
    names: tuple[str, ...]
    row: Row
    values: Mapping[str, Any]
    by_epoch: bool = False

    def unit(self, name: str) -> str:
        field = self.row.fields[name]
        in_epochs = self.by_epoch or field.kind in IN_EPOCHS
        return EPOCHS if in_epochs or (field.only_if and self._has(field.only_if)) else ITERATIONS

    def _has(self, flag: str) -> bool:
        return bool(self.values.get(flag, True))

    @property
    def is_warmup(self) -> bool:
        """Whether it is a scheduler that raises the LR at the start."""
        name, values = self.names[0], self.values
        rises = values.get('start_factor', 0) < values.get('end_factor', 1)
        kinds = ('Linear', 'Constant', 'QuadraticWarmup')
        is_first = self.role == 'scheduler' and 'end' in self.row.fields and not values.get('begin')
        return is_first and name.startswith(kinds) and rises and values.get('factor', 0) < 1


def timed_parts(config: Mapping[str, Any], book: RuleBook, find_class: FindClass) -> Iterator[Part]:
    def part(role: str, path: Path, spec: Mapping[str, Any], row: Row | None = None) -> Part:
        facts = ClassFacts([str(path[-1])])
        if row is None:
            facts = find_class(role, spec) or ClassFacts([type_name(spec)])
            row = book.row(role, facts)
        fields, defaults = dict(row.fields), {}
        if role == 'scheduler':
            ends = [key for key in ('begin', 'end') if spec.get(key, NO_END) < NO_END]
            fields = {**dict.fromkeys(ends, Field(Kind.COUNT)), **fields}
        elif role == 'hook':
            defaults = dict(rules.EMA_DEFAULTS.get(type_name({'type': spec.get('ema_type')}), {}))
        values = {**{name: each.default for name, each in fields.items()}, **defaults, **spec}
        # A module's momentum, such as a teacher's, is a part of its method.
        skipped = (*_TIMELESS, *((Kind.EMA_MOMENTUM, Kind.DECAY) if role == 'model' else ()))
        fields = {
            n: f for n, f in fields.items() if f.kind not in skipped and values[n] is not None
        }
        by_epoch = {'scheduler': spec.get('by_epoch', True), 'loop': not counts_iterations(config)}
        row = replace(row, fields=fields)
        return Part(role, path, (*facts.names,), row, values, bool(by_epoch.get(role)))

    loop = {n: each for n, each in rules.ITERATION_LOOP.fields.items() if n != 'max_iters'}
    if not counts_iterations(config):
        loop['val_interval'] = Field(Kind.INTERVAL)
    yield part('loop', ('train_cfg',), config['train_cfg'], Row(loop))
    yield from (part('scheduler', path, spec) for path, spec in scheduler_specs(config))
    yield from (part('hook', path, spec) for path, spec in hook_specs(config) if 'type' in spec)
    for path, spec in nested_dicts(config.get('model'), ('model',)):
        if 'type' in spec or path[-1] in rules.MODEL_SECTIONS:
            section = None if 'type' in spec else rules.MODEL_SECTIONS[str(path[-1])]
            yield part('model', path, spec, section)


def horizon_of(kind: Kind, value: Any) -> float:
    """The steps that a setting takes to act in full, or 0."""
    if isinstance(value, Mapping):
        return max((horizon_of(kind, each) for each in value.values()), default=0)
    if kind is Kind.EMA_MOMENTUM:
        return 1 / value if value > 0 else 0
    return max(value, 0) if kind is Kind.COUNT and isinstance(value, (int, float)) else 0


def epochs_in(actions: Any) -> list[int]:
    """Those of a ``BY_EPOCH`` setting."""
    return [*actions] if isinstance(actions, Mapping) else [a['action_epoch'] for a in actions]


def out_of_reach(parts: list[Part], run: Length) -> list[str]:
    """Words for each setting that the run never reaches, or does not outlast."""
    found = []
    for part in parts:
        for name in part.row.fields:
            unit = part.unit(name)
            if (length := run.of(unit)) is None:
                is_idle = part.role == 'scheduler' and not part.values.get('convert_to_iter_based')
                problem = 'counts epochs, and this loop has none' if is_idle else ''
            else:
                problem = _shortfall(part, name, length)
            if problem:
                setting = dotted((*part.path, name))
                is_table = part.row.fields[name].kind is Kind.BY_EPOCH
                value = '' if is_table else f'={part.values[name]}'
                owner = '' if part.names[0] in part.path else f' of {part.names[0]}'
                found.append(f'{setting}{value}{owner} {problem.format(unit=unit)}')
    decays = [part for part in parts if part.role == 'scheduler' and not part.is_warmup]
    shares = [p.values.get('end', NO_END) / (run.of(p.unit('end')) or 1) for p in _ended(decays)]
    if decays and len(shares) == len(decays) and max(shares) * _SLACK < 1:
        found.append(f'param_scheduler ends after {max(shares):.0%} of the run')
    return found


def _ended(parts: list[Part]) -> list[Part]:
    return [part for part in parts if 'end' in part.row.fields]


def _shortfall(part: Part, name: str, length: int) -> str:
    kind, value, begin = part.row.fields[name].kind, part.values[name], part.values.get('begin', 0)
    never = 'is never reached'
    if kind is Kind.WARMUP or (name == 'end' and part.is_warmup) or 'warmup' in name:
        is_long = isinstance(value, (int, float)) and value > length / 2
        return 'is a warmup of more than half of the run' if is_long else ''
    if kind is Kind.EMA_MOMENTUM:
        steps = horizon_of(kind, value)
        words = f'averages over {steps:.0f} {{unit}}, so it keeps much of the initial weights'
        return words if steps * _HORIZONS > length and name != 'end_momentum' else ''
    if name == 'end' and part.role == 'scheduler':
        # Only these take the pace of their decay from it.
        is_paced = any(each.startswith(('Poly', 'Linear', 'Cosine')) for each in part.names)
        kind = Kind.SPAN if is_paced and not part.values.get('T_max') else Kind.UNCHANGED
        begin = 0
    if kind in (Kind.SPAN, Kind.SPAN_AFTER_WARMUP, Kind.ALL_EPOCHS):
        return 'makes a decay that outlasts the run' if begin + value > _SLACK * length else ''
    if kind is Kind.MILESTONES:
        return never if begin + max(value, default=0) >= length else ''
    if kind is Kind.BY_EPOCH:
        return never if max(epochs_in(value), default=0) > length else ''
    if kind is Kind.INTERVAL_CHANGES:
        return never if max((at for at, _ in value), default=0) > length else ''
    if kind is Kind.INTERVAL or name in ('val_begin', 'save_begin'):
        return never if value > length else ''
    if 'last' in name and kind is Kind.EPOCHS:
        return 'is the whole run' if value >= length else ''
    steps = horizon_of(Kind.COUNT, value) if kind in (Kind.COUNT, Kind.EPOCHS) else 0
    return never if steps >= length else ''
