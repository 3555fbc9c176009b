"""Making a run's records in the order in which it will read them, before it or beside it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from mmadapt._core.errors import AdaptError
from mmadapt._engine.keyed_loader import SampleKey, epoch_orders
from mmadapt._loading.allocator import keep_freed_memory
from mmadapt._video.cache import SampleCache
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.policy.windows import mean_window
from mmadapt._video.proxies import ProxyCache
from mmadapt._video.storage.formats import Codec
from mmadapt._video.storage.jobs import Job

_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 2.0
# Most tasks find their record made, so a long queue is what keeps every worker decoding.
_QUEUED_TASKS = 64


class Task(NamedTuple):
    key: SampleKey
    deadline: float  # in epochs
    for_val: bool = False


class Outcome(Enum):
    READY = 'ready'
    SKIPPED = 'skipped'
    FULL = 'full'
    RUN_ENDED = 'run ended'


class Filler(Dataset):
    """Fills the folder for one namespace.

    With no run under way, it fills whole epochs until the folder is full. Beside a run, it makes
    the same staggered windows as the run's workers would, up to an epoch before they would.
    Proxies take one pass, run or no run.

    Args:
        train: The training samples.
        val: The validation samples, if any can be stored.
        loader: The config's training loader, for its order.
    """

    def __init__(self, train: SampleCache, val: SampleCache | None, loader: DataLoader) -> None:
        self.train, self.val, self.budget = train, val, train.budget
        self._loader = loader
        self._has_seen_run = False

    def run(self, num_workers: int) -> Iterator[tuple[Task, Outcome]]:
        """Do the tasks in order of deadline, until the folder is full or the run is over."""
        self.budget.announce(tidy=True)
        announced_at = time.monotonic()
        workers = DataLoader(
            self,
            sampler=self._tasks(),
            batch_size=None,
            num_workers=num_workers,
            prefetch_factor=_QUEUED_TASKS if num_workers else None,
        )
        try:
            for task, outcome in workers:
                yield task, outcome
                if outcome in (Outcome.FULL, Outcome.RUN_ENDED):
                    return
                if time.monotonic() - announced_at > _HEARTBEAT_SECONDS:
                    announced_at = time.monotonic()
                    self._learn_sizes()
                    self.followed_run()
                    self.budget.announce()
        finally:
            self.budget.job.finished = True
            self.budget.announce()

    def followed_run(self) -> Job | None:
        """The live run of this namespace that has got farthest. The filler's job moves with it."""
        self.budget.refresh()
        job = self.budget.job
        runs = [
            run
            for run in self.budget.others
            if run.namespace == job.namespace and not run.is_filler
        ]
        run = max(runs, key=lambda run: run.progress, default=None)
        if run:
            self._has_seen_run = True
            job.progress, job.end_epoch = run.progress, run.end_epoch
        return run

    def _tasks(self) -> Iterator[Task]:
        job, size = self.budget.job, self.train.namespace.size
        val_tasks = self.val.namespace.size if self.val else 0
        end = job.first_epoch + 1 if job.reads_proxies else math.inf
        # Validation has the first claim on space, but a run that is under way cannot wait for it,
        # and proxies are worth more.
        val_epoch = job.first_epoch
        if job.reads_proxies:
            val_epoch += 1
        elif self.followed_run():
            val_epoch = min(job.first_epoch + 1, job.end_epoch - 1)
        for epoch, order in enumerate(epoch_orders(self._loader, job.first_epoch), job.first_epoch):
            if epoch == val_epoch:
                yield from (Task(SampleKey(at, 0), epoch, True) for at in range(val_tasks))
            if epoch >= min(end, job.end_epoch):
                return
            for position, sample in enumerate(dict.fromkeys(map(int, order))):
                yield Task(SampleKey(sample, epoch), epoch + position / size)

    def __getitem__(self, task: Task) -> tuple[Task, Outcome]:
        if get_worker_info():
            keep_freed_memory()
        cache = self.val if task.for_val and self.val else self.train
        builder = cache.namespace.builder(task.key)
        if builder is None or not builder.split.storable or not self._is_read_here(task):
            return task, Outcome.SKIPPED
        try:
            return task, self._fill(cache, task, builder)
        except AdaptError:
            if builder.split.has_own_code:
                return task, Outcome.SKIPPED  # The dataset may skip this video too.
            raise

    def _is_read_here(self, task: Task) -> bool:
        job, key = self.budget.job, task.key
        if task.for_val:
            return not job.world_size or key.sample % job.world_size in job.ranks
        return job.reads_proxies or key.epoch in self.budget.visits.of(key.sample)

    def _fill(self, cache: SampleCache, task: Task, builder: ClipBuilder) -> Outcome:
        self._learn_sizes()
        # Validation's share depends on what training needs.
        unknown = task.for_val and not self.budget.job.epoch_bytes
        if unknown and (first := self.train.namespace.builder(SampleKey(0, 0))):
            with first.naming_the_file():
                _plan(self.train, first, SampleKey(0, 0))
        with builder.naming_the_file():
            if task.for_val:
                return _fill_val(cache, builder, task.key)
            if isinstance(cache, ProxyCache):
                return _fill_proxy(cache, builder, task.key)
            while (outcome := self._try_to_fill(task, builder)) is None:
                time.sleep(_POLL_SECONDS)
        return outcome

    def _learn_sizes(self) -> None:
        for cache in filter(None, (self.train, self.val)):
            cache.learn_size()

    def _try_to_fill(self, task: Task, builder: ClipBuilder) -> Outcome | None:
        """None means that there will be room once the run has read some more."""
        cache, budget, key = self.train, self.budget, task.key
        run = self.followed_run()
        if run is None and self._has_seen_run:
            return Outcome.RUN_ENDED
        if cache.has(key) if run else cache.find(builder, key):
            return Outcome.READY
        codec, size = _plan(cache, builder, key)
        lead = min(1.0, budget.epochs() / 2)
        # The run's workers are a little ahead of its model.
        if run and task.deadline < run.progress + lead / 8:
            return Outcome.SKIPPED
        later = self._window(key, lead if run else None) if builder.video else []
        keys = [key, *cache.missing(builder, key.sample, later)]
        room = budget.make_room(len(keys), size)
        if not run and room < 2:
            # The earlier samples went too far ahead. This one may be twice the mean size.
            room = min(1, budget.make_room(2, size, beyond=key.epoch - budget.job.epoch))
        can_wait = run and task.deadline > run.progress + lead / 2
        if not budget.writable or not (room or run):
            return Outcome.FULL
        if room < (len(keys) if can_wait else 1):
            return None
        with cache.decoding(key.sample):
            if not cache.has(key):
                cache.store(builder, keys, builder.make(keys[:room]), codec)
        return Outcome.READY if cache.has(key) else Outcome.SKIPPED if run else Outcome.FULL

    def _window(self, key: SampleKey, lead: float | None) -> Sequence[int]:
        """The later epochs that a decode for ``key`` should serve too."""
        job, visits, epochs = self.budget.job, self.budget.visits, self.budget.epochs()
        if lead is None or epochs >= (job.end_epoch - job.epoch) * job.share:
            stop = job.epoch + int(epochs / job.share)
            return [epoch for epoch in visits.after(key) if epoch < stop]
        return visits.window(key, mean_window(epochs - lead))


def _plan(cache: SampleCache, builder: ClipBuilder, key: SampleKey) -> tuple[Codec, int]:
    cache.budget.refresh(now=True)
    codec, size = cache.plan(builder, key)
    if not size:
        cache.pack(builder, key, next(builder.make([key])), codec)
    return codec, size or cache.learn_size()


def _fill_proxy(cache: ProxyCache, builder: ClipBuilder, key: SampleKey) -> Outcome:
    if cache.provide(builder):
        return Outcome.READY
    if not builder.obstacle:
        return Outcome.FULL
    next(builder.make([key]))  # Raises if the run would.
    return Outcome.SKIPPED


def _fill_val(cache: SampleCache, builder: ClipBuilder, key: SampleKey) -> Outcome:
    cache.budget.refresh()
    if cache.budget.job.val_bytes and not cache.budget.admits_val(key.sample):
        return Outcome.SKIPPED
    with cache.decoding(key.sample):
        if not cache.find(builder, key):
            cache.make_once(builder, key)
    return Outcome.READY if cache.has(key) else Outcome.SKIPPED
