"""Finding a batch size that is big enough, from below, in few trials."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Shares of the ceiling. A trial in [_ACCEPT, 1] ends the search. Predictions from straight
# readings are good enough to aim high. Others aim lower, and only rule out a size beyond _DOUBT.
_ACCEPT = 0.85
_AIM_STRAIGHT = 0.985
_AIM = 0.96
_DOUBT = 1.11
# What a trial that ran out of memory is taken to have needed, at least.
_OOM = 1.25
# Readings are straight if they miss their line by less than this.
_STRAIGHT = 0.02
# Readings are whole bytes, so even those of a true line miss it by this much.
_ROUNDING = 1e-4
# Small batches understate the slope. So a goal of more than _REACH times the best size is
# approached by a waypoint, at a share of that goal, unless the readings are straight enough.
_REACH = 3.0
_WAYPOINT = 0.5
_MAX_GROWTH = 10
_FLAT_GROWTH = 6
# What grows with the batch is at most about this many times what the forward pass adds. The rest of
# a peak is fixed: gradients, and the optimizer's temporaries.
_BACKWARD_GROWTH = 2
# Above this share of the ceiling, that rest hides the slope, which the forward passes then give.
_HEAVY = 0.05
# After this many trials the search stops trusting predictions, so that it always narrows.
_PATIENCE = 7

_Point = tuple[float, float]  # a batch size and its peak memory


@dataclass(frozen=True)
class Trial:
    """What a few training steps at one batch size took.

    ``peak_bytes`` is ``None`` if memory ran out before the peak could be read.
    """

    batch_size: int
    peak_bytes: int | None
    fits: bool
    seconds: float = 0.0


def first_size(sizes: Sequence[int]) -> int:
    """The size that the search starts with: the smallest above 1, as some models need 2."""
    return sizes[1] if sizes[0] == 1 and len(sizes) > 1 else sizes[0]


def search(
    try_size: Callable[[int], Trial],
    sizes: Sequence[int],
    *,
    ceiling_bytes: float,
    baseline_bytes: float,
    preferred: int | None = None,
    activation_bytes: Callable[[Trial], float | None] = lambda trial: None,
) -> list[Trial]:
    """Try sizes until one that fits is near the ceiling, or no larger one can fit.

    Args:
        try_size: Runs one trial.
        sizes: The allowed sizes in ascending order; not empty.
        ceiling_bytes: The most that a trial may use.
        baseline_bytes: What is in use between steps, whatever the size.
        preferred: The configured size. The search does not settle below it while it may fit.
        activation_bytes: What the forward pass of a trial added, if that is known.

    Returns:
        The trials in the order they ran. :func:`largest_fitting` gives the choice.
    """
    trials: list[Trial] = []
    activations: list[_Point] = []
    fixed_bytes = baseline_bytes
    size: int | None = first_size(sizes)
    while size is not None:
        trials.append(trial := try_size(size))
        if trial.fits and (added := activation_bytes(trial)):
            activations.append((size, added))
            if len(trials) == 1:
                fixed_bytes = (trial.peak_bytes or 0) - _BACKWARD_GROWTH * added
        if fixed_bytes - baseline_bytes < _HEAVY * ceiling_bytes:
            size = _next_size(trials, sizes, ceiling_bytes, baseline_bytes, preferred)
        else:
            slope = _slope(*activations[-2:]) if len(activations) > 1 else 0
            size = _next_size(trials, sizes, ceiling_bytes, fixed_bytes, preferred, slope)
    return trials


def largest_fitting(trials: Sequence[Trial]) -> Trial | None:
    """The largest trial that fits."""
    return max((t for t in trials if t.fits), key=lambda t: t.batch_size, default=None)


def _next_size(
    trials: Sequence[Trial],
    sizes: Sequence[int],
    ceiling: float,
    baseline: float,
    preferred: int | None,
    forward_slope: float = 0,
) -> int | None:
    best = largest_fitting(trials)
    failed = min((t for t in trials if not t.fits), key=lambda t: t.batch_size, default=None)
    start = bisect_right(sizes, best.batch_size) if best else 0
    stop = bisect_left(sizes, failed.batch_size) if failed else len(sizes)
    untried = sizes[start:stop]
    if not untried:
        return None
    if best is None:
        return untried[0]

    readings = [(t.batch_size, t.peak_bytes or 0) for t in trials if t.fits]
    size, peak = readings[-1]
    straight = _miss(readings) <= _STRAIGHT
    size_at = _predictor([(0, baseline), *readings], failed, ceiling)
    is_guided = forward_slope > 0 and not failed
    if is_guided:
        slope = max(forward_slope, _slope(*readings[-2:]))
        size_at = _predictor([(0, peak - slope * size), (size, peak)], None, ceiling)
    may_fit = size_at(1 if straight else _DOUBT)
    wanted = preferred if preferred and preferred in untried and preferred <= may_fit else None
    if untried[0] > may_fit and not failed:
        return untried[0] if len(readings) == 1 and untried[0] == preferred else None
    if peak >= _ACCEPT * ceiling:
        # A lone reading gives no slope by which to rule out the configured size.
        return untried[0] if len(readings) == 1 and preferred in untried and not wanted else wanted

    goal = size_at(_AIM_STRAIGHT if straight else _AIM)
    if failed and (len(trials) > _PATIENCE or _fail_alike(*trials[-2:])):
        goal = (size + failed.batch_size) / 2
    elif math.isinf(goal):
        goal = size * _FLAT_GROWTH
    elif not is_guided and _needs_waypoint(readings, goal):
        goal *= _WAYPOINT
        # A lone reading counts workspaces as growth and errs low: trust it with the largest size.
        if len(readings) > 1 or goal < untried[-1]:
            goal = min(goal, size * _MAX_GROWTH)
    elif wanted and goal < wanted <= size_at(1):
        return wanted
    elif len(trials) > _PATIENCE:
        goal = max(goal, size * 1.1)

    above = bisect_right(untried, goal)
    # Where sizes lie far apart, the one above the goal may be the only one worth accepting.
    if 0 < above < len(untried) and (
        untried[above - 1] < size_at(_ACCEPT) <= untried[above] <= size_at(1)
    ):
        return untried[above]
    return untried[max(above - 1, 0)]


def _needs_waypoint(readings: Sequence[_Point], goal: float) -> bool:
    size = readings[-1][0]
    return goal > _REACH * size and _miss(readings) > max(_STRAIGHT * (size / goal) ** 2, _ROUNDING)


def _fail_alike(before: Trial, last: Trial) -> bool:
    """Whether the last trial failed as the one before did, so that predictions make no headway."""
    return not (before.fits or last.fits) and (before.peak_bytes is None) == (
        last.peak_bytes is None
    )


def _miss(readings: Sequence[_Point]) -> float:
    """How far the last reading is off the line of the two before, as a share of the rise."""
    if len(readings) < 3:
        return math.inf
    rise = readings[-1][1] - readings[-2][1]
    expected = _slope(*readings[-3:-1]) * (readings[-1][0] - readings[-2][0])
    return abs(rise / expected - 1) if expected > 0 else math.inf


def _predictor(
    points: Sequence[_Point], failed: Trial | None, ceiling: float
) -> Callable[[float], float]:
    """A function from a share of the ceiling to the size that is expected to use it."""
    # The slope between two close sizes is mostly noise.
    spread = [points[-1]]
    for point in reversed(points[:-1]):
        if point[0] * 1.3 <= spread[0][0]:
            spread.insert(0, point)
    if failed is None:
        curves = [spread]
        if len(points) > 3:
            # Memory that comes in blocks looks flat between two readings, but not over all.
            curves.append([points[1], points[-1]])
    elif failed.peak_bytes is None:
        curves = [spread, [*spread, (failed.batch_size, _OOM * ceiling)]]
    else:
        curves = [[*spread, (failed.batch_size, max(failed.peak_bytes, ceiling))]]
    return lambda share: min(_size_at(curve, share * ceiling) for curve in curves)


def _slope(left: _Point, right: _Point) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])


def _size_at(points: Sequence[_Point], memory: float) -> float:
    """Where the readings reach ``memory``: by the last two, bent upward by the last three."""
    (x1, _), (x2, y2) = points[-2:]
    slope = _slope(*points[-2:])
    if slope <= 0:
        return math.inf
    bend = 0.0
    if len(points) > 2:
        bend = max((slope - max(_slope(*points[-3:-1]), 0)) / (x2 - points[-3][0]), 0.0)
    tangent = slope + bend * (x2 - x1)
    root = math.sqrt(max(tangent**2 + 4 * bend * (memory - y2), 0.0))
    # Readings are whole bytes, so a size that fills the memory exactly may come out a hair low.
    return (x2 + 2 * (memory - y2) / (tangent + root)) * (1 + 1e-6)
