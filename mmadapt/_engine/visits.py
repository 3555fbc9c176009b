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


class Visit(NamedTuple):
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


class VisitLoader(DataLoader):
    """A copy of ``loader`` that indexes ``dataset`` with a ``Visit``.

    The epoch goes up by one after each complete pass, unless ``set_epoch`` says otherwise.
    """

    def __init__(self, loader: DataLoader, dataset: Any) -> None:
        # Copying the attributes keeps every option, in every version of torch.
        vars(self).update(vars(loader), dataset=dataset, _iterator=None)
        if samples_like(loader, InfiniteSampler):
            # The loop's first iterator has drawn from the original's generator.
            sampler: Any = copy.copy(loader.sampler)
            sampler.indices = sampler._indices_of_rank()
            batches: Any = copy.copy(loader.batch_sampler)
            batches.sampler = sampler
            vars(self).update(sampler=sampler, batch_sampler=batches)
        self._visits = _VisitBatches(self)

    def set_epoch(self, epoch: int) -> None:
        self._visits.epoch = epoch

    def __iter__(self) -> Any:
        self.dataset.before_pass()  # type: ignore[attr-defined]
        return super().__iter__()

    @property
    def _index_sampler(self) -> _VisitBatches:
        return self._visits


class _VisitBatches:
    def __init__(self, loader: VisitLoader) -> None:
        # No reference to the loader itself: a cycle would keep its persistent workers alive.
        self._batches: Any = loader.batch_sampler
        self._size = len(loader.dataset)  # type: ignore[arg-type]
        self._endless = samples_like(loader, InfiniteSampler)
        self._known = has_known_order(loader)
        self.epoch = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Visit]]:
        epoch, size = self.epoch, self._size
        rank, world_size = get_dist_info()
        position = rank
        seen: Counter[int] = Counter()
        for batch in self._batches:
            visits = []
            for index in map(int, batch):
                if self._endless:
                    visits.append(Visit(index, position // size))
                elif self._known:
                    # The sampler pads the epoch with a second lap, so that the ranks come out even.
                    visits.append(Visit(index, epoch, position // size))
                else:
                    # Another rank may read this sample too, and must not get the same crop.
                    offset = rank + 1 if world_size > 1 else 0
                    visits.append(Visit(index, epoch, seen[index] * world_size + offset))
                    seen[index] += 1
                position += world_size
            yield visits
        self.epoch = epoch + 1
