"""A loader whose every batch holds the batches of several ranks of a larger job.

With n virtual ranks in each of w processes, process p stands for the ranks p, p + w, p + 2w, ...
of n * w. Their samples alternate within its batch, as ``DefaultSampler`` deals them anyway.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from types import SimpleNamespace
from typing import Any

import mmengine.dist.utils as dist_utils
from mmengine.dataset import DefaultSampler
from mmengine.dist import get_dist_info
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import with_batch_size
from mmadapt._engine.keyed_loader import has_known_order
from mmadapt._engine.loader import index_sampler, is_stream, rebuild_loader
from mmadapt._engine.patch import Patch
from mmadapt._step.virtual_ranks.shared_order import share_order


def build_loader_of_ranks(
    runner: Runner, spec: Mapping[str, Any], old: DataLoader, ranks: int, size: int, merged: int = 1
) -> DataLoader:
    """Build the loader of ``spec`` for ``ranks`` virtual ranks with ``size`` samples each.

    Each of them holds the batches of ``merged`` of the recipe's devices.
    """
    loader = rebuild_loader(runner, with_batch_size(spec, ranks * size), old)
    rank, world_size = get_dist_info()
    devices = ranks * world_size * merged
    if is_stream(loader):  # A stream has no sampler, and its batches are dealt out.
        return loader
    if ranks == 1 or has_known_order(loader):
        if devices > world_size:
            _pad_for(devices, index_sampler(loader))
        return loader
    if 'sampler' not in spec:  # A built sampler is one rank's, so its batches are dealt out.
        return loader

    def build_parts(count: int) -> list[DataLoader]:
        parts = []
        for turn in range(count):
            with as_rank(rank + turn * world_size, ranks * world_size):
                parts.append(rebuild_loader(runner, with_batch_size(spec, size), old))
            _pad_for(devices, index_sampler(parts[-1]))
        return parts

    _check_that_ranks_differ(build_parts(2))
    parts = build_parts(ranks)
    share_order([*map(index_sampler, parts)])
    batches = _InterleavedBatches([part.batch_sampler for part in parts])
    # A DataLoader refuses a new sampler once it is built.
    vars(loader).update(batch_sampler=batches, sampler=batches.sampler, batch_size=None)
    return loader


def _pad_for(devices: int, sampler: Any) -> None:
    """Repeat as many samples as the recipe's samplers do to give its devices equal shares."""
    if getattr(type(sampler), '__iter__', None) is DefaultSampler.__iter__ and sampler.round_up:
        sampler.total_size = math.ceil(len(sampler.dataset) / devices) * devices
        sampler.num_samples = sampler.total_size // sampler.world_size


@contextmanager
def as_rank(rank: int, world_size: int) -> Iterator[None]:
    """Have mmengine's functions, however they were imported, describe a rank of another job."""
    job = SimpleNamespace(get_rank=lambda _: rank, get_world_size=lambda _: world_size)
    with (
        Patch(dist_utils, 'is_distributed', lambda: True),
        Patch(dist_utils, 'get_default_group', lambda: None),
        Patch(dist_utils, 'torch_dist', job),
    ):
        yield


def _check_that_ranks_differ(parts: Sequence[DataLoader]) -> None:
    samplers = [index_sampler(part) for part in parts]
    if getattr(samplers[1], 'rank', None) != getattr(samplers[0], 'rank', None):
        return
    first, second = (list(islice(sampler, 32)) for sampler in samplers)
    if first == second:
        raise AdaptError(
            f'{type(samplers[0]).__name__} gives every rank the same samples, so it cannot stand '
            "for the recipe's devices. Have it split the data by mmengine.dist.get_dist_info(), "
            "or use mode='safe'."
        )


class _InterleavedBatches:
    """Takes one batch from each rank's own batch sampler, and alternates their samples."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self.batch_size = sum(getattr(part, 'batch_size', 1) for part in parts)
        self.drop_last = getattr(parts[0], 'drop_last', False)
        self.sampler = _Samplers([part.sampler for part in parts])

    def __len__(self) -> int:
        return min(map(len, self._parts))

    def __iter__(self) -> Iterator[list[Any]]:
        # Each runs to its end, where AspectRatioBatchSampler empties its buckets.
        for batches in zip_longest(*self._parts):
            if None in batches:
                continue
            # Longer ones first, so that cutting by stride finds each again.
            columns = zip_longest(*sorted(batches, key=len, reverse=True))
            yield [index for index in chain.from_iterable(columns) if index is not None]


class _Samplers:
    """The virtual ranks' samplers, as the loop and the hooks expect to find one."""

    def __init__(self, samplers: Sequence[Any]) -> None:
        self._samplers = samplers

    def __len__(self) -> int:
        return sum(map(len, self._samplers))

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(zip(*self._samplers))

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._samplers:
            if hasattr(sampler, 'set_epoch'):
                sampler.set_epoch(epoch)
