"""A loader that tells its dataset which epoch each index belongs to.

An attribute set on the dataset never reaches persistent workers, so the epoch travels with the
index.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_dist_info
from torch.utils.data import BatchSampler, DataLoader

from mmadapt import _torch


class SampleKey(NamedTuple):
    """One read of a sample. ``repeat`` tells apart reads of the same sample in one epoch."""

    sample: int
    epoch: int
    repeat: int = 0


def samples_like(loader: DataLoader, kind: type) -> bool:
    """Whether the loader's batches are consecutive runs of what a sampler of ``kind`` yields."""
    return (
        type(loader.batch_sampler) is BatchSampler
        and loader.batch_size is not None
        and type(loader.sampler).__iter__ is kind.__iter__  # type: ignore[attr-defined]
    )


def has_known_order(loader: DataLoader) -> bool:
    """Whether the ranks between them go through the dataset once per epoch."""
    return samples_like(loader, DefaultSampler) or samples_like(loader, InfiniteSampler)


def epoch_orders(loader: DataLoader, start: int = 0) -> Iterator[list[int]]:
    """From epoch ``start`` on, the order in which the ranks between them go through the dataset.

    With ``has_known_order``, the sample at position p of the run (with an ``InfiniteSampler``) or
    of its epoch (with a ``DefaultSampler``) goes to rank p modulo the number of ranks.
    """
    size = len(loader.dataset)  # type: ignore[arg-type]
    sampler: Any = copy.copy(getattr(loader.batch_sampler, 'sampler', loader.sampler))
    if has_known_order(loader):
        sampler.rank, sampler.world_size = 0, 1
    if samples_like(loader, InfiniteSampler):
        stream = itertools.islice(sampler._indices_of_rank(), start * size, None)
        while True:
            yield list(itertools.islice(stream, size))
    for epoch in itertools.count(start):
        if hasattr(sampler, 'set_epoch'):
            sampler.set_epoch(epoch)
        yield list(itertools.islice(sampler, size))


class KeyedLoader(_torch.ReindexedLoader):
    """A copy of ``loader`` that indexes ``dataset`` with a ``SampleKey``.

    The epoch is the sampler's own, until ``set_epoch`` gives one. With an ``InfiniteSampler``, each
    iterator starts at the run's first sample, and the epoch is the number of passes so far.
    """

    def __init__(self, loader: DataLoader, dataset: Any) -> None:
        super().__init__(loader, dataset)
        self.indices = _KeyedBatches(loader)
        if samples_like(loader, InfiniteSampler) and hasattr(loader.sampler, 'skip'):
            # onedl-mmengine resumes through this method, and the keys have to move with it.
            sampler: Any = copy.copy(loader.sampler)
            sampler.skip = self.indices.skip
            vars(self).update(sampler=sampler)

    def set_epoch(self, epoch: int) -> None:
        self.indices.epoch = epoch

    def __iter__(self) -> Any:
        self.dataset.before_pass()  # type: ignore[attr-defined]
        return super().__iter__()


class _KeyedBatches:
    def __init__(self, loader: DataLoader) -> None:
        # No reference to the loader itself: a cycle would keep its persistent workers alive.
        self._batches: Any = loader.batch_sampler
        self._size = len(loader.dataset)  # type: ignore[arg-type]
        self._endless = samples_like(loader, InfiniteSampler)
        self._known = has_known_order(loader)
        self._skipped = 0
        self.epoch: int | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def skip(self, num_samples: int) -> None:
        """Make an endless sampler start after this many of the rank's samples."""
        self._skipped = num_samples

    def __iter__(self) -> Iterator[list[SampleKey]]:
        batches, size = self._batches, self._size
        epoch = self.epoch
        if epoch is None:
            epoch = getattr(getattr(batches, 'sampler', None), 'epoch', 0)
        rank, world_size = get_dist_info()
        position = rank + self._skipped * world_size
        if self._endless:
            # The sampler's own generator has been drawn from by every iterator before this one.
            batches = copy.copy(batches)
            indices = self._batches.sampler._indices_of_rank()
            batches.sampler = itertools.islice(indices, self._skipped, None)
        seen: Counter[int] = Counter()
        for batch in batches:
            keys = []
            for index in map(int, batch):
                if self._endless:
                    keys.append(SampleKey(index, position // size))
                elif self._known:
                    # The sampler pads the epoch with further laps, so that ranks come out even.
                    keys.append(SampleKey(index, epoch, position // size))
                else:
                    # Another rank may read this sample too, and must not get the same crop.
                    offset = rank + 1 if world_size > 1 else 0
                    keys.append(SampleKey(index, epoch, seen[index] * world_size + offset))
                    seen[index] += 1
                position += world_size
            yield keys
