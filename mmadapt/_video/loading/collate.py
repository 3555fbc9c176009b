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
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import IO, Any

import torch
from torch.utils.data import get_worker_info

from mmadapt._engine.loader import CollateWrapper

# Smaller tensors travel in the pickle, so that a label which a metric keeps holds no frames alive.
_INLINE_BYTES = 32 * 2**10
_MOST_FILES = 64
# The first byte of a file says whether the main process may still read it.
_FREE, _IN_USE = b'\0', b'\1'


class SharedMemoryCollate(CollateWrapper):
    """Sends each batch from its worker as one file of shared memory.

    Args:
        collate: The user's function.
        kept_bytes: How much each worker may keep in files to use again. New pages cost more than
            the copy into them.
    """

    def __init__(self, collate: Callable[[list], Any], kept_bytes: float = 0) -> None:
        super().__init__(collate)
        self._kept_bytes = kept_bytes
        self._files: list[IO[bytes]] = []  # Only workers fill their copies of it.

    def __call__(self, samples: list) -> Any:
        batch = self.collate(samples)
        if get_worker_info() is None:
            return batch
        try:
            file = self._free_file()
            try:
                return _SharedBatch(batch, file)
            finally:
                self._keep_or_close(file)
        except OSError:
            return batch  # No /dev/shm, as on macOS. torch has other ways.

    def _free_file(self) -> IO[bytes]:
        for file in self._files:
            if os.pread(file.fileno(), 1, 0) == _FREE:
                self._files.remove(file)
                return file
        return tempfile.TemporaryFile('w+b', dir='/dev/shm')

    def _keep_or_close(self, file: IO[bytes]) -> None:
        sizes = [os.fstat(each.fileno()).st_size for each in (file, *self._files)]
        if sizes[0] and sum(sizes) <= self._kept_bytes and len(sizes) <= _MOST_FILES:
            self._files.append(file)
        else:
            file.close()


class _SharedBatch:
    def __init__(self, batch: Any, file: IO[bytes]) -> None:
        pickled = io.BytesIO()
        file.seek(mmap.PAGESIZE)
        _Packer(pickled, file).dump(batch)
        file.flush()
        handle = None
        if file.tell() > mmap.PAGESIZE:
            os.pwrite(file.fileno(), _IN_USE, 0)
            handle = DupFd(file.fileno())
        self._contents = pickled.getvalue(), handle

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
            mapping = mmap.mmap(descriptor, 0, flags)
            header = mmap.mmap(descriptor, 1)
        finally:
            os.close(descriptor)
        # Every tensor of the batch, and every view of one, keeps the mapping alive.
        weakref.finalize(mapping, _release, header, os.getpid()).atexit = False
        memory = memoryview(mapping)
    return _Unpacker(pickled, memory).load()


def _release(header: mmap.mmap, owner: int) -> None:
    if os.getpid() == owner:  # A forked child may drop its copy of a batch that is in use here.
        header[:1] = _FREE
