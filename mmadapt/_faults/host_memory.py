"""Acting before the kernel kills a run whose host memory grows."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mmadapt._core.sizes import format_bytes
from mmadapt._memory import host

SECONDS_APART = 0.5
LEAST_RESERVE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Shortage:
    description: str
    is_of_workers: bool


class HostMemory:
    """Watches what the cgroup or the machine has left, and looks at the processes when it is low.

    Args:
        save_bytes: What writing a checkpoint takes.
        worker_pids: Gives the loaders' workers.
    """

    def __init__(self, save_bytes: int, worker_pids: Callable[[], list[int]]) -> None:
        self._reserve = LEAST_RESERVE_BYTES + save_bytes
        self._worker_pids = worker_pids
        self._next_look = 0.0
        self._first: tuple[int, int] | None = None
        self._free = self._last_drop = 0

    def shortage(self) -> Shortage | None:
        """Call it after each step. The first one sets what counts as the run's normal size."""
        if sys.platform != 'linux' or time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + SECONDS_APART
        free = host.free_bytes()
        # Only a fall that repeats is a trend. Workers that start take much at once.
        drop, self._free = max(self._free - free, 0), free
        trend, self._last_drop = min(drop, self._last_drop), drop
        if self._first is not None and free > self._reserve + 2 * trend:
            return None
        now = _own_bytes(os.getpid()), sum(map(_own_bytes, self._worker_pids()))
        self._first = self._first or now
        main, workers = (size - first for size, first in zip(now, self._first))
        # A run that is tight but steady goes on, also where another program took the memory.
        if main + workers <= max(free, LEAST_RESERVE_BYTES // 4):
            return None
        return Shortage(
            f'The host has {format_bytes(free)} of memory left. Since the first step, the training '
            f"process has grown by {format_bytes(max(main, 0))} and the loaders' workers by "
            f'{format_bytes(max(workers, 0))}.',
            is_of_workers=workers > main,
        )


def _own_bytes(pid: int) -> int:
    """A page that a worker has copied from its parent counts, which the resident size misses."""
    with suppress(OSError, KeyError):
        table = host.read_proc_table(Path(f'/proc/{pid}/smaps_rollup'))
        return table['Anonymous'] if pid == os.getpid() else table['Private_Dirty']
    return 0
