"""Serving a sample from its record, or else from a decode that also serves the coming epochs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from mmadapt._core.errors import AdaptError
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.loading.statistics import Counters
from mmadapt._video.namespace import Namespace
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.policy.budget import Budget
from mmadapt._video.policy.windows import window_length
from mmadapt._video.storage import record
from mmadapt._video.storage.layout import footprint
from mmadapt._video.storage.store import Address

# Crops vary in size, so it takes several to estimate a record's.
_SIZE_DRAWS = 12


class SampleCache:
    """The samples of one namespace, in one process of a job."""

    def __init__(self, namespace: Namespace, budget: Budget, counters: Counters) -> None:
        self.namespace, self.budget, self.counters = namespace, budget, counters

    def sample(self, key: SampleKey) -> Any:
        """What the dataset gives for this key. It never depends on what the folder holds."""
        builder = self.namespace.builder(key)
        if builder is None:
            return self.namespace.dataset[key.sample]
        with builder.naming_the_file():
            found = self._record(builder, key)
        self.counters.add(
            samples=1,
            hits=not builder.decodes,
            decodes=builder.decodes,
            decord_decodes=builder.slow_decodes,
        )
        sample = builder.finish(key, found.clips(self.namespace.format))
        if sample is None:
            # A transform has rejected the sample, and mmengine's answer is to draw another.
            dataset = builder.split.dataset
            if dataset.test_mode:
                raise AdaptError(f'The test pipeline gave None for {builder.source.path}.')
            return dataset[np.random.randint(len(dataset))]
        return sample

    def _record(self, builder: ClipBuilder, key: SampleKey) -> record.Record:
        namespace, budget = self.namespace, self.budget
        stored = SampleKey(key.sample, 0) if namespace.once else key
        if stored.repeat or not builder.split.storable or not budget.job.max_size:
            return _unpacked(next(self.make(builder, [key])))
        if not namespace.once:
            budget.job.progress = stored.epoch
        found = self.find(builder, stored)
        if found is None:
            with self.decoding(stored):
                # Another job may have made it while this one waited.
                found = self.find(builder, stored) or self._make_and_store(builder, stored)
        if not namespace.once:
            self.learn_size()
            budget.refresh()
            budget.release(self.address(stored))
        return found

    def decoding(self, key: SampleKey) -> Any:
        budget = self.budget
        if not budget.writable:
            return nullcontext()
        return budget.store.decoding(self.namespace.name, key.sample)

    def find(self, builder: ClipBuilder, key: SampleKey) -> record.Record | None:
        address = self.address(key)
        buffer = self.budget.store.read(address)
        if buffer is None:
            return None
        found = record.unpack(buffer)
        if found is not None and self.namespace.accepts(builder, key, found):
            self.counters.add(records=1, record_bytes=footprint(found.size))
            return found
        self.budget.discard(address, damaged=found is None)
        return None

    def has(self, key: SampleKey) -> bool:
        return self.budget.store.has(self.address(key))

    def make(self, builder: ClipBuilder, keys: list[SampleKey]) -> Iterator[np.ndarray]:
        for key, clips in zip(keys, builder.make(keys)):
            buffer = self.namespace.pack(builder, key, clips)
            self.counters.add(records=1, record_bytes=footprint(buffer.size))
            yield buffer

    def learn_size(self, builder: ClipBuilder | None = None, key: SampleKey | None = None) -> int:
        """The mean size of a record so far, or an estimate from ``builder``. The job is told."""
        totals = self.counters.totals()
        size = totals['record_bytes'] // max(totals['records'], 1)
        if totals['records'] < _SIZE_DRAWS and builder and key and builder.video:
            ratio = self.namespace.format.typical_ratio
            draws = [
                builder.raw_bytes(SampleKey(key.sample, epoch)) for epoch in range(_SIZE_DRAWS)
            ]
            size = footprint(sum(draws) // len(draws) // ratio + 1)
        if size and self.namespace.once:
            self.budget.job.val_bytes = size * self.namespace.size
        elif size:
            self.budget.job.epoch_bytes = size * self.namespace.size
        return size

    def make_once(self, builder: ClipBuilder, key: SampleKey) -> np.ndarray:
        """Make a validation record, and store it if it is within validation's share."""
        budget = self.budget
        buffer = next(self.make(builder, [key]))
        self.learn_size()
        budget.refresh(now=True)
        size = footprint(buffer.size)
        if budget.admits_val(key.sample) and budget.make_room(1, size, beyond=0):
            budget.add(self.address(key), buffer)
        return buffer

    def _make_and_store(self, builder: ClipBuilder, key: SampleKey) -> record.Record:
        namespace, budget = self.namespace, self.budget
        if namespace.once:
            return _unpacked(self.make_once(builder, key))
        budget.refresh(now=True)
        later = self._coming_keys(builder, key)
        buffers = self.make(builder, [key, *later])
        buffer = next(buffers)
        budget.refresh(now=True)
        if budget.holds_whole_run() or budget.is_awaited(self.address(key)):
            budget.add(self.address(key), buffer)
        for later_key, ahead in zip(later, buffers):
            if not budget.add(self.address(later_key), ahead):
                break
        return _unpacked(buffer)

    def _coming_keys(self, builder: ClipBuilder, key: SampleKey) -> list[SampleKey]:
        """The later keys that this decode should serve too, and that there is room for."""
        budget, job = self.budget, self.budget.job
        if not budget.writable or not builder.video:
            return []
        size = self.learn_size(builder, key)
        stop = job.end_epoch
        if budget.epochs() < stop - key.epoch - 1:
            cold = key.epoch == job.first_epoch
            length = window_length(key.sample, key.epoch, budget.window(), cold=cold)
            stop = min(stop, key.epoch + length)
        keys = self.missing_after(builder, key, stop)
        room = budget.make_room(len(keys), size)
        # The other workers free a few more records while this one decodes.
        return keys[: 2 * room]

    def missing_after(self, builder: ClipBuilder, key: SampleKey, stop: int) -> list[SampleKey]:
        """The sample's next keys before epoch ``stop``, up to the first with a good record."""
        keys = []
        for epoch in range(key.epoch + 1, stop):
            later_key = SampleKey(key.sample, epoch)
            if self.has(later_key) and self.find(builder, later_key):
                break
            keys.append(later_key)
        return keys

    def address(self, key: SampleKey) -> Address:
        return Address(self.namespace.name, key.epoch, key.sample)


def _unpacked(buffer: np.ndarray) -> record.Record:
    """A fresh sample takes the same road as a stored one, so that a hit cannot differ from it."""
    fresh = record.unpack(buffer)
    assert fresh is not None
    return fresh
