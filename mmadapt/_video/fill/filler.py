"""Making a run's records in the order in which it will read them, before it or beside it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from mmengine.dataset import InfiniteSampler
from torch.utils.data import DataLoader, Dataset

from mmadapt._engine.keyed_loader import SampleKey, samples_like
from mmadapt._video.cache import SampleCache
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.policy.windows import mean_window, window_length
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
            collate_fn=_unchanged,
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
        # Validation has the first claim on space, but a run that is under way cannot wait for it.
        val_epoch = min(job.first_epoch + 1, job.end_epoch - 1) if self.followed_run() else None
        for epoch, order in self._orders():
            if self.val and epoch == (job.first_epoch if val_epoch is None else val_epoch):
                yield from (
                    Task(SampleKey(at, 0), epoch, True) for at in range(self.val.namespace.size)
                )
            for position, sample in enumerate(order):
                yield Task(SampleKey(sample, epoch), epoch + position / size)

    def _orders(self) -> Iterator[tuple[int, list[int]]]:
        """Each epoch's samples, in the order in which the ranks between them read them."""
        job, size, loader = self.budget.job, self.train.namespace.size, self._loader
        sampler: Any = getattr(loader.batch_sampler, 'sampler', loader.sampler)
        endless = samples_like(loader, InfiniteSampler)
        stream = itertools.islice(sampler, job.first_epoch * size, None) if endless else iter(())
        for epoch in itertools.count(job.first_epoch):
            if epoch >= job.end_epoch:
                return
            if hasattr(sampler, 'set_epoch'):
                sampler.set_epoch(epoch)
            order = itertools.islice(stream if endless else sampler, size)
            yield epoch, list(dict.fromkeys(map(int, order)))

    def __getitem__(self, task: Task) -> tuple[Task, Outcome]:
        cache = self.val if task.for_val and self.val else self.train
        builder = cache.namespace.builder(task.key)
        if builder is None or not builder.split.storable:
            return task, Outcome.SKIPPED
        self._learn_sizes()
        # Validation's share depends on what training needs.
        unknown = task.for_val and not self.budget.job.epoch_bytes
        if unknown and (first := self.train.namespace.builder(SampleKey(0, 0))):
            with first.naming_the_file():
                _record_bytes(self.train, first, SampleKey(0, 0))
        with builder.naming_the_file():
            if task.for_val:
                return task, _fill_val(cache, builder, task.key)
            while (outcome := self._try_to_fill(task, builder)) is None:
                time.sleep(_POLL_SECONDS)
        return task, outcome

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
        size = _record_bytes(cache, builder, key)
        budget.refresh(now=True)
        lead = min(1.0, budget.epochs() / 2)
        # The run's workers are a little ahead of its model.
        if run and task.deadline < run.progress + lead / 8:
            return Outcome.SKIPPED
        stop = self._window_end(key, lead if run else None) if builder.video else key.epoch + 1
        keys = [key, *cache.missing_after(builder, key, stop)]
        room = budget.make_room(len(keys), size)
        if not run and room < 2:
            # The earlier samples went too far ahead. This one may be twice the mean size.
            room = min(1, budget.make_room(2, size, beyond=key.epoch - budget.job.epoch))
        can_wait = run and task.deadline > run.progress + lead / 2
        if not budget.writable or not (room or run):
            return Outcome.FULL
        if room < (len(keys) if can_wait else 1):
            return None
        with cache.decoding(key):
            if not cache.has(key):
                for coming, buffer in zip(keys, cache.make(builder, keys[:room])):
                    if not budget.add(cache.address(coming), buffer):
                        break
        return Outcome.READY if cache.has(key) else Outcome.SKIPPED if run else Outcome.FULL

    def _window_end(self, key: SampleKey, lead: float | None) -> int:
        job, epochs = self.budget.job, self.budget.epochs()
        if lead is None or epochs >= job.end_epoch - job.epoch:
            return min(job.end_epoch, job.epoch + int(epochs))
        cold = key.epoch == job.first_epoch
        length = window_length(key.sample, key.epoch, mean_window(epochs - lead), cold=cold)
        return min(job.end_epoch, key.epoch + length)


def _record_bytes(cache: SampleCache, builder: ClipBuilder, key: SampleKey) -> int:
    if size := cache.learn_size(builder, key):
        return size
    next(cache.make(builder, [key]))
    return cache.learn_size()


def _fill_val(cache: SampleCache, builder: ClipBuilder, key: SampleKey) -> Outcome:
    cache.budget.refresh()
    if cache.budget.job.val_bytes and not cache.budget.admits_val(key.sample):
        return Outcome.SKIPPED
    with cache.decoding(key):
        if not cache.find(builder, key):
            cache.make_once(builder, key)
    return Outcome.READY if cache.has(key) else Outcome.SKIPPED


def _unchanged(result: Any) -> Any:
    return result
