"""Making the tensors that a CPU step frees count as free."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from pathlib import Path

import torch

from mmadapt._memory import host
from mmadapt._memory.limit import c_library, trim_heap, uses_tcmalloc

# What may stay untrimmed: so many bytes, or this share of what the step has come to hold.
_UNTRIMMED_BYTES = 24 * 2**20
_UNTRIMMED_SHARE = 0.25


class HeapTrimmer:
    """Follows one step. It acts only on the CPU, and tcmalloc has no need of it.

    Small objects settle beside the holes that tensors leave, so glibc grows its heap for the next
    tensor, and a step that holds a quarter of its activations would stay as large as a plain one.
    Trimmed pages must be faulted in again. So it trims only when the peak is about to rise, and
    asks for huge pages meanwhile, which takes far fewer faults.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_needed = device.type == 'cpu' and sys.platform == 'linux' and not uses_tcmalloc()
        self._allowed_bytes = self._resting_bytes = 0

    def check(self) -> None:
        if self._is_needed and host.resident_bytes() > self._allowed_bytes:
            trim_heap()
            _advise_huge_pages(True)
            resident = host.resident_bytes()
            self._resting_bytes = self._resting_bytes or resident
            slack = max(_UNTRIMMED_BYTES, int(_UNTRIMMED_SHARE * (resident - self._resting_bytes)))
            self._allowed_bytes = max(self._allowed_bytes, resident + slack)

    def close(self) -> None:
        if self._allowed_bytes:
            _advise_huge_pages(False)


def _advise_huge_pages(wanted: bool) -> None:
    if start := _start_of_heap_to_advise():
        sbrk = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(('sbrk', c_library()))
        advice = mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE
        c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(sbrk(0) - start), advice)


@functools.cache
def _start_of_heap_to_advise() -> int | None:
    """``None`` unless the kernel gives huge pages on request only, so that advice can be undone."""
    try:
        if '[madvise]' not in Path('/sys/kernel/mm/transparent_hugepage/enabled').read_text():
            return None
        maps = Path('/proc/self/maps').read_bytes().splitlines()
    except OSError:
        return None
    return next((int(line.partition(b'-')[0], 16) for line in maps if b'[heap]' in line), None)
