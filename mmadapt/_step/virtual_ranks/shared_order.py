"""One shuffle of the data set for all virtual ranks, whose stock samplers would each make it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler


def share_order(samplers: Sequence[Any]) -> None:
    """Have the ranks' samplers yield what they would, from one copy. Others stay as they are."""
    first = samplers[0]
    if type(first) not in (DefaultSampler, InfiniteSampler):
        return
    if any(each.seed != first.seed for each in samplers):
        return
    size, shuffle = len(first.dataset), first.shuffle
    if type(first) is InfiniteSampler:
        start = _Pass(size, shuffle, first.seed)
        for sampler in samplers:
            sampler.indices = _every_nth(start, sampler.rank, sampler.world_size)
        return
    order_for = functools.lru_cache(1)(lambda seed: _Pass(size, shuffle, seed).order)
    for sampler in samplers:
        # Batch samplers hold it already, and read its attributes.
        sampler.__class__, sampler.order_for = _SharedDefaultSampler, order_for


class _Pass:
    """One pass over the data. Each leads to the next, and is freed when no rank is still in it."""

    def __init__(self, size: int, shuffle: bool, source: int | torch.Generator) -> None:
        if not isinstance(source, torch.Generator):
            source = torch.Generator().manual_seed(source)
        self._size, self._shuffle, self._generator = size, shuffle, source

    @functools.cached_property
    def order(self) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._size)
        return torch.randperm(self._size, generator=self._generator).numpy()

    @functools.cached_property
    def following(self) -> _Pass:
        return _Pass(len(self.order), self._shuffle, self._generator)


def _every_nth(current: _Pass, position: int, step: int) -> Iterator[int]:
    while True:
        yield from map(int, current.order[position::step])
        position -= len(current.order)
        position, current = position if position >= 0 else position % step, current.following


class _SharedDefaultSampler(DefaultSampler):
    order_for: Callable[[int], np.ndarray]

    def __iter__(self) -> Iterator[int]:
        order = self.order_for(self.seed + self.epoch)
        positions = np.arange(self.rank, self.total_size, self.world_size)
        return map(int, order[positions % len(order)])
