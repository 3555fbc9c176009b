"""Workers that each make a part of a batch, so that a large batch costs them what a small one does.

The first batch then comes as soon as on one of the recipe's devices, and the queue holds little
more than one batch, however many workers there are.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from mmadapt import _torch
from mmadapt._engine.loader import batch_size_of, is_indexed
from mmadapt._loading.transfer import SharedMemoryCollate, share_batches
from mmadapt._step.micro_batches import stacks_samples
from mmadapt._step.virtual_ranks.collate import CollatedPieces, PieceCollate

# Each part that is in use holds two open files.
MOST_PARTS = 32


def count_parts(batch_size: int, device_size: int) -> int:
    return min(max(batch_size // device_size, 1), MOST_PARTS)


def parts_in_hand(prefetch_factor: int, workers: int, parts: int) -> int:
    """For each worker. Together they hold a whole batch, or they would idle during a step."""
    if prefetch_factor == 1 or not workers:  # Memory is short.
        return prefetch_factor
    return max(prefetch_factor, math.ceil(parts / workers) + 1)


def load_in_parts(loader: DataLoader, device_size: int) -> None:
    """From its next iterator on, a worker makes ``device_size`` samples of a batch at a time."""
    share_batches(loader)
    size = batch_size_of(loader) or 0
    if not is_indexed(loader) or size < 2 * device_size or not getattr(loader, 'in_order', True):
        return
    part_size = math.ceil(size / count_parts(size, device_size))
    vars(loader).update(iterator_class=_PartsIterator, part_size=part_size)
    if type(loader) is DataLoader:
        loader.__class__ = _torch.LoaderWithOwnIterator


class _PartsIterator(_MultiProcessingDataLoaderIter):
    """To its sampler and its caller, it is torch's own iterator over whole batches."""

    def __init__(self, loader: Any) -> None:
        sending = collate = loader.collate_fn
        while isinstance(collate, SharedMemoryCollate):
            collate = collate.collate
        self._way = way = _way_for(loader, collate)
        size = batch_size_of(loader) or 1
        factor = parts_in_hand(loader.prefetch_factor, loader.num_workers, way.count(size))
        in_worker = way.in_worker if sending is collate else sending.around(way.in_worker)
        for_workers = copy.copy(loader)
        vars(for_workers).update(collate_fn=in_worker, prefetch_factor=factor, _iterator=None)
        super().__init__(for_workers)

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        self._unsent: deque[Sequence[Any]] = deque()
        self._sizes: deque[list[int]] = deque()  # those of the parts, for each batch under way
        self._left_over = self.batches_drawn = 0
        super()._reset(loader, first_iter)

    def _next_index(self) -> Any:
        if not self._unsent:
            self._unsent.extend(self._way.cut(list(super()._next_index())))
            self._sizes.append([*map(len, self._unsent)])
            self.batches_drawn += 1
        return self._unsent.popleft()

    def _next_data(self) -> Any:
        while self._left_over:  # of a batch that has failed
            self._next_part()
        if not self._sizes:
            return super()._next_data()  # It stops the workers, and the iteration.
        sizes = self._sizes.popleft()
        self._left_over = len(sizes)
        parts = [self._next_part() for _ in sizes]
        with _StackPinned() if self._pin_memory else nullcontext():
            return self._way.join(parts, sizes)

    def _next_part(self) -> Any:
        self._left_over -= 1
        return super()._next_data()


class _Whole:
    """For a collate function that may need all samples of the batch."""

    def __init__(self, collate: Any) -> None:
        self._collate = self.in_worker = collate

    def cut(self, indices: list[Any]) -> list[Any]:
        return [indices]

    def count(self, size: int) -> int:
        return len(self.cut([*range(size)]))

    def join(self, parts: list[Any], sizes: list[int]) -> Any:
        return parts[0]


class _ByPiece(_Whole):
    """For one that is called for each piece anyway."""

    def __init__(self, collate: PieceCollate) -> None:
        self._collate, self.in_worker = collate, collate.collate

    def cut(self, indices: list[Any]) -> list[Any]:
        return self._collate.deal(indices)

    def join(self, parts: list[Any], sizes: list[int]) -> Any:
        return CollatedPieces(map(list, zip(sizes, parts)))


class _BySample(_Whole):
    """The stock functions only list or stack the samples, which the main process can do."""

    def __init__(self, collate: Callable[[list], Any], size: int, stacks: bool) -> None:
        self._collate, self._size = collate, size
        self.in_worker = _Unpinned if stacks else list

    def cut(self, indices: list[Any]) -> list[Any]:
        return [indices[at : at + self._size] for at in range(0, len(indices), self._size)]

    def join(self, parts: list[Any], sizes: list[int]) -> Any:
        return self._collate([*chain.from_iterable(parts)])


def _way_for(loader: Any, collate: Any) -> _Whole:
    if (stacks := stacks_samples(loader)) is not None:
        return _BySample(collate, loader.part_size, stacks)
    if isinstance(collate, PieceCollate) and collate.ranks <= MOST_PARTS:
        return _ByPiece(collate)
    return _Whole(collate)


class _Unpinned:
    """Samples that torch's pinning thread passes over. They are pinned as they are stacked."""

    def __init__(self, samples: list) -> None:
        self._samples = samples

    def __iter__(self) -> Any:
        return iter(self._samples)


class _StackPinned(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.stack and len({each.dtype for each in args[0]}) == 1:
            shape, dtype = (len(args[0]), *args[0][0].shape), args[0][0].dtype
            kwargs = {**(kwargs or {}), 'out': torch.empty(shape, dtype=dtype, pin_memory=True)}
        return func(*args, **(kwargs or {}))
