"""What a test can set and read on the software device."""

import ctypes
import gc
import os
from contextlib import contextmanager

import pytest
import torch

from tests.softgpu.build import RUNTIME, VALUES

IS_SOFTWARE = 'SOFTGPU_HOLDERS' in os.environ
needs_software = pytest.mark.skipif(not IS_SOFTWARE, reason="needs the software device's counters")
needs_hardware = pytest.mark.skipif(IS_SOFTWARE, reason='needs a real card')


class State(ctypes.Structure):
    """``softgpu_state`` in native/device.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *('card_bytes', 'largest_bytes', 'finds_races'),
            *('pinned_bytes', 'synchronizations', 'races'),
        )
    ]


# On a real card, the settings change nothing.
state = State.in_dll(ctypes.CDLL(str(RUNTIME)), 'softgpu') if IS_SOFTWARE else State()


@contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


def without_values(largest_bytes=2**14):
    """For tests of memory alone: ops on larger tensors allocate as ever, but compute nothing."""
    return _setting('largest_bytes', largest_bytes)


@contextmanager
def with_room_for(size_bytes):
    """Take the rest of the card, so that torch's allocator can hold this much in all."""
    gc.collect()
    torch.cuda.empty_cache()
    rest = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - size_bytes
    runtime, taken = ctypes.CDLL(str(RUNTIME)), ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(taken), ctypes.c_size_t(int(rest))) == 0
    try:
        yield
    finally:
        runtime.cudaFree(taken)


@contextmanager
def finding_races():
    """Counts them in ``state.races``, from 0. It slows each op down."""
    ctypes.CDLL(str(VALUES)).softgpu_forget_uses()
    state.races = 0
    with _setting('finds_races', 1):
        yield


def other_cards(count, folder):
    """The variables under which child processes share so many cards, and none with this one."""
    return (
        dict(SOFTGPU_CARDS=str(count), SOFTGPU_HOLDERS=f'{folder}/holders') if IS_SOFTWARE else {}
    )
