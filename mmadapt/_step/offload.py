"""Moving the tensors that autograd saves off the device, until backward needs them.

A storage leaves only once nothing but autograd holds it. Moving it earlier would free nothing,
and by then its values are final, whichever views it has and whatever was written in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.autograd.graph import saved_tensors_hooks

from mmadapt import _torch
from mmadapt._memory.heap import HeapTrimmer
from mmadapt._memory.segments import expand_segments, restore_segments
from mmadapt._step.offload_stores import Store, Transfer, release_pinned_memory, store_for
from mmadapt._step.saved import Kept, Saved, is_ordinary, load

SMALLEST_BYTES = 2**16
# What may be on its way back before backward asks for it, as a multiple of the largest storage.
_PREFETCH_BUDGET = 1.5


class _Storage:
    """The bytes behind one or more saved tensors: on the device, in the store, or on their way."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.resident: torch.UntypedStorage | None = storage
        self.nbytes = storage.nbytes()
        self.address = 0
        self.transfer: Transfer | None = None


def _is_away(storage: _Storage | None) -> bool:
    """Whether it is in the store or on its way, and backward has not asked for it yet."""
    return storage is not None and (storage.resident is None or storage.transfer is not None)


class _Offloaded(Kept):
    def __init__(self, tensor: torch.Tensor, storage: _Storage, offloading: Offloading) -> None:
        super().__init__(tensor)
        self._view = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._storage, self._offloading = storage, offloading
        self.tensor.data = tensor.new_empty(0)  # it lets go of the bytes, and keeps the version

    def load(self) -> torch.Tensor:
        return super().load().new_empty(0).set_(self._offloading.fetch(self._storage), *self._view)


class Offloading:
    """The offloaded tensors of one step."""

    # Off once a step has not fitted with the copies that were under way beside it.
    may_overlap = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._store: Store = store_for(device, Offloading.may_overlap)
        self._held: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        self._stored: weakref.WeakSet[_Storage] = weakref.WeakSet()
        self._saves: list[weakref.ref[_Storage]] = []
        self._end = self._largest_bytes = 0
        self._heap = HeapTrimmer(device)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # It is the last remedy that keeps the result, so no memory may go to waste.
        expand_segments(self._device)
        try:
            with saved_tensors_hooks(self.keep, load):
                yield
        finally:
            self._held.clear()
            self._store.close()
            self._heap.close()

    @_torch.disable_dynamo
    def keep(self, tensor: torch.Tensor) -> Saved:
        if (
            not is_ordinary(tensor)
            or tensor.device != self._device
            or _torch.is_parameter_or_its_view(tensor)
            or (storage := tensor.untyped_storage()).nbytes() < SMALLEST_BYTES
        ):
            return Kept(tensor)
        self._move_out()
        held = self._held.setdefault(_torch.storage_id(storage), _Storage(storage))
        self._saves.append(weakref.ref(held))
        return _Offloaded(tensor, held, self)

    def _move_out(self) -> None:
        for key, each in list(self._held.items()):
            if each.resident is not None and _torch.storage_owners(each.resident) == 1:
                if not self._stored:  # an earlier backward pass has finished with it all
                    self._end = 0
                data = torch.empty(0, dtype=torch.uint8, device=self._device).set_(each.resident)
                self._store.write(self._end, data)
                each.resident, each.address = None, self._end
                self._end += each.nbytes
                self._largest_bytes = max(self._largest_bytes, each.nbytes)
                self._stored.add(each)
                del self._held[key], data
        self._heap.check()

    def fetch(self, storage: _Storage) -> torch.UntypedStorage:
        if storage.resident is not None:
            self._held.pop(_torch.storage_id(storage.resident), None)  # it is in use, so it stays
        self._move_out()
        self._start_reading(storage)
        if storage.transfer is not None:
            storage.transfer()
            storage.transfer = None
        if self._store.overlaps:
            self._prefetch()
        assert storage.resident is not None
        return storage.resident

    def _prefetch(self) -> None:
        """Backward needs the tensors in about the reverse of the order in which they were saved."""
        while self._saves and not _is_away(self._saves[-1]()):
            self._saves.pop()
        ahead: set[_Storage] = set()
        for reference in reversed(self._saves):
            if (storage := reference()) is not None and _is_away(storage):
                ahead.add(storage)
                if sum(each.nbytes for each in ahead) > _PREFETCH_BUDGET * self._largest_bytes:
                    return
                self._start_reading(storage)

    def _start_reading(self, storage: _Storage) -> None:
        if storage.resident is None:
            data = torch.empty(storage.nbytes, dtype=torch.uint8, device=self._device)
            storage.transfer = self._store.read(storage.address, data)
            storage.resident = data.untyped_storage()


def end_offloading() -> None:
    """Give back what offloading keeps from one step to the next."""
    Offloading.may_overlap = True
    release_pinned_memory()
    restore_segments()
