"""Keeping a worker's freed memory for its next sample.

glibc hands each large block back to the kernel when it is freed, so every frame of every sample
would be paid for again in page faults.
"""

from __future__ import annotations

import ctypes
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 128 * 2**20
_LARGEST_REUSED_BYTES = 32 * 2**20  # glibc allows no more


@cache
def keep_freed_memory() -> None:
    """Only for a loader's worker: it lasts as long as the process."""
    if mallopt := getattr(ctypes.CDLL(None), 'mallopt', None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
