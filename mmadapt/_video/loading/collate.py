"""Sending a batch from a worker in one piece.

torch gives every tensor, down to each label, a shared-memory file of its own, fills it one page
fault at a time, and passes its descriptor over a new authenticated connection. Once decoding is
gone, that is most of what a sample costs.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import tempfile
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch.utils.data import get_worker_info

from mmadapt._engine.loader import CollateWrapper

# Smaller tensors travel in the pickle, so that a label which a metric keeps holds no frames alive.
_INLINE_BYTES = 32 * 2**10


class SharedMemoryCollate(CollateWrapper):
    """Sends each batch from its worker as one file of shared memory."""

    def __call__(self, samples: list) -> Any:
        batch = self.collate(samples)
        if get_worker_info() is None:
            return batch
        try:
            return _SharedBatch(batch)
        except OSError:
            return batch  # No /dev/shm, as on macOS. torch has other ways.


class _SharedBatch:
    def __init__(self, batch: Any) -> None:
        pickled = io.BytesIO()
        with tempfile.TemporaryFile('wb', dir='/dev/shm') as file:
            _Packer(pickled, file).dump(batch)
            file.flush()
            self._contents = pickled.getvalue(), DupFd(file.fileno()) if file.tell() else None

    def __reduce__(self) -> tuple:
        return _unpack, self._contents


class _Packer(ForkingPickler):
    def __init__(self, pickled: io.BytesIO, file: Any) -> None:
        super().__init__(pickled, pickle.HIGHEST_PROTOCOL)
        self._file = file

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not _is_plain(value):
            return None
        data = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        if data.size < _INLINE_BYTES:
            place: Any = bytearray(data.data)
        else:
            start = self._file.seek(-self._file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            self._file.write(data.data)
            place = slice(start, start + data.size)
        return place, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_complex()
    if special or tensor.layout != torch.strided or tensor.device.type != 'cpu':
        return False
    return tensor.numel() > 0 and not tensor.is_shared() and not tensor.is_neg()


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, memory: Any) -> None:
        super().__init__(io.BytesIO(pickled))
        self._memory = memory

    def persistent_load(self, description: Any) -> torch.Tensor:
        place, dtype, offset, shape, stride = description
        if isinstance(place, slice):
            data = torch.frombuffer(self._memory[place], dtype=torch.uint8)
        else:
            data = torch.frombuffer(place, dtype=torch.uint8).clone()
        return torch.empty(0, dtype=dtype).set_(data.untyped_storage(), offset, shape, stride)


def _unpack(pickled: bytes, handle: Any) -> Any:
    memory = None
    if handle is not None:
        descriptor = handle.detach()
        try:
            flags = mmap.MAP_SHARED | getattr(mmap, 'MAP_POPULATE', 0)
            memory = memoryview(mmap.mmap(descriptor, 0, flags))
        finally:
            os.close(descriptor)
    return _Unpacker(pickled, memory).load()
