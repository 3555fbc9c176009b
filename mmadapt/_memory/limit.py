"""Making a memory limit act like the end of the device's memory."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from mmadapt import _torch
from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import format_bytes
from mmadapt._memory import host
from mmadapt._memory.oom import MemoryLimitError, is_out_of_memory

if sys.platform == 'linux':
    import resource

# Address space that threads reserve and barely touch: stacks and BLAS buffers. A library that is
# refused these aborts the process, so the kernel's limit must leave room for them.
_SLACK_BYTES = 128 * 2**20
_SLACK_BYTES_PER_THREAD = 48 * 2**20


@contextmanager
def enforce_memory_limit(device: torch.device, limit_bytes: int) -> Iterator[None]:
    """A context in which crossing the limit raises an error that ``is_out_of_memory`` accepts.

    Entering it while already over the limit raises too. No numerical result changes, and
    everything is put back on exit.
    """
    guard = memory_guard(device, limit_bytes)
    with guard.enforce():
        yield
        guard.check()


def memory_guard(device: torch.device, limit_bytes: int) -> HostGuard | CudaGuard:
    """A guard whose ``enforce()`` is cheap enough to enter at every step."""
    if device.type == 'cuda':
        return CudaGuard(device, limit_bytes)
    if device.type == 'cpu' and sys.platform == 'linux':
        return HostGuard(limit_bytes)
    raise AdaptError(
        f'memory_limit cannot be enforced on {device.type!r} under {sys.platform}. '
        'It works on CUDA, and on the CPU under Linux. Leave it unset here.'
    )


def _over_limit(kind: str, used_bytes: int, limit_bytes: int) -> MemoryLimitError:
    return MemoryLimitError(
        f'Out of memory: {format_bytes(used_bytes)} of {kind} memory is over the limit of '
        f'{format_bytes(limit_bytes)}.'
    )


class HostGuard:
    """Limits the resident memory of this process.

    Resident memory is read on entry, and after each module in forward and in backward.
    In between, ``RLIMIT_DATA`` makes the kernel refuse an allocation that would go far beyond the
    limit. Neither sits in torch's dispatcher, where a mode would change which kernels run.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._statm: int | None = None
        # True in the thread that enforces it, and in those that work for that thread's step.
        self._is_in_step = ContextVar('in step', default=False)

    @contextmanager
    def enforce(self) -> Iterator[None]:
        self._user_rlimit = resource.getrlimit(resource.RLIMIT_DATA)
        self._slack_bytes = _SLACK_BYTES + _SLACK_BYTES_PER_THREAD * torch.get_num_threads()
        with ExitStack() as stack:
            self._statm = os.open('/proc/self/statm', os.O_RDONLY)
            _active_host_guards.append(self)
            stack.callback(self.lift)
            stack.callback(self._is_in_step.set, self._is_in_step.get())
            self._is_in_step.set(True)
            stack.enter_context(_torch.after_every_forward(id(self), self._after_module))
            self.check()
            yield

    def lift(self) -> None:
        if self._statm is not None:
            resource.setrlimit(resource.RLIMIT_DATA, self._user_rlimit)
            os.close(self._statm)
            self._statm = None
            _active_host_guards.remove(self)

    def _after_module(self, module: Any, inputs: Any, output: Any) -> None:
        if _torch.is_compiling() or not self._is_in_step.get():
            return
        self.check()
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.grad_fn.register_hook(self.check)

    def check(self, *_gradients: Any) -> None:
        if self._statm is None:  # a graph can outlive the context
            return
        resident, data = host.read_statm(self._statm)
        if resident > self.limit_bytes:
            trim_heap()  # memory that malloc merely keeps for later is not in use
            resident, data = host.read_statm(self._statm)
            if resident > self.limit_bytes:
                raise _over_limit('resident', resident, self.limit_bytes)
        soft, hard = self._user_rlimit
        allowed = min(data + self.limit_bytes - resident + self._slack_bytes, sys.maxsize)
        if soft == resource.RLIM_INFINITY or allowed < soft:
            soft = allowed
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


_active_host_guards: list[HostGuard] = []


def _lift_host_guards() -> None:
    for guard in reversed(_active_host_guards[:]):
        guard.lift()


@functools.cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def release_cached_memory(device: torch.device) -> None:
    trim_heap()
    if device.type == 'cuda':
        torch.cuda.empty_cache()


def uses_tcmalloc() -> bool:
    return sys.platform == 'linux' and hasattr(c_library(), 'MallocExtension_ReleaseFreeMemory')


def trim_heap() -> None:
    """Give the memory that malloc has freed back to the kernel."""
    if uses_tcmalloc():
        c_library().MallocExtension_ReleaseFreeMemory()
    elif sys.platform == 'linux' and hasattr(c_library(), 'malloc_trim'):
        c_library().malloc_trim(0)


if sys.platform == 'linux':
    # A loader worker that starts inside the context would otherwise keep the limit for life.
    os.register_at_fork(after_in_child=_lift_host_guards)


class CudaGuard:
    """Limits the memory that torch reserves on one device, through its per-process fraction."""

    def __init__(self, device: torch.device, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._total_bytes = torch.cuda.mem_get_info(self._index)[1]
        self._observed_fraction: float | None = None

    @contextmanager
    def enforce(self) -> Iterator[None]:
        user_fraction = self.user_fraction()
        self.check()
        fraction = min(user_fraction, self.limit_bytes / self._total_bytes)
        torch.cuda.set_per_process_memory_fraction(fraction, self._index)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(user_fraction, self._index)

    def check(self) -> None:
        # The fraction only stops the pool from growing, so a pool that is too large must shrink.
        if self._reserved_bytes() > self.limit_bytes:
            torch.cuda.empty_cache()
            if (reserved := self._reserved_bytes()) > self.limit_bytes:
                raise _over_limit('reserved CUDA', reserved, self.limit_bytes)

    def _reserved_bytes(self) -> int:
        # memory_reserved() flattens and sorts every statistic first.
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        return stats['reserved_bytes']['all']['current']

    def user_fraction(self) -> float:
        if hasattr(torch.cuda, 'get_per_process_memory_fraction'):
            return min(1.0, torch.cuda.get_per_process_memory_fraction(self._index))
        if self._observed_fraction is None:
            allowed_bytes = _observe_allowed_bytes(self._index, self._total_bytes)
            self._observed_fraction = min(1.0, allowed_bytes / self._total_bytes)
        return self._observed_fraction


def _observe_allowed_bytes(index: int, total_bytes: int) -> int:
    """Read the allocator's cap on a torch without a getter, by asking for the impossible."""
    allowed_by_device = _attach_oom_observer()
    try:
        torch.empty(2 * total_bytes, dtype=torch.uint8, device=torch.device('cuda', index))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return allowed_by_device.pop(index, total_bytes)


@functools.cache  # an observer cannot be detached, so there is only ever one
def _attach_oom_observer() -> dict[int, int]:
    allowed_by_device: dict[int, int] = {}

    def observe(index: int, requested_bytes: int, allowed_bytes: int, free_bytes: int) -> None:
        allowed_by_device[index] = allowed_bytes

    if torch.cuda.get_allocator_backend() == 'native':
        _torch.attach_cuda_oom_observer(observe)
    return allowed_by_device
