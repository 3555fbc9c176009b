"""Finding a batch size that is big enough, from below, in few trials."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Shares of the ceiling: a trial in [_ACCEPT, 1] ends the search, and predictions aim at _AIM.
_ACCEPT = 0.85
_AIM = 0.94
# Small batches understate the slope, so far from the ceiling a trial stops at a waypoint.
# Both are shares of the room between the baseline and the ceiling.
_FAR = 0.15
_WAYPOINT = 0.35
_MAX_GROWTH = 64
_FLAT_GROWTH = 4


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
) -> list[Trial]:
    """Try sizes until one that fits is near the ceiling, or no larger one can fit.

    Args:
        try_size: Runs one trial.
        sizes: The allowed sizes in ascending order; not empty.
        ceiling_bytes: The most that a trial may use.
        baseline_bytes: What is in use between steps, whatever the size.
        preferred: The configured size. The search does not settle below it while it may fit.

    Returns:
        The trials in the order they ran. :func:`best_trial` gives the choice.
    """
    trials: list[Trial] = []
    size: int | None = first_size(sizes)
    while size is not None:
        trials.append(try_size(size))
        size = _next_size(trials, sizes, ceiling_bytes, baseline_bytes, preferred)
    return trials


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    """The largest trial that fits."""
    return max((t for t in trials if t.fits), key=lambda t: t.batch_size, default=None)


def _next_size(
    trials: Sequence[Trial],
    sizes: Sequence[int],
    ceiling: float,
    baseline: float,
    preferred: int | None,
) -> int | None:
    best = best_trial(trials)
    failed = min((t for t in trials if not t.fits), key=lambda t: t.batch_size, default=None)
    start = bisect_right(sizes, best.batch_size) if best else 0
    stop = bisect_left(sizes, failed.batch_size) if failed else len(sizes)
    untried = sizes[start:stop]
    if not untried:
        return None
    if best is None:
        return untried[0]

    points = [(0, baseline), *((t.batch_size, t.peak_bytes or 0) for t in trials if t.fits)]
    peak = points[-1][1]
    if failed and failed.peak_bytes is not None:
        points.append((failed.batch_size, failed.peak_bytes))
    largest = _size_at(points, ceiling)
    if peak >= _ACCEPT * ceiling:
        return preferred if preferred in untried and preferred <= largest * 1.02 else None

    goal = _size_at(points, _AIM * ceiling)
    if failed:
        # Bisect where the readings have already misled once, so that the search always narrows.
        middle = (best.batch_size + failed.batch_size) / 2
        misses = sum(not t.fits for t in trials)
        if goal >= failed.batch_size or misses > 2 or len(trials) > 6:
            goal = middle
    elif math.isinf(goal):
        goal = best.batch_size * _FLAT_GROWTH
    else:
        room = ceiling - baseline
        if peak - baseline < _FAR * room and len(trials) < 3:
            goal = _size_at(points, baseline + _WAYPOINT * room)
        elif preferred in untried and goal < preferred <= largest:
            goal = preferred
        if len(trials) > 6:
            goal = max(goal, best.batch_size * 1.1)
        goal = min(goal, best.batch_size * _MAX_GROWTH)
    return untried[max(bisect_right(untried, goal) - 1, 0)]


def _size_at(points: Sequence[tuple[int, float]], memory: float) -> float:
    """Where the readings reach ``memory``: by the last two, bent upward by the last three."""
    (x1, y1), (x2, y2) = points[-2:]
    slope = (y2 - y1) / (x2 - x1)
    if slope <= 0:
        return math.inf
    bend = 0.0
    if len(points) > 2:
        x0, y0 = points[-3]
        bend = max((slope - (y1 - y0) / (x1 - x0)) / (x2 - x0), 0.0)
    tangent = slope + bend * (x2 - x1)
    root = math.sqrt(max(tangent**2 + 4 * bend * (memory - y2), 0.0))
    return x2 + 2 * (memory - y2) / (tangent + root)
