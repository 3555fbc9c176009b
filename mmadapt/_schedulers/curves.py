"""Learning-rate curves, as pure functions of the number of steps since the schedule began."""

from __future__ import annotations

import math


def snap(value: float) -> float:
    """Undo the rounding error of a result that is really whole, such as ``1.1 * 100``."""
    whole = round(value)
    return whole if math.isclose(value, whole, rel_tol=1e-12) else value


def warmup_exponential(
    t: float, *, warmup: float, start_factor: float, step_size: float, gamma: float, staircase: bool
) -> float:
    """A linear warmup, then ``gamma ** floor((t - warmup) / step_size)``.

    >>> shape = dict(warmup=2, start_factor=0.0, step_size=2, gamma=0.5, staircase=True)
    >>> [warmup_exponential(t, **shape) for t in range(7)]
    [0.0, 0.5, 1.0, 1.0, 0.5, 0.5, 0.25]
    """
    if t < warmup:
        return _ramp(t / warmup, start_factor)
    periods = (t - warmup) / step_size
    return gamma ** (math.floor(snap(periods)) if staircase else periods)


def warmup_cosine(
    t: float, *, warmup: float, start_factor: float, period: float, floor: float
) -> float:
    """A linear warmup, then half a cosine that reaches ``floor`` in ``period`` steps and stays.

    >>> shape = dict(warmup=2, start_factor=0.0, period=2, floor=0.5)
    >>> [warmup_cosine(t, **shape) for t in range(6)]
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.5]
    """
    if t < warmup:
        return _ramp(t / warmup, start_factor)
    if t - warmup >= period:
        return floor
    return _ramp((1 + math.cos(math.pi * (t - warmup) / period)) / 2, floor)


def _ramp(share: float, low: float) -> float:
    return low + (1 - low) * share
