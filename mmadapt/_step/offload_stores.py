"""Where offloaded tensors wait: pinned host memory, or a temporary file."""

from __future__ import annotations

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, Protocol

import torch

from mmadapt import _torch
from mmadapt._core.sizes import format_bytes
from mmadapt._memory import host
from mmadapt._memory.devices import has_own_memory
from mmadapt._memory.oom import RemedyError, is_out_of_memory

# Of the host memory or the disk that is free. The rest is for loaders, checkpoints and other jobs.
LARGEST_SHARE = 0.5
# A power of two, since torch rounds pinned allocations up to one.
SLAB_BYTES = 2**26
_MOST_BYTES_IN_FLIGHT = 2**27

# Calling it holds the current stream back until the bytes have arrived.
Transfer = Callable[[], None]


class Store(Protocol):
    """A run of bytes that grows as it is written. Data is a flat tensor of bytes on the device."""

    overlaps: bool
    """Whether transfers go on beside the computation, which holds their tensors on the device."""

    def write(self, address: int, data: torch.Tensor) -> None: ...

    def read(self, address: int, data: torch.Tensor) -> Transfer | None: ...

    def close(self) -> None: ...


def store_for(device: torch.device, may_overlap: bool) -> Store:
    return PinnedStore(device, may_overlap) if has_own_memory(device) else FileStore()


def _check_room(needed_bytes: int, allowed_bytes: float, place: str) -> None:
    if needed_bytes > allowed_bytes:
        raise RemedyError(
            f'Offloading needs more than the {format_bytes(allowed_bytes)} that it may take of '
            f'{place}.'
        )


class FileStore:
    """A file with no name, which the kernel removes even if the process is killed."""

    overlaps = False

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def _open(self) -> IO[bytes]:
        folders = (tempfile.gettempdir(), '/var/tmp')
        self._folder = next((each for each in folders if host.is_on_disk(each)), None)
        if self._folder is None:
            raise RemedyError(f'Offloading needs a disk, but {folders[0]} is memory. Set TMPDIR.')
        free_bytes = shutil.disk_usage(self._folder).free
        self._allowed_bytes = LARGEST_SHARE * free_bytes / host.ranks_on_host()
        return tempfile.TemporaryFile(dir=self._folder, prefix='mmadapt-offload-')

    def write(self, address: int, data: torch.Tensor) -> None:
        try:
            self._file = self._file or self._open()
            _check_room(address + len(data), self._allowed_bytes, f'{self._folder} (TMPDIR)')
            self._file.seek(address)
            self._file.write(data.cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise RemedyError(f'Offloading to a file in TMPDIR failed: {error}.') from error

    def read(self, address: int, data: torch.Tensor) -> None:
        file: Any = self._file
        if file is None:
            raise RuntimeError('Backward ran after the step that offloaded its tensors had ended.')
        target = data if data.is_cpu else torch.empty_like(data, device='cpu')
        try:
            file.seek(address)
            if file.readinto(target.numpy().data) != len(data):
                raise OSError('it was cut short')
        except OSError as error:
            raise RemedyError(f'Reading the offloaded file failed: {error}.') from error
        if target is not data:
            data.copy_(target)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # a write that failed is tried once more here
                file.close()


class PinnedStore:
    """Slabs of pinned memory, copied to and from on a second stream.

    Device memory is only ever allocated and freed on the computing stream. A tensor is held until
    that stream has been told to wait for its copy, so the allocator cannot hand it out too early.
    ``close`` gives the slabs to torch's cache of pinned memory, where the next step finds them.
    """

    cached_slabs = 0

    def __init__(self, device: torch.device, overlaps: bool) -> None:
        self._device, self.overlaps = device, overlaps
        self._stream = torch.cuda.Stream(device)
        self._slabs: list[torch.Tensor] = []
        self._in_flight: deque[tuple[Any, torch.Tensor]] = deque()
        self._allowed_bytes: float | None = None

    def write(self, address: int, data: torch.Tensor) -> None:
        while len(self._slabs) * SLAB_BYTES < address + len(data):
            self._add_slab()
        self._copy(data, list(self._parts(address, data)))
        room = max(len(data), _MOST_BYTES_IN_FLIGHT) if self.overlaps else 0
        while self._bytes_in_flight() > room:
            self._land()

    def read(self, address: int, data: torch.Tensor) -> Transfer:
        event = self._copy(data, [(slab, part) for part, slab in self._parts(address, data)])
        return partial(self._land_up_to, event)

    def _add_slab(self) -> None:
        count = len(self._slabs) + 1
        if count > PinnedStore.cached_slabs:
            if self._allowed_bytes is None:
                free_bytes = host.free_bytes() / host.ranks_on_host()
                cached_bytes = PinnedStore.cached_slabs * SLAB_BYTES
                self._allowed_bytes = LARGEST_SHARE * (free_bytes + cached_bytes)
            _check_room(count * SLAB_BYTES, self._allowed_bytes, "the host's memory")
        try:
            self._slabs.append(torch.empty(SLAB_BYTES, dtype=torch.uint8, pin_memory=True))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise RemedyError('Offloading failed, since the host pins no more memory.') from error
        PinnedStore.cached_slabs = max(PinnedStore.cached_slabs, count)

    def _parts(self, address: int, data: torch.Tensor) -> Iterator[tuple[Any, Any]]:
        """Each part of ``data``, with its place in a slab."""
        done = 0
        while done < len(data):
            index, start = divmod(address + done, SLAB_BYTES)
            length = min(len(data) - done, SLAB_BYTES - start)
            yield data[done : done + length], self._slabs[index][start : start + length]
            done += length

    def _copy(self, data: torch.Tensor, pairs: list[tuple[Any, Any]]) -> Any:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        event = self._stream.record_event()
        self._in_flight.append((event, data))
        return event

    def _bytes_in_flight(self) -> int:
        return sum(len(data) for _, data in self._in_flight)

    def _land_up_to(self, event: Any) -> None:
        while any(each is event for each, _ in self._in_flight):
            self._land()

    def _land(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._in_flight[0][0])
        self._in_flight.popleft()

    def close(self) -> None:
        while self._in_flight:
            self._land()
        self._slabs = []


def release_pinned_memory() -> None:
    """For when offloading is over: give the cached slabs back to the host."""
    if PinnedStore.cached_slabs:
        PinnedStore.cached_slabs = 0
        _torch.empty_pinned_cache()
