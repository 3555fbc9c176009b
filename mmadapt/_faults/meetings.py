"""How the ranks agree to stop between the same two steps."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist
from mmengine.dist import get_world_size

# Quick steps share one meeting, so that it costs them little.
_SECONDS_APART, _MOST_STEPS_APART = 0.5, 10


class Meetings:
    """They go by counts of steps, which are the same on all ranks, and over Gloo, on the host."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend='gloo') if get_world_size() > 1 else None
        self._steps = self._steps_apart = 0
        self._last = time.monotonic()

    def after_step(self, status: int) -> int:
        """The highest ``status`` of any rank, or 0 if no meeting is due."""
        if self._group is None:
            return status
        self._steps += 1
        if self._steps < self._steps_apart:
            return 0
        step_seconds = max(time.monotonic() - self._last, 1e-9) / self._steps
        return self._meet(status, True, int(_SECONDS_APART / step_seconds))[0]

    def after_loop(self, status: int) -> int:
        """The same for a rank that has run out of batches, while others may have more."""
        agreed, is_any_busy = self._meet(status, False, 1)
        while is_any_busy and not agreed:
            agreed, is_any_busy = self._meet(status, False, _MOST_STEPS_APART)
        self._steps_apart = 1
        return agreed

    def highest(self, *values: int) -> list[int]:
        """The highest of each value over the ranks, which must all call this now."""
        if self._group is None:
            return list(values)
        tensor = torch.tensor(values, device='cpu')
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def _meet(self, status: int, is_busy: bool, steps_apart: int) -> tuple[int, int]:
        status, is_any_busy, negated = self.highest(status, int(is_busy), -steps_apart)
        self._steps, self._steps_apart = 0, min(-negated, _MOST_STEPS_APART)
        self._last = time.monotonic()
        return status, is_any_busy

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None
