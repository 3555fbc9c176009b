"""A loader that tells its dataset which epoch each index belongs to.

An attribute set on the dataset never reaches persistent workers, so the epoch travels with the
index.
"""

from __future__ import annotations

import copy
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


class KeyedLoader(_torch.ReindexedLoader):
    """A copy of ``loader`` that indexes ``dataset`` with a ``SampleKey``.

    The epoch goes up by one after each complete pass, unless ``set_epoch`` says otherwise.
    """

    def __init__(self, loader: DataLoader, dataset: Any) -> None:
        super().__init__(loader, dataset)
        if samples_like(loader, InfiniteSampler):
            # The loop's first iterator has drawn from the original's generator.
            sampler: Any = copy.copy(loader.sampler)
            sampler.indices = sampler._indices_of_rank()
            batches: Any = copy.copy(loader.batch_sampler)
            batches.sampler = sampler
            vars(self).update(sampler=sampler, batch_sampler=batches)
        self.indices = _KeyedBatches(self)

    def set_epoch(self, epoch: int) -> None:
        self.indices.epoch = epoch

    def __iter__(self) -> Any:
        self.dataset.before_pass()  # type: ignore[attr-defined]
        return super().__iter__()


class _KeyedBatches:
    def __init__(self, loader: KeyedLoader) -> None:
        # No reference to the loader itself: a cycle would keep its persistent workers alive.
        self._batches: Any = loader.batch_sampler
        self._size = len(loader.dataset)  # type: ignore[arg-type]
        self._endless = samples_like(loader, InfiniteSampler)
        self._known = has_known_order(loader)
        self.epoch = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[SampleKey]]:
        epoch, size = self.epoch, self._size
        rank, world_size = get_dist_info()
        position = rank
        seen: Counter[int] = Counter()
        for batch in self._batches:
            keys = []
            for index in map(int, batch):
                if self._endless:
                    keys.append(SampleKey(index, position // size))
                elif self._known:
                    # The sampler pads the epoch with a second lap, so that the ranks come out even.
                    keys.append(SampleKey(index, epoch, position // size))
                else:
                    # Another rank may read this sample too, and must not get the same crop.
                    offset = rank + 1 if world_size > 1 else 0
                    keys.append(SampleKey(index, epoch, seen[index] * world_size + offset))
                    seen[index] += 1
                position += world_size
            yield keys
        self.epoch = epoch + 1
