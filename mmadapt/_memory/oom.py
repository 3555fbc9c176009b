"""Telling an out-of-memory error from every other failure."""

from __future__ import annotations

import errno
import re

import torch

_SPELLINGS = re.compile(
    '|'.join(
        (
            # torch's allocators (CUDA, HIP, MPS, XPU, NPU) and "CUDA error: out of memory"
            r'\bout of memory\b',
            r'(cuda|hip)Error(MemoryAllocation|OutOfMemory)',
            r'_OUT_OF_(DEVICE_|HOST_)?MEMORY',
            # On MIG and Jetson, the allocator fails while it writes the message of an OOM.
            r'NVML_SUCCESS == .* INTERNAL ASSERT FAILED at .*CUDACachingAllocator',
            # cuBLAS, cuDNN, cuFFT and their kin allocate outside torch's pool.
            r'\b(CU|HIP|MIOPEN)\w*_ALLOC(ATION)?_FAILED',
            # How cuDNN says that no convolution algorithm got its workspace.
            r'unable to find an engine to execute this computation',
            r'unable to find a valid cuDNN algorithm',
            r"DefaultCPUAllocator: (can't allocate|not enough) memory",
            r'std::bad_alloc',
            r'cannot allocate memory(?! in static TLS)',
            # oneDNN, with no room for a kernel. "... a primitive descriptor" is another fault.
            r'^could not create a primitive$',
            # MPS, for one tensor that is larger than the device allows.
            r'^invalid buffer size: [\d.]+ [GM]i?B',
        )
    ),
    re.IGNORECASE | re.MULTILINE,
)
_OPENCV_NO_MEMORY = '(-4:Insufficient memory)'


class MemoryLimitError(RuntimeError):
    """The process crossed a ``memory_limit``."""


class RemedyError(MemoryLimitError):
    """A remedy could not save the memory that it was meant to, so another is needed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether ``error``, or an error that it was raised from, means that memory ran out.

    Only ``raise ... from ...`` links two errors. One that merely happened while an OOM was being
    handled is a fault of its own, and so is an interrupt.
    """
    seen = set()
    link: BaseException | None = error
    while isinstance(link, Exception) and id(link) not in seen:
        if _says_out_of_memory(link):
            return True
        seen.add(id(link))
        link = link.__cause__
    return False


def is_from_backend(error: BaseException) -> bool:
    """Whether NCCL or its kin raised it. The ranks are then out of step, whatever the cause."""
    backend_error = getattr(torch.distributed, 'DistBackendError', ())
    return isinstance(error, backend_error) or 'NCCL error' in str(error)


def _says_out_of_memory(error: Exception) -> bool:
    if isinstance(error, (MemoryLimitError, MemoryError, torch.cuda.OutOfMemoryError)):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return _SPELLINGS.search(str(error)) is not None
    return type(error).__module__ == 'cv2' and _OPENCV_NO_MEMORY in str(error)
