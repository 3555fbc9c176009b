"""One job's share of a folder: what it may add, what it may evict, and when a record is spent."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mmengine.logging import print_log

from mmadapt._engine.visits import Visit
from mmadapt._video import layout
from mmadapt._video.jobs import Job
from mmadapt._video.plan import mean_window, phase
from mmadapt._video.store import OVERHEAD_BYTES, Store

_REFRESH_SECONDS = 0.25
_RETRY_SECONDS = 30.0
# A validation record saves a decode at every pass, so it is worth more than a training record,
# but not so much more that it should leave training with a short window.
_VAL_SHARE = 0.25
_TRAIN_EPOCHS_BEFORE_VAL = 4


class Budget:
    """Decides for one process of ``job``. A disk that refuses never raises here: it has no room.

    Attributes:
        others: The other live jobs, as of the last ``refresh``.
        used: The bytes in use then.
        limit: The smallest ``max_size`` of the live jobs, or less if the disk is nearly full.
        fault: Why the folder last refused a write.
    """

    def __init__(self, store: Store, job: Job) -> None:
        self.store, self.job = store, job
        self.others: list[Job] = []
        self.used = self.limit = 0
        self.fault = ''
        self._announced = job
        self._refreshed_at = self._retry_at = -math.inf

    @property
    def writable(self) -> bool:
        return self.job.max_size > OVERHEAD_BYTES and time.monotonic() >= self._retry_at

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.fault:
                message = (
                    f'FrameCacheHook cannot write to {self.store.root} ({error}). '
                    'Training goes on, and decodes what it does not find there.'
                )
                print_log(message, 'current', logging.WARNING)
            self.fault = str(error)
            self.limit = 0
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def refresh(self, *, now: bool = False) -> None:
        if self.writable and (now or time.monotonic() - self._refreshed_at > _REFRESH_SECONDS):
            self._refreshed_at = time.monotonic()
            with self._tolerating_faults():
                self.used, jobs = self.store.status()
                self.others = [job for job in jobs if job.id != self.job.id and job.is_alive()]
                self._learn_from(next((job for job in jobs if job.id == self.job.id), self.job))
                sizes = [job.max_size for job in (self.job, *self.others)]
                self.limit = max(0, min(*sizes, self.used + self.store.disk_room()))

    def _learn_from(self, announced: Job) -> None:
        """A worker's copy of the job dates from its start, and knows only its own loader."""
        self._announced = announced
        self.job.epoch_bytes = self.job.epoch_bytes or announced.epoch_bytes
        self.job.val_bytes = self.job.val_bytes or announced.val_bytes

    def announce(self, *, tidy: bool = False) -> None:
        """Tell the others where the job is. ``tidy`` also clears out what nobody will read."""
        if not self.writable:
            return
        with self._tolerating_faults():
            self.store.announce(self.job, may_recount=tidy)
            if tidy:
                self.refresh(now=True)
                self._sweep()
                self._evict(self.used - self.limit, beyond=-1)

    def epochs(self) -> float:
        """The budget in epochs' worth of records. Every job gets the same number."""
        mine = max(self.job.epoch_bytes, 1)
        room = self.limit - OVERHEAD_BYTES - self._val_room()
        demands = {
            job.id if job.view == self.job.view else job.view: job.epoch_bytes or mine
            for job in self.others
            if job.view and not self._travels_with(job)
        }
        return max(0.0, room / (mine + sum(demands.values())))

    def window(self) -> float:
        return mean_window(self.epochs())

    def holds_whole_run(self) -> bool:
        """Whether read records can stay, for a later run of the same view."""
        return self.job.epoch_bytes > 0 and self.epochs() >= self.job.end_epoch

    def admits_val(self, sample: int) -> bool:
        return phase(sample) * self._val_demand() < self._val_room()

    def make_room(self, records: int, record_bytes: int, *, beyond: int | None = None) -> int:
        """Evict records due after ``beyond`` epochs, and return how many new ones now fit.

        The default is the window: within it, one record for another would only waste the first.
        """
        if not self.writable:
            return 0
        with self._tolerating_faults():
            beyond = math.ceil(self.window()) if beyond is None else beyond
            shortfall = self.used + records * record_bytes + 2 * layout.BLOCK_BYTES - self.limit
            self.used -= self._evict(shortfall, beyond)
        return max(0, min(records, (self.limit - self.used) // record_bytes))

    def add(self, view: str, visit: Visit, buffer: np.ndarray) -> bool:
        if self.writable:
            with self._tolerating_faults():
                path = self.store.path(view, visit.epoch, visit.sample)
                return self.store.write(path, buffer, self.limit)
        return False

    def discard(self, path: str, *, damaged: bool) -> None:
        """Delete a record that cannot be used. A damaged one's size is not what was charged."""
        if self.writable:
            with self._tolerating_faults():
                self.store.remove([path], refund=not damaged)
                if damaged:
                    self.store.recount_soon()

    def is_awaited(self, view: str, visit: Visit) -> bool:
        """Whether another job has yet to read this record."""
        marks = self._marks(view, visit)
        return not all(map(os.path.exists, marks))

    def release(self, view: str, visit: Visit) -> None:
        """Free a record that this job has read, once every job that travels with it has too."""
        if not self.writable or self.holds_whole_run():
            return
        path = self.store.path(view, visit.epoch, visit.sample)
        with self._tolerating_faults():
            marks = self._marks(view, visit)
            if marks and os.path.exists(path):
                # Mark first and look second, so that of two readers at once, one sees the other.
                marks.append(self.store.mark_path(view, visit.epoch, visit.sample, self.job.id))
                try:
                    open(marks[-1], 'ab').close()
                except FileNotFoundError:
                    return
                if not all(map(os.path.exists, marks)):
                    return
            self.store.remove([path, *marks])

    def _marks(self, view: str, visit: Visit) -> list[str]:
        return [
            self.store.mark_path(view, visit.epoch, visit.sample, job.id)
            for job in self.others
            if self._travels_with(job)
            and not job.is_filler
            and job.epoch <= visit.epoch < job.end_epoch
        ]

    def _travels_with(self, job: Job) -> bool:
        """Whether the folder can hold records for as long as it takes both jobs to read them."""
        reach = max(1.0, self.limit / max(self.job.epoch_bytes, 1))
        return job.view == self.job.view and abs(job.epoch - self.job.epoch) <= reach

    def _val_demand(self) -> int:
        return sum({job.val_view: job.val_bytes for job in (*self.others, self.job)}.values())

    def _val_room(self) -> float:
        spare = self.limit - _TRAIN_EPOCHS_BEFORE_VAL * self.job.epoch_bytes
        return min(self._val_demand(), max(self.limit * _VAL_SHARE, spare))

    def _epochs_until_use(self, view: str, epoch: int) -> float:
        jobs = (self.job, self._announced, *self.others)
        if any(job.val_view == view for job in jobs):
            return 0
        readers = [job for job in jobs if job.view == view and job.epoch <= epoch < job.end_epoch]
        return min((epoch - job.epoch for job in readers), default=math.inf)

    def _sweep(self) -> None:
        """Drop the past epochs' leftovers. Other views stay until their space is wanted."""
        view = self.job.view
        if view and self.job.epoch_bytes and not self.holds_whole_run():
            for epoch in layout.list_epochs(self.store.root, view):
                if epoch < self.job.epoch and self._epochs_until_use(view, epoch) == math.inf:
                    self.store.evict(view, epoch)

    def _evict(self, wanted: float, beyond: float) -> int:
        """Free ``wanted`` bytes, farthest use first, from records due after ``beyond`` epochs."""
        if wanted <= 0:
            return 0
        root = self.store.root
        folders = [
            (self._epochs_until_use(view, epoch), view.startswith('train'), epoch, view)
            for view in layout.list_views(root)
            for epoch in layout.list_epochs(root, view)
        ]
        freed = 0
        for distance, _, epoch, view in sorted(folders, reverse=True):
            if freed >= wanted or distance <= beyond:
                break
            freed += self.store.evict(view, epoch, wanted - freed)
        return freed
