"""Serving a visit from its record, or else from a decode that also serves the coming epochs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from mmadapt._engine.visits import Visit
from mmadapt._video import record
from mmadapt._video.budget import Budget
from mmadapt._video.layout import footprint
from mmadapt._video.maker import Maker
from mmadapt._video.plan import window_length
from mmadapt._video.tally import Tally
from mmadapt._video.view import View

# Crops vary in size, so it takes several to estimate a record's.
_SIZE_DRAWS = 12
_JPEG_RATIO_GUESS = 12


class Supply:
    """The samples of one view, in one process of a job."""

    def __init__(self, view: View, budget: Budget, tally: Tally) -> None:
        self.view, self.budget, self.tally = view, budget, tally

    def sample(self, visit: Visit) -> Any:
        """What the dataset gives on this visit. It never depends on what the folder holds."""
        maker = self.view.maker(visit)
        if maker is None:
            return self.view.dataset[visit.sample]
        with maker.naming_the_file():
            found = self._record(maker, visit)
        self.tally.add(
            samples=1,
            hits=not maker.decodes,
            decodes=maker.decodes,
            decord_decodes=maker.slow_decodes,
        )
        sample = maker.finish(visit, found.clips())
        if sample is None:
            # A transform has rejected the sample, and mmengine's answer is to draw another.
            dataset = maker.recipe.dataset
            if dataset.test_mode:
                raise ValueError(f'The test pipeline gave None for {maker.source.path}.')
            return dataset[np.random.randint(len(dataset))]
        return sample

    def _record(self, maker: Maker, visit: Visit) -> record.Record:
        view, budget = self.view, self.budget
        key = Visit(visit.sample, 0) if view.once else visit
        if key.repeat or not maker.recipe.storable or not budget.job.max_size:
            return _unpacked(next(self.make(maker, [visit])))
        if not view.once:
            budget.job.progress = key.epoch
        found = self.find(maker, key)
        if found is None:
            with self.decoding(key):
                # Another job may have made it while this one waited.
                found = self.find(maker, key) or self._make_and_store(maker, key)
        if not view.once:
            self.learn_size()
            budget.refresh()
            budget.release(view.name, key)
        return found

    def decoding(self, key: Visit) -> Any:
        budget = self.budget
        if not budget.writable:
            return nullcontext()
        return budget.store.decoding(self.view.name, key.sample)

    def find(self, maker: Maker, key: Visit) -> record.Record | None:
        path = self._path(key)
        buffer = self.budget.store.read(path)
        if buffer is None:
            return None
        found = record.unpack(buffer)
        if found is not None and self.view.accepts(maker, key, found):
            self.tally.add(records=1, record_bytes=footprint(found.size))
            return found
        self.budget.discard(path, damaged=found is None)
        return None

    def has(self, key: Visit) -> bool:
        return os.path.exists(self._path(key))

    def make(self, maker: Maker, visits: list[Visit]) -> Iterator[np.ndarray]:
        for visit, clips in zip(visits, maker.make(visits)):
            buffer = self.view.pack(maker, visit, clips)
            self.tally.add(records=1, record_bytes=footprint(buffer.size))
            yield buffer

    def learn_size(self, maker: Maker | None = None, key: Visit | None = None) -> int:
        """The mean size of a record so far, or an estimate from ``maker``. The job is told."""
        totals = self.tally.totals()
        size = totals['record_bytes'] // max(totals['records'], 1)
        if totals['records'] < _SIZE_DRAWS and maker and key and maker.video:
            ratio = _JPEG_RATIO_GUESS if self.view.format == 'jpeg' else 1
            draws = [maker.raw_bytes(Visit(key.sample, epoch)) for epoch in range(_SIZE_DRAWS)]
            size = footprint(sum(draws) // len(draws) // ratio + 1)
        if size and self.view.once:
            self.budget.job.val_bytes = size * self.view.size
        elif size:
            self.budget.job.epoch_bytes = size * self.view.size
        return size

    def make_once(self, maker: Maker, key: Visit) -> np.ndarray:
        """Make a validation record, and store it if it is within validation's share."""
        budget = self.budget
        buffer = next(self.make(maker, [key]))
        self.learn_size()
        budget.refresh(now=True)
        size = footprint(buffer.size)
        if budget.admits_val(key.sample) and budget.make_room(1, size, beyond=0):
            budget.add(self.view.name, key, buffer)
        return buffer

    def _make_and_store(self, maker: Maker, key: Visit) -> record.Record:
        view, budget = self.view, self.budget
        if view.once:
            return _unpacked(self.make_once(maker, key))
        budget.refresh(now=True)
        later = self._coming_visits(maker, key)
        buffers = self.make(maker, [key, *later])
        buffer = next(buffers)
        budget.refresh(now=True)
        if budget.holds_whole_run() or budget.is_awaited(view.name, key):
            budget.add(view.name, key, buffer)
        for visit, ahead in zip(later, buffers):
            if not budget.add(view.name, visit, ahead):
                break
        return _unpacked(buffer)

    def _coming_visits(self, maker: Maker, key: Visit) -> list[Visit]:
        """The later visits that this decode should serve too, and that there is room for."""
        budget, job = self.budget, self.budget.job
        if not budget.writable or not maker.video:
            return []
        size = self.learn_size(maker, key)
        stop = job.end_epoch
        if budget.epochs() < stop - key.epoch - 1:
            cold = key.epoch == job.first_epoch
            length = window_length(key.sample, key.epoch, budget.window(), cold=cold)
            stop = min(stop, key.epoch + length)
        visits = self.missing_after(maker, key, stop)
        room = budget.make_room(len(visits), size)
        # The other workers free a few more records while this one decodes.
        return visits[: 2 * room]

    def missing_after(self, maker: Maker, key: Visit, stop: int) -> list[Visit]:
        """The sample's next visits before epoch ``stop``, up to the first with a good record."""
        visits = []
        for epoch in range(key.epoch + 1, stop):
            visit = Visit(key.sample, epoch)
            if self.has(visit) and self.find(maker, visit):
                break
            visits.append(visit)
        return visits

    def _path(self, key: Visit) -> str:
        return self.budget.store.path(self.view.name, key.epoch, key.sample)


def _unpacked(buffer: np.ndarray) -> record.Record:
    """A fresh sample takes the same road as a stored one, so that a hit cannot differ from it."""
    fresh = record.unpack(buffer)
    assert fresh is not None
    return fresh
