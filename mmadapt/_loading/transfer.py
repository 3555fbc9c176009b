"""Sending a batch from a worker in one piece.

torch gives every tensor, down to each label, a shared-memory file of its own, fills it one page
fault at a time, and passes its descriptor over a new authenticated connection. Arrays, such as
instance masks, go through a pipe. Once the pipeline is fast, that is most of what a sample costs.
"""

from __future__ import annotations

import io
import math
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from mmadapt._engine.loader import CollateWrapper
from mmadapt._memory import host

# Smaller values travel in the pickle, so that a label which a metric keeps holds no frames alive.
_INLINE_BYTES = 32 * 2**10
_MOST_FILES = 64
# The first byte of a file says whether the main process may still read it.
_FREE, _IN_USE = b'\0', b'\1'
_FETCHER_MODULE = 'torch.utils.data._utils.fetch'
# Of what is free in /dev/shm. The rest is left for what the run would need without the buffers.
_SHARED_MEMORY_SHARE = 0.25
# A tensor that is so small a part of its storage may be a row of a whole data set in memory.
_SMALL_VIEW = 1 / 8


def share_batches(loader: DataLoader) -> None:
    """From its next iterator on, the loader's workers send batches through buffers they keep."""
    is_shared = isinstance(loader.collate_fn, SharedMemoryCollate)
    if loader.num_workers and not is_shared and os.path.isdir('/dev/shm'):
        reserve = (1 - _SHARED_MEMORY_SHARE) * host.free_shared_bytes()
        loader.collate_fn = SharedMemoryCollate(loader.collate_fn, math.inf, reserve)


class SharedMemoryCollate(CollateWrapper):
    """Sends each batch from its worker as one file of shared memory.

    Args:
        collate: The user's function.
        kept_bytes: How much each worker may keep in files to use again. New pages cost more than
            the copy into them.
        reserve_bytes: With less than this free in ``/dev/shm``, a worker takes no more of it than
            torch would: it keeps no files, and sends NumPy arrays through the pipe.
    """

    def __init__(
        self, collate: Callable[[list], Any], kept_bytes: float = 0, reserve_bytes: float = 0
    ) -> None:
        super().__init__(collate)
        self._kept_bytes, self._reserve_bytes = kept_bytes, reserve_bytes
        self._files: list[IO[bytes]] = []  # Only workers fill their copies of it.

    def around(self, collate: Callable[[list], Any]) -> SharedMemoryCollate:
        """The same sending, for what another function makes."""
        return SharedMemoryCollate(collate, self._kept_bytes, self._reserve_bytes)

    def __call__(self, samples: list) -> Any:
        batch = self.collate(samples)
        # Any other caller, such as a wrapper around this one, is going to look at the batch.
        is_sent = sys._getframe(1).f_globals.get('__name__') == _FETCHER_MODULE
        if (worker := get_worker_info()) is None or not is_sent:
            return batch
        try:
            room = host.free_shared_bytes() - self._reserve_bytes
            file = self._free_file()
            try:
                return _SharedBatch(batch, file, array_bytes=room / worker.num_workers)
            finally:
                self._keep_or_close(file)
                while room < 0 and self._files:
                    self._files.pop().close()
        except OSError:
            return batch  # /dev/shm is full, or there is none, as on macOS. torch has other ways.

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
    """Turns back into the batch when the main process unpickles it."""

    def __init__(self, batch: Any, file: IO[bytes], array_bytes: float) -> None:
        pickled, places = io.BytesIO(), []

        def write(buffer: pickle.PickleBuffer) -> None:
            start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            places.append(slice(start, start + file.write(buffer.raw())))

        file.seek(mmap.PAGESIZE)
        _Packer(pickled, write, array_bytes).dump(batch)
        file.flush()
        handle = None
        if places:
            os.pwrite(file.fileno(), _IN_USE, 0)
            handle = DupFd(file.fileno())
        self._contents = pickled.getvalue(), places, handle

    def __reduce__(self) -> tuple:
        return _unpack, self._contents


class _Packer(ForkingPickler):
    """Hands the memory of large tensors and arrays to ``write``, and pickles the rest.

    Arrays stop at ``array_bytes`` in all.
    """

    def __init__(self, pickled: io.BytesIO, write: Callable, array_bytes: float) -> None:
        super().__init__(pickled, 5, True, write)
        self._array_bytes = array_bytes
        self._storages: dict[tuple[int, int], _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            if value.nbytes < _SMALL_VIEW * value.untyped_storage().nbytes():
                value = value.clone()
            storage = value.untyped_storage()
            # Views of one storage arrive as views of one storage.
            key = storage.data_ptr(), storage.nbytes()
            sent = self._storages.setdefault(key, _Storage(storage))
            layout = value.storage_offset(), tuple(value.shape), value.stride()
            return _view, (sent, value.dtype, *layout)
        if type(value) is np.ndarray:
            if not (value.flags.writeable and _INLINE_BYTES <= value.nbytes <= self._array_bytes):
                return value.__reduce__()
            self._array_bytes -= value.nbytes
        return NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_complex()
    if special or tensor.layout != torch.strided or tensor.device.type != 'cpu':
        return False
    return not tensor.is_shared() and not tensor.is_neg()


class _Storage:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple:
        data = torch.empty(0, dtype=torch.uint8).set_(self._storage).numpy()
        if data.size < _INLINE_BYTES:
            return _own_bytes, (bytearray(data.data),)
        return _mapped_bytes, (pickle.PickleBuffer(data.data),)


def _own_bytes(data: bytearray) -> torch.Tensor:
    return _mapped_bytes(data).clone() if data else torch.empty(0, dtype=torch.uint8)


def _mapped_bytes(data: Any) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _view(data: torch.Tensor, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(data.untyped_storage(), *layout)


def _unpack(pickled: bytes, places: list[slice], handle: Any) -> Any:
    if handle is None:
        return pickle.loads(pickled)
    descriptor = handle.detach()
    try:
        flags = mmap.MAP_SHARED | getattr(mmap, 'MAP_POPULATE', 0)
        mapping = mmap.mmap(descriptor, places[-1].stop, flags)
        header = mmap.mmap(descriptor, 1)
    finally:
        os.close(descriptor)
    # Every tensor and array of the batch, and every view of one, keeps the mapping alive.
    weakref.finalize(mapping, _release, header, os.getpid()).atexit = False
    memory = memoryview(mapping)
    return pickle.loads(pickled, buffers=[memory[place] for place in places])


def _release(header: mmap.mmap, owner: int) -> None:
    if os.getpid() == owner:  # A forked child may drop its copy of a batch that is in use here.
        header[:1] = _FREE
