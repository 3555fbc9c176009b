"""How the ranks agree to stop between the same two steps."""

from __future__ import annotations

import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import broadcast_object_list, get_rank, get_world_size

from mmadapt import _torch

# Quick steps share one meeting, so that it costs them little.
_SECONDS_APART, _MOST_STEPS_APART = 0.5, 10
# Long, so that a slow rank is for the run's own process group to judge.
_TIMEOUT = timedelta(hours=6)


class Meetings:
    """They go by counts of steps, which are the same on all ranks, and over Gloo, on the host."""

    def __init__(self) -> None:
        self._group = _own_group() if get_world_size() > 1 else None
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
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._group.allreduce([tensor], options).wait()
        return tensor.tolist()

    def _meet(self, status: int, is_busy: bool, steps_apart: int) -> tuple[int, int]:
        status, is_any_busy, negated = self.highest(status, int(is_busy), -steps_apart)
        self._steps, self._steps_apart = 0, min(-negated, _MOST_STEPS_APART)
        self._last = time.monotonic()
        return status, is_any_busy

    def close(self) -> None:
        self._group = None


def _own_group() -> Any:
    """torchrun's store outlives a restart, and ``new_group`` could read a dead rank's address."""
    names = [uuid.uuid4().hex]
    broadcast_object_list(names)
    store = dist.PrefixStore(f'mmadapt/meetings/{names[0]}', _torch.default_store())
    gloo: Any = dist.ProcessGroupGloo
    return gloo(store, get_rank(), get_world_size(), _TIMEOUT)
