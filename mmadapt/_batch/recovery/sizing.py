"""Which micro-batch size to try next."""

from __future__ import annotations

import math
from typing import NamedTuple

FIRST_WAIT = 8
LONGEST_WAIT = 512


class Plan(NamedTuple):
    """How to run a batch in pieces."""

    size: float
    """The most samples in one micro-batch. Infinite for the whole batch."""
    frugal: bool = False
    """Preprocess each micro-batch by itself, and keep the undo copies in host memory."""


WHOLE = Plan(math.inf)


def even_ranges(count: int, size: float) -> list[range]:
    """Cut ``count`` samples into the fewest runs of at most ``size``, the longer ones first."""
    pieces = max(1, math.ceil(count / size))
    short, longer = divmod(count, pieces)
    ends = [piece * short + min(piece, longer) for piece in range(pieces + 1)]
    return [range(start, stop) for start, stop in zip(ends, ends[1:])]


class Sizing:
    """Keeps the plan that worked, and goes back to the whole batch at growing intervals."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._wait = FIRST_WAIT
        self._steps_waited = 0

    def first_plan(self, count: int) -> Plan | None:
        """The plan for the first attempt at ``count`` samples. ``None`` is the plain step."""
        return WHOLE if self._is_time_for_whole(count) else self.plan

    def succeeded(self, plan: Plan, count: int) -> None:
        if plan == WHOLE:
            self.plan, self._wait = None, FIRST_WAIT
        elif self._is_time_for_whole(count):
            self._wait = min(2 * self._wait, LONGEST_WAIT)
            self.plan, self._steps_waited = plan, 0
        elif plan == self.plan:
            self._steps_waited += 1
        else:
            self.plan, self._steps_waited = plan, 0

    def _is_time_for_whole(self, count: int) -> bool:
        if self.plan is None or self._steps_waited < self._wait:
            return False
        # A short last batch that needs no splitting says nothing about a full one.
        return count > self.plan.size or self.plan.frugal
