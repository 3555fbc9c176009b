"""The host memory that a loader's prefetched batches take, and the bounds that follow."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from mmadapt._batch.probe.ranks import on_every_rank
from mmadapt._core.bounds import Cap, lowest
from mmadapt._core.recipe import configured_batch_size, loader_batch_sizes
from mmadapt._engine.loader import final_prefetch_factor, is_stream
from mmadapt._engine.view import RunnerView
from mmadapt._loading.limits import spare_open_files
from mmadapt._loading.parts import count_parts, parts_in_hand
from mmadapt._memory import host
from mmadapt._step.micro_batches import stacks_samples

# Other processes use the host too, and its memory fails without a catchable error.
_HOST_SHARE = 0.8
# The main process holds these for each worker's pipes, and for each part that it has received.
_FILES_PER_WORKER, _FILES_PER_PART = 4, 2
MOST_WORKERS = 32  # Beyond this, the main process cannot take the batches in any faster.


@dataclass(frozen=True)
class Queue:
    """The batches of one loader, at one size.

    Attributes:
        tensor_bytes: What one part has in tensors, which travel through shared memory.
        total_bytes: What it has in all.
        parts: Those of one batch. A worker makes one at a time.
    """

    workers: int
    prefetch_factor: int
    pinned: bool
    tensor_bytes: float
    total_bytes: float
    parts: int = 1

    @property
    def length(self) -> int:
        """The parts that wait in shared memory: prefetched, in use, and just used."""
        each = self.prefetch_factor
        if self.parts > 1:
            each = parts_in_hand(each, self.workers, self.parts)
        return self.workers * each + 2 * self.parts if self.workers else 0

    @property
    def host_bytes(self) -> float:
        """What the loader holds, beside the step's own batch."""
        return (self.length * (2 if self.pinned else 1) + self.workers) * self.total_bytes

    def shortened(self, room: float) -> dict[str, Any]:
        """The loader's options that keep a share ``room`` of the queue."""
        if room >= 1 or not self.length:
            return {}
        workers = min(self.workers, math.floor(room * self.length) - 2 * self.parts)
        if workers < 1:
            return dict(num_workers=0, persistent_workers=False, prefetch_factor=None)
        return dict(num_workers=workers, prefetch_factor=1)

    def under(self, options: dict[str, Any]) -> Queue:
        factor = options.get('prefetch_factor', self.prefetch_factor) or 0
        workers = options.get('num_workers', self.workers)
        return replace(self, workers=workers, prefetch_factor=factor)


@dataclass(frozen=True)
class Room:
    """What a rank has left for its loaders."""

    host_memory: float
    shared_memory: float
    open_files: float

    @classmethod
    def of_rank(cls, step_bytes: float) -> Room:
        """``step_bytes`` is the host memory that the steps will take beside them."""
        share = _HOST_SHARE / host.ranks_on_host()
        memory = share * host.free_bytes() - step_bytes
        return cls(memory, share * host.free_shared_bytes(), _HOST_SHARE * spare_open_files())

    def without(self, queue: Queue, worker_bytes: float) -> Room:
        return Room(
            self.host_memory - queue.host_bytes - queue.workers * worker_bytes,
            self.shared_memory - queue.length * queue.tensor_bytes,
            self.open_files - queue.workers * _FILES_PER_WORKER - queue.length * _FILES_PER_PART,
        )

    def most_workers(self, queue: Queue, worker_bytes: float) -> dict[str, int]:
        """For each of the three, how many workers of such a queue fit."""
        counts = range(1, MOST_WORKERS + 1)
        left = {n: vars(self.without(replace(queue, workers=n), worker_bytes)) for n in counts}
        return {
            name: max((n for n in counts if left[n][name] >= 0), default=0) for name in vars(self)
        }


class TrainingQueues:
    """The queues of a run's training loaders. Call the methods that give bounds on all ranks.

    Args:
        sample_bytes: For each loader, what a sample has in tensors, and what it has in all.
    """

    def __init__(self, run: RunnerView, sample_bytes: Sequence[tuple[float, float]]) -> None:
        self._run, self._recipe, self._sample_bytes = run, run.buildable_recipe, sample_bytes
        self._device_size: int | None = None
        self._options: dict[str, Any] = {}
        # A hook may have to look at the whole data set before it names its prefetch factor.
        self._prefetch_factor = cache(partial(final_prefetch_factor, hooks=run.runner.hooks))

    def at(self, size: int) -> list[Queue]:
        """What each loader holds when the first one's batches have ``size`` samples."""
        queues: list[Queue] = []
        sizes = loader_batch_sizes(self._recipe, size)
        for loader, own, per_sample in zip(self._run.train_loaders, sizes, self._sample_bytes):
            parts = count_parts(own, self._device_size or own)
            factor = self._prefetch_factor(loader, own // parts)
            in_tensors, in_all = (own / parts * each for each in per_sample)
            queue = Queue(loader.num_workers, factor, loader.pin_memory, in_tensors, in_all, parts)
            queues.append(queue.under({} if queues else self._options))
        return queues

    def largest_sizes(self) -> list[Cap]:
        """Bounds on the batch size, up to which the queues fit as they are configured."""
        configured = configured_batch_size(self._recipe)
        return _of_all_ranks(lambda: largest_host_caps(self.at, configured))

    def make_room_for(self, size: int, device_size: int) -> dict[str, Any]:
        """Shorten the queue until it holds batches of ``size``. Returns the loader's new options.

        Args:
            device_size: The samples that a worker will make at a time, if the loader allows.
        """
        if stacks_samples(self._run.loader()) is not None and not is_stream(self._run.loader()):
            self._device_size = device_size
        caps = _of_all_ranks(lambda: host_caps(self.at(size), size))
        room = min((cap.size for cap in caps), default=size) / size
        # On the CPU the step needs its share of the same memory.
        room /= 2 if self._run.device.type == 'cpu' and caps else 1
        self._options = self.at(size)[0].shortened(room)
        return self._options


def _of_all_ranks(find: Callable[[], list[Cap]]) -> list[Cap]:
    return [cap for caps in on_every_rank(find) for cap in caps]


def host_caps(queues: Sequence[Queue], size: int) -> list[Cap]:
    """Bounds on the batch size with queues as long as these, which hold batches of ``size``."""
    if sys.platform != 'linux':
        return []
    shared = sum(queue.length * queue.tensor_bytes for queue in queues) / size
    total = sum(queue.host_bytes + 2 * queue.parts * queue.total_bytes for queue in queues) / size
    share = _HOST_SHARE / host.ranks_on_host()
    caps = [Cap('host_memory', int(share * host.free_bytes() / total))] if total else []
    if shared:
        caps.append(Cap('shared_memory', int(share * host.free_shared_bytes() / shared)))
    return caps


def largest_host_caps(queues_at: Callable[[int], Sequence[Queue]], start: int) -> list[Cap]:
    """The same where a hook gives smaller batches a longer queue, so that the bounds move."""
    caps = host_caps(queues_at(start), start)
    rising = True
    while caps and (size := lowest(caps).size) > 0:
        if queues_at(size)[0].length == queues_at(start)[0].length:
            break
        own = host_caps(queues_at(size), size)
        rising = rising and lowest(own).size > size
        if not rising and lowest(own).size >= size:
            break
        start, caps = size, own
    return caps
