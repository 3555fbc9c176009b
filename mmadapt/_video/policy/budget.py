"""One job's share of a folder: what it may add, what it may evict, and when a record is spent."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mmengine.logging import print_log

from mmadapt._core.sizes import format_bytes
from mmadapt._video.policy.visits import Visits
from mmadapt._video.policy.windows import mean_window, phase
from mmadapt._video.storage import layout
from mmadapt._video.storage.folder import OVERHEAD_BYTES, FolderStore
from mmadapt._video.storage.jobs import Job
from mmadapt._video.storage.layout import Address

_REFRESH_SECONDS = 0.25
_RETRY_SECONDS = 30.0
# A validation record saves a decode at every pass, so it is worth more than a training record,
# but not so much more that it should leave training with a short window.
_VAL_SHARE = 0.25
_TRAIN_EPOCHS_BEFORE_VAL = 4
# What proxies may take while another job needs room for records.
_PROXY_SHARE = 0.5


class Budget:
    """Decides for one process of ``job``. A disk that refuses never raises here: it has no room.

    Attributes:
        others: The other live jobs, as of the last ``refresh``.
        used: The bytes in use then.
        limit: The smallest ``max_size`` of the live jobs, or less if the disk is nearly full.
        fault: Why the folder last refused a write.
        visits: When the job will read each sample from this folder.
    """

    def __init__(self, store: FolderStore, job: Job) -> None:
        self.store, self.job = store, job
        self.others: list[Job] = []
        self.used = self.limit = 0
        self.fault = ''
        self.visits = Visits(job)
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

    def folder_name(self) -> str:
        """What the ranks that share this folder have in common. Empty if it cannot be written."""
        if self.writable:
            with self._tolerating_faults():
                return self.store.name()
        return ''

    def shortage(self) -> str:
        """Why the folder has less room than a user would think, as of the last ``refresh``."""
        size = self.job.max_size
        if not size:
            return 'max_size is 0'
        if size <= OVERHEAD_BYTES:
            return (
                f'max_size={size} is a number of bytes, too few for one record. '
                f"Give a unit, as in '{size}GiB'"
            )
        if not self.writable:
            return f'{self.store.root} cannot be written ({self.fault})'
        smallest = min(job.max_size for job in (self.job, *self.others))
        if self.limit < smallest:
            return (
                f'the disk under {self.store.root} has room for only {format_bytes(self.limit)}, '
                'after the reserve that is left for checkpoints (1 GiB, or 5% of a small disk)'
            )
        if smallest < size:
            return f'another live job in the folder has a max_size of {format_bytes(smallest)}'
        return ''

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

    def epochs(self, epoch_bytes: int = 0) -> float:
        """The budget in epochs' worth of records. Every job gets the same number.

        Args:
            epoch_bytes: What an epoch would take in another form than the job's present one.
        """
        mine = max(epoch_bytes or self.job.epoch_bytes, 1)
        room = self.limit - OVERHEAD_BYTES - self._val_room() - self._proxy_room()
        demands = {
            job.id if job.namespace == self.job.namespace else job.namespace: job.epoch_bytes
            or mine
            for job in self.others
            if job.namespace and not job.reads_proxies and not self._travels_with(job)
        }
        return max(0.0, room / (mine + sum(demands.values())))

    def window(self) -> float:
        return mean_window(self.epochs())

    def holds_whole_run(self) -> bool:
        """Whether read records can stay, for a later run of the same namespace."""
        job = self.job
        return job.epoch_bytes > 0 and self.epochs() >= job.end_epoch * job.share

    def admits_val(self, sample: int) -> bool:
        return phase(sample) * self._val_demand() < self._val_room()

    def admits_proxy(self, number: int) -> bool:
        """Alone, proxies take whatever room there is."""
        if not self._has_record_readers():
            return True
        return phase(number % 2**20) * self._proxy_demand() <= self._proxy_room()

    def val_allowance(self) -> float:
        """The most that validation may take."""
        if self.job.reads_proxies:
            # A proxy saves a decode in every epoch.
            return max(0, self.limit - OVERHEAD_BYTES - self._proxy_room())
        spare = self.limit - _TRAIN_EPOCHS_BEFORE_VAL * self.job.epoch_bytes - self._proxy_room()
        return max(self.limit * _VAL_SHARE, spare)

    def make_room(self, records: int, record_bytes: int, *, beyond: int | None = None) -> int:
        """Evict records due after ``beyond`` epochs, and return how many new ones now fit.

        The default is the window: within it, one record for another would only waste the first.
        """
        if not self.writable:
            return 0
        with self._tolerating_faults():
            beyond = math.ceil(self.window() / self.job.share) if beyond is None else beyond
            shortfall = self.used + records * record_bytes + 2 * layout.BLOCK_BYTES - self.limit
            self.used -= self._evict(shortfall, beyond)
        return max(0, min(records, (self.limit - self.used) // record_bytes))

    def add(self, address: Address, buffer: np.ndarray) -> bool:
        if self.writable:
            with self._tolerating_faults():
                return self.store.write(address, buffer, self.limit)
        return False

    def discard(self, address: Address, *, damaged: bool) -> None:
        if self.writable:
            with self._tolerating_faults():
                self.store.discard(address, damaged=damaged)

    def is_awaited(self, address: Address) -> bool:
        """Whether another job has yet to read this record."""
        return not self.store.was_read(address, self._other_readers(address))

    def release(self, address: Address) -> None:
        """Free a record that this job has read, once every job that travels with it has too."""
        if self.writable and not self.holds_whole_run():
            with self._tolerating_faults():
                self.store.release(address, self.job.id, self._other_readers(address))

    def _other_readers(self, address: Address) -> list[str]:
        return [
            job.id
            for job in self.others
            if self._travels_with(job)
            and not job.is_filler
            and job.epoch <= address.epoch < job.end_epoch
        ]

    def _travels_with(self, job: Job) -> bool:
        """Whether the folder can hold records for as long as it takes both jobs to read them."""
        reach = max(1.0, self.limit / max(self.job.epoch_bytes, 1))
        return job.namespace == self.job.namespace and abs(job.epoch - self.job.epoch) <= reach

    def _val_demand(self) -> int:
        return sum({job.val_namespace: job.val_bytes for job in (*self.others, self.job)}.values())

    def _val_room(self) -> float:
        return min(self._val_demand(), self.val_allowance())

    def _proxy_demand(self) -> int:
        jobs = (*self.others, self.job)
        return sum({job.namespace: job.epoch_bytes for job in jobs if job.reads_proxies}.values())

    def _proxy_room(self) -> float:
        share = _PROXY_SHARE if self._has_record_readers() else 1
        return min(self._proxy_demand(), self.limit * share)

    def _has_record_readers(self) -> bool:
        return any(job.namespace and not job.reads_proxies for job in (self.job, *self.others))

    def _epochs_until_use(self, namespace: str, epoch: int) -> float:
        jobs = (self.job, self._announced, *self.others)
        if any(job.val_namespace == namespace for job in jobs):
            return 0
        if any(job.reads_proxies and job.namespace == namespace for job in jobs):
            return 0
        readers = [
            job for job in jobs if job.namespace == namespace and job.epoch <= epoch < job.end_epoch
        ]
        return min((epoch - job.epoch for job in readers), default=math.inf)

    def _sweep(self) -> None:
        """Drop the past epochs' leftovers. Other namespaces stay until their space is wanted."""
        if self.job.reads_proxies or not self.job.epoch_bytes or self.holds_whole_run():
            return
        for namespace, epoch in self.store.epochs():
            past = namespace == self.job.namespace and epoch < self.job.epoch
            if past and self._epochs_until_use(namespace, epoch) == math.inf:
                self.store.evict(namespace, epoch)

    def _evict(self, wanted: float, beyond: float) -> int:
        """Free ``wanted`` bytes, farthest use first, from records due after ``beyond`` epochs."""
        if wanted <= 0:
            return 0
        folders = [
            (
                self._epochs_until_use(namespace, epoch),
                namespace.startswith('train'),
                epoch,
                namespace,
            )
            for namespace, epoch in self.store.epochs()
        ]
        freed = 0
        for distance, _, epoch, namespace in sorted(folders, reverse=True):
            if freed >= wanted or distance <= beyond:
                break
            freed += self.store.evict(namespace, epoch, wanted - freed)
        return freed
