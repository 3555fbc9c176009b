"""Choosing how to run a rank's share of the global batch: the size of its pieces, and remedies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmadapt._core.plan import Remedy

Remedies = tuple[Remedy, ...]
# A larger piece leaves less room for surprises, so it must be this much faster.
_WORTHWHILE_GAIN = 1.02
_LEAST_GROWTH = 1.9
_PATIENCE = 2


@dataclass(frozen=True)
class PlanTrial:
    """What one plan took. Its bytes and seconds are ``None`` if memory ran out."""

    piece_size: int
    remedies: Remedies
    fits: bool
    peak_bytes: int | None
    iteration_seconds: float | None
    lockstep: bool = False


class PlanSearch:
    """Picks among plans by measuring few of them.

    Args:
        try_plan: Measures one.
        ladder: The sets of remedies, cheapest first.
        ceiling_bytes: The most that a plan may use.
        baseline_bytes: What is in use between steps.
    """

    def __init__(
        self,
        try_plan: Callable[[int, Remedies], PlanTrial],
        ladder: Sequence[Remedies],
        ceiling_bytes: float,
        baseline_bytes: float,
    ) -> None:
        self._try_plan, self._ladder = try_plan, ladder
        self.ceiling_bytes, self._baseline = ceiling_bytes, baseline_bytes
        self.tried: dict[tuple[int, Remedies], PlanTrial] = {}

    def measure(self, size: int, remedies: Remedies = ()) -> PlanTrial:
        if (size, remedies) not in self.tried:
            self.tried[size, remedies] = self._try_plan(size, remedies)
        return self.tried[size, remedies]

    def fit(self, size: int) -> PlanTrial | None:
        """Pieces of this size, under the cheapest remedies that make them fit."""
        trials = (self.measure(size, remedies) for remedies in [(), *self._ladder])
        return next((trial for trial in trials if trial.fits), None)

    def fastest(self, sizes: Sequence[int]) -> PlanTrial | None:
        """The fastest plan with one of these ascending sizes. Only the first may need remedies."""
        best = last = self.fit(sizes[0])
        if best is None or last is None or best.remedies:
            return best
        before, misses = (0, self._baseline), 0
        for size in sizes[1:]:
            if size < _LEAST_GROWTH * last.piece_size and size != sizes[-1]:
                continue
            peak = last.peak_bytes or 0
            slope = (peak - before[1]) / (last.piece_size - before[0])
            # From one reading the slope counts fixed costs too, and would rule out too much.
            if before[0] and peak + slope * (size - last.piece_size) > 1.05 * self.ceiling_bytes:
                break
            before, last = (last.piece_size, peak), self.measure(size)
            if not last.fits:
                break
            if _seconds(last) * _WORTHWHILE_GAIN < _seconds(best):
                best, misses = last, 0
            elif (misses := misses + 1) == _PATIENCE:
                break
        return best

    def largest(self, sizes: Sequence[int], *, at_any_cost: bool) -> PlanTrial | None:
        """The largest of these ascending sizes that fits.

        Unless ``at_any_cost``, only the smallest may need remedies.
        """
        low, high, best = 0, len(sizes), None
        while low < high:
            middle = (low + high) // 2
            trial = (self.fit if at_any_cost else self.measure)(sizes[middle])
            if trial is not None and trial.fits:
                best, low = trial, middle + 1
            else:
                high = middle
        return best or (self.fit(sizes[0]) if sizes else None)


def faster(*trials: PlanTrial | None) -> PlanTrial | None:
    return min(filter(None, trials), key=_seconds, default=None)


def _seconds(trial: PlanTrial) -> float:
    return trial.iteration_seconds or 0.0
