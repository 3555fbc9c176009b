"""When a run must stop, to be saved within ``max_time``."""

from __future__ import annotations

import os
import time
from pathlib import Path

_IMPORTED = time.monotonic()
# What is kept back for a first save and for the exit, as a share of the time and at most.
_RESERVE_SHARE, _MOST_RESERVE_SECONDS = 0.05, 120.0


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() - job_age_seconds() + seconds
        self._reserve = min(_RESERVE_SHARE * seconds, _MOST_RESERVE_SECONDS)

    def is_near(self, step_seconds: float, save_seconds: float) -> bool:
        """Whether another such step, and then such a save, might end too late."""
        return time.monotonic() + step_seconds + max(self._reserve, 2 * save_seconds) >= self._end


def job_age_seconds() -> float:
    """The age of this process, or of torchrun, whose restarts must not set the clock back."""
    pid = os.getppid() if 'TORCHELASTIC_RUN_ID' in os.environ else os.getpid()
    try:
        start_ticks = int(Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[19])
    except OSError:
        return time.monotonic() - _IMPORTED
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf('SC_CLK_TCK')
