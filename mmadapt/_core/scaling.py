"""The arithmetic of following a batch that grows by k."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.rules import IN_EPOCHS, Kind, Row

LR_EXPONENTS = {'sqrt': 0.5, 'linear': 1.0, 'none': 0.0}


def lr_factor(scale: float, lr_scaling: str) -> float:
    return math.sqrt(scale) if lr_scaling == 'sqrt' else scale ** LR_EXPONENTS[lr_scaling]


def summed_lr_factor(scale: float, growth: float, lr_scaling: str, uses_sgd: bool) -> float:
    """f for a loss that is summed over each rank's batch, which has grown by ``growth``.

    The gradient has grown with it, which stands for as much of k. Ranks and accumulation average,
    so the rest of k is scaled as usual. Growth beyond k is taken back where it lengthens the step.
    """
    covered = sorted([1, growth, scale])[1]
    return lr_factor(scale / covered, lr_scaling) * (covered / growth if uses_sgd else 1)


@dataclass(frozen=True)
class Phase:
    """The iterations from ``begin`` up to ``end``, which must stay at least ``shortest`` long."""

    begin: int
    end: int
    shortest: int = 1


class Scaler:
    """Rescales single settings, so that those which met at one iteration still meet.

    Args:
        scale: k, the growth of the global batch.
        lr_factor: f, what learning rates are multiplied by.
        phases: The schedulers' ranges, in iterations.
        run_length: The iterations in the run, before and after; ``None`` if unknown.
        growth: The growth of the samples in one forward pass.
    """

    def __init__(
        self,
        scale: float,
        lr_factor: float,
        phases: Iterable[Phase] = (),
        run_length: tuple[int, int] | None = None,
        growth: float = 1.0,
    ) -> None:
        self.growth = growth
        self.scale = scale
        self.lr_factor = lr_factor
        self._old_length = run_length[0] if run_length else None
        self._boundaries = self._place_boundaries(list(phases), run_length)

    def _place_boundaries(
        self, phases: Sequence[Phase], run_length: tuple[int, int] | None
    ) -> dict[float, int]:
        placed: dict[float, int] = {0: 0}
        for phase in phases:
            placed.update({at: self._divide(at) for at in (phase.begin, phase.end)})
        if run_length:
            placed[run_length[0]] = run_length[1]
            phases = [*phases, Phase(0, run_length[0])]
        order = sorted(placed)
        gaps = [(a, b, 0) for a, b in zip(order, order[1:])]
        gaps += [(p.begin, p.end, min(p.shortest, p.end - p.begin)) for p in phases]

        for begin, end, gap in sorted(gaps):
            placed[end] = max(placed[end], placed[begin] + gap)
        if run_length and placed[run_length[0]] > run_length[1]:
            # Keep the run's length instead, if the phases before its end have room to give.
            earlier = {**placed, run_length[0]: run_length[1]}
            for begin, end, gap in sorted(gaps, reverse=True):
                if end <= run_length[0]:
                    earlier[begin] = min(earlier[begin], earlier[end] - gap)
            if earlier[0] == 0:
                return earlier
        return placed

    def _divide(self, iterations: float) -> Any:
        if not 0 < iterations < math.inf or self.scale == 1:
            return iterations
        return max(round(iterations / self.scale), 1)

    def count(self, iterations: float) -> Any:
        """A number of iterations from the start. 0 stays 0, and a negative one, meaning never."""
        return self._boundaries.get(iterations, self._divide(iterations))

    def per_batch(self, count: Any) -> Any:
        if count <= 0:
            return count
        grown = count * self.growth
        return max(round(grown), 1) if isinstance(count, Integral) else grown

    def span(self, begin: float, length: float) -> Any:
        if length > 0 and begin + length in self._boundaries:
            return max(self.count(begin + length) - self.count(begin), 1)
        return self._divide(length)

    def interval(self, iterations: int) -> Any:
        nearest = self.count(iterations)
        if iterations <= 0 or not self._old_length:
            return nearest
        # The last iteration always validates and saves, so rounding down can add an event.
        events = math.ceil(self._old_length / iterations)
        new_length = self.count(self._old_length)
        exact = iterations / self.scale
        for candidate in (nearest, math.ceil(exact), math.floor(exact)):
            if candidate > 0 and math.ceil(new_length / candidate) == events:
                return candidate
        return nearest

    def apply(self, row: Row, settings: Mapping[str, Any], kinds: Iterable[Kind]) -> dict[str, Any]:
        """The new value of each of the row's settings that is of one of ``kinds`` and changes."""
        values = {name: settings.get(name, field.default) for name, field in row.fields.items()}
        factors = {Kind.LR: self.lr_factor, Kind.PER_BATCH: self.growth, Kind.UNCHANGED: 1}
        factors.update(dict.fromkeys(IN_EPOCHS, 1))
        changed = {}
        for name, field in row.fields.items():
            counts_epochs = field.only_if is not None and settings.get(field.only_if, True)
            if values[name] is None or field.kind not in kinds or counts_epochs:
                continue
            if factors.get(field.kind, self.scale) != 1:
                new = self._rescale(name, field.kind, {**settings, **values})
                if new != values[name]:
                    changed[name] = new
        return changed

    def _rescale(self, name: str, kind: Kind, settings: Mapping[str, Any]) -> Any:
        value, begin = settings[name], settings.get('begin', 0)
        formulas: dict[Kind, Callable[[Any], Any]] = {
            Kind.LR: lambda lr: lr * self.lr_factor,
            Kind.COUNT: self.count,
            Kind.PER_BATCH: self.per_batch,
            Kind.DECAY: lambda decay: decay**self.scale,
            Kind.EMA_MOMENTUM: lambda momentum: 1 - (1 - momentum) ** self.scale,
        }
        if kind in formulas:
            return _each_number(formulas[kind], value, name)
        if kind is Kind.INTERVAL:
            return self.interval(value)
        if kind is Kind.INTERVAL_CHANGES:
            return [(self.count(at), self.count(interval)) for at, interval in value]
        if kind is Kind.SPAN:
            return self.span(begin, value)
        if kind is Kind.WARMUP:
            return self._warmup(settings)
        if kind is Kind.SPAN_AFTER_WARMUP:
            if begin + settings['warmup'] + value not in self._boundaries:
                return self._divide(value)
            return max(self.span(begin, settings['warmup'] + value) - self._warmup(settings), 1)
        if kind is Kind.MILESTONES:
            return type(value)(self.span(begin, milestone) for milestone in value)
        if kind is Kind.PERIODS:
            return type(value)(self._periods(begin, value))
        if kind is Kind.STEP_DECAY:
            # A step cannot be shorter than one iteration, so that one decays further instead.
            return value ** max(self.scale / settings['step_size'], 1)
        raise NotImplementedError(kind)

    def _warmup(self, settings: Mapping[str, Any]) -> Any:
        begin, end = settings.get('begin', 0), settings.get('end', self._old_length)
        warmup = self.span(begin, settings['warmup'])
        if end is None:
            return warmup
        return min(warmup, self.count(end) - self.count(begin) - 1)

    def _periods(self, begin: int, periods: Sequence[int]) -> list[int]:
        rescaled: list[int] = []
        for restart in accumulate(periods):
            rescaled.append(max(self.span(begin, restart) - sum(rescaled), 1))
        return rescaled


def _each_number(formula: Callable[[Any], Any], value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_number(formula, item, name) for key, item in value.items()}
    if isinstance(value, (list, tuple, set)):
        return type(value)(_each_number(formula, item, name) for item in value)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise AdaptError(
            f'{name} is rescaled with the batch size, so it must hold numbers, not {value!r}.'
        )
    return formula(value)
