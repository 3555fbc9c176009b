"""How far apart two runs are."""

from __future__ import annotations

import math

import numpy as np

from tools.audit_models.runs import Arrays, Run


def distance(run: Run, reference: Run) -> tuple[float, str]:
    """The largest relative error, and where it is.

    Each update's gradient counts as one vector, and so does the weights' movement. Each other
    tensor counts by itself, so that a small buffer cannot hide beside a large one.
    """
    if len(run.gradients) != len(reference.gradients) or run.lrs != reference.lrs:
        return math.inf, 'the number of updates or their LR'
    errors = {
        f'the gradient of update {step}': _error(*pair)
        for step, pair in enumerate(zip(run.gradients, reference.gradients), start=1)
    }
    errors["the weights' movement"] = _error(run.movement, reference.movement)
    for name, expected in reference.state.items():
        # A running mean may be zero but for rounding.
        errors[name] = _error({name: run.state[name]}, {name: expected}, floor=1e-3)
    where = max(errors, key=errors.__getitem__)
    return errors[where], where


def _error(found: Arrays, expected: Arrays, floor: float = 1e-300) -> float:
    """A gradient that is absent counts as zero."""
    error = size = 0.0
    for name in found.keys() | expected.keys():
        ours, theirs = (np.asarray(side.get(name, 0), np.float64) for side in (found, expected))
        error += np.square(ours - theirs).sum()
        size += np.square(theirs).sum()
    return math.sqrt(error) / max(math.sqrt(size), floor) if math.isfinite(error) else math.inf


def has_same_bits(run: Run, reference: Run) -> bool:
    def bits(of: Run) -> list[dict[str, bytes]]:
        parts = (*of.gradients, of.movement, of.state)
        return [{name: array.tobytes() for name, array in part.items()} for part in parts]

    return bits(run) == bits(reference)


def is_sound(run: Run) -> bool:
    """Whether every update had a finite gradient, and the first one's is not zero."""
    sizes = [sum(np.abs(each).sum(dtype=float) for each in step.values()) for step in run.gradients]
    return bool(sizes) and sizes[0] > 0 and all(map(math.isfinite, sizes))
