"""When to try the plain step again."""

from __future__ import annotations

from mmadapt._core.plan import WHOLE, StepPlan

FIRST_WAIT = 8
LONGEST_WAIT = 512


class Backoff:
    """Keeps the plan that worked, and goes back to the plain step at growing intervals."""

    def __init__(self) -> None:
        self.plan: StepPlan | None = None
        self._wait = FIRST_WAIT
        self._steps_waited = 0

    def first_plan(self, count: int) -> StepPlan | None:
        """The plan for the first attempt at ``count`` samples. ``None`` is the plain step.

        The count matters only while batches are split.
        """
        return WHOLE if self._is_time_for_whole(count) else self.plan

    def succeeded(self, plan: StepPlan, count: int) -> None:
        if not (plan.splits or plan.remedies):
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
        return not self.plan.splits or count > self.plan.piece_size or self.plan.split_first
