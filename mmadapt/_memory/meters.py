"""Measuring how much memory a device has, and how much a training step takes."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Protocol

import torch

from mmadapt._memory import devices, host
from mmadapt._memory.limit import CudaGuard, trim_heap


class Meter(Protocol):
    """The memory of one device, as this process sees it."""

    description: str

    def available_bytes(self) -> int:
        """The most that this process could hold, including what it holds now."""

    def release(self) -> None:
        """Give back whatever is cached or unreachable."""

    def reset_peak(self) -> None:
        """Set the peak to what is in use now."""

    def peak_bytes(self) -> int:
        """The most that was in use since :meth:`reset_peak`."""

    def synchronize(self) -> None:
        """Wait for queued work, so that it can be timed."""


def meter_for(device: torch.device) -> Meter | None:
    """The meter for a device, or ``None`` if its memory cannot be measured."""
    if device.type == 'cuda':
        return CudaMeter(device)
    if device.type == 'cpu':
        meter = CpuMeter()
        try:
            meter.reset_peak()
            meter.peak_bytes()
        except (OSError, KeyError):  # not Linux, or a sandbox with a partial /proc
            return None
        return meter
    return None


class CudaMeter:
    """Memory that torch's allocator reserves, which is what runs out; live tensors take less."""

    description = 'reserved CUDA memory'

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def available_bytes(self) -> int:
        # The driver's free count already leaves out other processes and this one's CUDA context.
        free, total = torch.cuda.mem_get_info(self._device)
        if devices.has_own_memory(self._device):
            free //= devices.ranks_on_card()
        else:  # there the driver counts the page cache as used
            free = host.free_bytes() // host.ranks_on_host()
        allowed = CudaGuard(self._device, total).user_fraction() * total
        return int(min(free + torch.cuda.memory_reserved(self._device), allowed))

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)


class CpuMeter:
    """The resident memory of this process, from Linux's high-water mark."""

    description = 'resident memory'

    def available_bytes(self) -> int:
        return host.resident_bytes() + host.free_bytes() // host.ranks_on_host()

    def release(self) -> None:
        gc.collect()
        trim_heap()

    def reset_peak(self) -> None:
        Path('/proc/self/clear_refs').write_text('5')

    def peak_bytes(self) -> int:
        return host.read_proc_table(Path('/proc/self/status'))['VmHWM']

    def synchronize(self) -> None:
        """Work on the CPU is never queued."""
