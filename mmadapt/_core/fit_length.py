"""Fitting what a config has inherited to the length of its run, for ``mode='finetune'``.

A setting keeps its share of the run. That share is not known for a number of iterations in an
epoch-based recipe, whose data set is not at hand. Such a number is only kept from being too long.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmadapt._core.origin import Origin
from mmadapt._core.recipe import Path
from mmadapt._core.rescale import Fitted, Rescaled
from mmadapt._core.rulebook import table_row
from mmadapt._core.rules import IN_EPOCHS, Kind, Row
from mmadapt._core.scaling import Phase, Scaler
from mmadapt._core.settings import walk_settings
from mmadapt._core.timing import EPOCHS, ITERATIONS, Length, Part, horizon_of

LONGEST_WARMUP = 0.1
# Slightly above the share that ConvNeXt's recipe has on ImageNet.
LONGEST_HORIZON = 0.125
# In a run of a few steps it would round to 1, which mmengine refuses.
_HIGHEST_MOMENTUM = 0.9
# Epochs are first cut into this many steps, so that a phase of one epoch has room to stay a phase.
_STEPS_IN_AN_EPOCH = 1000

# The length of the run that a setting was meant for, as a number and a unit.
Meant = tuple[Any, str]


def fit_length(recipe: Rescaled, parts: Sequence[Part], origin: Origin, run: Length) -> None:
    """Change the inherited settings of ``parts``, which are those of ``recipe.config``."""
    fitter = _Fitter(recipe, origin, run)
    groups: dict[tuple[Meant, str, bool], list[tuple[Part, list[str]]]] = defaultdict(list)
    for part in parts:
        by_length = defaultdict(list)
        for name in part.row.fields:
            if meant := fitter.meant_for(part.path, name):
                by_length[meant].append(name)
        if part.role != 'scheduler':
            for meant, names in by_length.items():
                fitter.fit_part(part, names, meant)
            continue
        converts = part.by_epoch and fitter.may_convert(part)
        if converts and not by_length:
            by_length[fitter.meant_for(part.path, 'type')] = []
        for meant, names in by_length.items():
            unit = EPOCHS if part.by_epoch else ITERATIONS
            groups[meant, unit, converts and len(by_length) == 1].append((part, names))
    for (meant, unit, converts), members in groups.items():
        fitter.fit_schedulers(members, meant, unit, converts)
    for part in parts:
        if part.values.get('save_last') is False and fitter.meant_for(part.path, 'save_last'):
            fitter.set(part, 'save_last', True, 'the run saves its last weights')


class _Fitter:
    def __init__(self, recipe: Rescaled, origin: Origin, run: Length) -> None:
        self._recipe, self._origin, self._run = recipe, origin, run
        self._names = {path: name for path, name, _ in walk_settings(recipe.config)}
        self._owners = {p[:-1]: name.rpartition('.')[0] for p, name in self._names.items()}

    def meant_for(self, path: Path, name: str) -> Any:
        """Empty for a setting that the user has written."""
        inside = [n for at, n in self._names.items() if at[: len(path) + 1] == (*path, name)]
        names = [n for n in inside if n in self._origin.values]
        lengths = map(self._origin.length_behind, names or [f'{self._owners.get(path)}.{name}'])
        return min(map(tuple, lengths))

    def may_convert(self, part: Part) -> bool:
        """Whether a scheduler that counts epochs can count iterations, which are finer."""
        is_inherited = all(self.meant_for(part.path, name) for name in part.values)
        kinds = {field.kind for field in part.row.fields.values()}
        is_known = table_row('scheduler', part.names[:1]) and not kinds & {*IN_EPOCHS}
        return bool(is_inherited and is_known and 'Plateau' not in part.names[0])

    def set(self, part: Part, name: str, new: Any, reason: str, **more: Any) -> None:
        old, path = part.values.get(name), (*part.path, name)
        self._recipe.set(path, new, old)
        if new != old or len({*more.get('units', ())}) > 1:
            field = part.row.fields.get(name)
            attribute = (field and field.attribute) or name
            self._recipe.fitted.append(Fitted(path, old, new, reason, attribute=attribute, **more))

    def fit_schedulers(
        self, members: list[tuple[Part, list[str]]], meant: Meant, unit: str, converts: bool
    ) -> None:
        new_unit = ITERATIONS if converts else unit
        old, new = meant[0], self._run.of(new_unit)
        reason, run_length = _same_share(meant, self._run), None
        if unit == ITERATIONS and meant[1] == EPOCHS:
            old = max(_implied_length(part, names) for part, names in members)
            reason = f'a warmup takes at most {LONGEST_WARMUP:.0%} of the run'
            if not new or old <= new:
                return
        elif unit != meant[1] or not new or old == self._run.of(unit):
            return
        else:
            run_length = (old := old * _STEPS_IN_AN_EPOCH if converts else old), new
        finer = Scaler(1 / _STEPS_IN_AN_EPOCH if converts else 1, 1)
        values = [
            {**part.values, **finer.apply(part.row, part.values, Kind)} for part, _ in members
        ]
        phases = [
            Phase(begin, end, part.row.shortest)
            for (part, _), each in zip(members, values)
            if (begin := each.get('begin', 0)) < (end := each.get('end', run_length and old) or 0)
        ]
        scaler = Scaler(old / new, 1, phases, run_length)
        for (part, names), each in zip(members, values):
            fitted = {**each, **scaler.apply(part.row, each, Kind)}
            for name in names:
                kind = part.row.fields[name].kind
                if kind in IN_EPOCHS:
                    self.fit_part(part, [name], meant)
                    continue
                if kind is Kind.MILESTONES:  # The last one still has an effect.
                    last = new - 1 - fitted.get('begin', 0)
                    pairs = zip(each[name], fitted[name])
                    fitted[name] = [min(b, last) if a < old else b for a, b in pairs]
                if kind is Kind.STEP_DECAY:  # Rounding a short step must not change the pace.
                    pace = fitted['step_size'] * old / new / each['step_size']
                    fitted[name] = each[name] ** (pace if abs(pace - 1) > 0.005 else 1)
                counts = kind not in (Kind.DECAY, Kind.STEP_DECAY, Kind.EMA_MOMENTUM)
                units = (unit, new_unit) if counts and each[name] else ('', '')
                self.set(part, name, fitted[name], reason, units=units)
            if converts:
                self._recipe.set((*part.path, 'by_epoch'), False, True)
                self._recipe.set((*part.path, 'convert_to_iter_based'), False, False)

    def fit_part(self, part: Part, names: list[str], meant: Meant) -> None:
        """A hook, a module or the loop."""
        for name in names:
            field, value, unit = part.row.fields[name], part.values[name], part.unit(name)
            # The loop's intervals were written in the recipe's unit, even if the loop is another.
            old_unit = meant[1] if part.role == 'loop' else unit
            old, new, reason = meant[0], self._run.of(unit), _same_share(meant, self._run)
            if not new or (old_unit, meant[1]) == (EPOCHS, ITERATIONS):
                continue
            if old_unit != meant[1]:
                old = max(new, _longest_horizon(part, names) / LONGEST_HORIZON)
                old = max(new, value) if field.kind is Kind.INTERVAL else old
                reason = f'it takes at most {LONGEST_HORIZON:.1%} of the run to act'
            if old == new:
                continue
            follow: Callable[[Any], Any] | None = None
            if field.kind is Kind.BY_EPOCH:
                fitted = (follow := partial(_move_actions, share=new / old, epochs=new))(value)
            elif field.kind is Kind.EPOCHS and 0 < value < old:
                # A setting of the user's own may be an interval, which must not become 0.
                fitted = max(min(round(value * new / old), new - 1), int(field.declared))
            elif field.kind is Kind.INTERVAL and value == 1:
                fitted = value
            else:
                kind = Kind.COUNT if field.kind in IN_EPOCHS else field.kind
                row = Row({name: replace(field, kind=kind, only_if=None)})
                fitted = Scaler(old / new, 1).apply(row, part.values, Kind).get(name, value)
            if field.kind is Kind.EMA_MOMENTUM:
                fitted = min(fitted, max(value, _HIGHEST_MOMENTUM))
            counts = field.kind not in (Kind.DECAY, Kind.EMA_MOMENTUM)
            units = (old_unit, unit) if counts and value else ('', '')
            self.set(part, name, fitted, reason, units=units, follow=follow)


def _same_share(meant: Meant, run: Length) -> str:
    now = f'{run.epochs} {EPOCHS}' if run.epochs else f'{run.iterations} {ITERATIONS}'
    return f'the same share of {now} as of {meant[0]}' + ('' if meant[1] in now else f' {meant[1]}')


def _implied_length(part: Part, names: list[str]) -> float:
    """The fewest iterations in which a scheduler's settings make sense."""
    lengths = [0.0]
    for name in names:
        kind, value = part.row.fields[name].kind, part.values[name]
        if kind is Kind.WARMUP or (name == 'end' and part.is_warmup):
            lengths.append(value / LONGEST_WARMUP)
        elif kind in (Kind.COUNT, Kind.SPAN, Kind.SPAN_AFTER_WARMUP):
            lengths.append(value)
        elif kind is Kind.MILESTONES:
            lengths.append(max(value, default=0) / (1 - LONGEST_WARMUP))
    return max(lengths)


def _longest_horizon(part: Part, names: list[str]) -> float:
    counted = [name for name in names if part.unit(name) == ITERATIONS and name != 'end_momentum']
    return max((horizon_of(part.row.fields[n].kind, part.values[n]) for n in counted), default=0)


def _move_actions(actions: Any, share: float, epochs: int) -> Any:
    """Actions that fall into one epoch are joined.

    They are a dict by epoch, or a list of dicts that each have an ``action_epoch``.
    """
    is_dict = isinstance(actions, Mapping)
    pairs = actions.items() if is_dict else ((each['action_epoch'], each) for each in actions)
    moved: dict[int, Any] = {}
    for epoch, action in sorted(pairs, key=lambda pair: pair[0]):
        new = max(min(round(epoch * share), epochs - 1), 1)
        moved[new] = {**moved.get(new, {}), **action}
    return moved if is_dict else [{**each, 'action_epoch': at} for at, each in moved.items()]
