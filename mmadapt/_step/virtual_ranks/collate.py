"""Collating a batch so that it comes apart into the batches of its virtual ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch

from mmadapt._engine.loader import CollateWrapper
from mmadapt._step.blocks import map_tensors
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import count_samples, stacks_samples, take


class CollatedPieces(list):
    """Pairs of a number of samples and their batch, where one batch could not be cut again."""


class PieceCollate(CollateWrapper):
    """Puts each virtual rank's samples side by side. Hooks still see one ordinary batch.

    Args:
        collate: The user's function.
        ranks: The virtual ranks, whose samples alternate in what the sampler yields.
        fewest: The fewest samples in a piece. A short last batch has fewer pieces to keep this.
    """

    def __init__(self, collate: Callable[[list], Any], ranks: int, fewest: int) -> None:
        super().__init__(collate)
        self.ranks, self._fewest = ranks, fewest
        self._stacked = stacks_samples(SimpleNamespace(collate_fn=collate))

    def __call__(self, samples: list) -> Any:
        pieces = self.deal(samples)
        if self._stacked is not None:
            batch = self.collate([sample for piece in pieces for sample in piece])
            with suppress(CannotRecoverError):
                if count_samples(batch, self._stacked) == len(samples):
                    self.split(batch)
                    return batch
        return CollatedPieces([len(piece), self.collate(piece)] for piece in pieces)

    def around(self, collate: Callable[[list], Any]) -> PieceCollate:
        """The same dealing, with another function of the user's."""
        return PieceCollate(collate, self.ranks, self._fewest)

    def split(self, batch: Any) -> list[tuple[int, Any]]:
        """The number of samples and the batch of each virtual rank. Nothing is copied."""
        if isinstance(batch, CollatedPieces):
            return [(count, piece) for count, piece in batch]
        count = count_samples(batch, self._stacked)
        sizes = [len(piece) for piece in self.deal(range(count))]
        return [
            (size, take(batch, range(stop - size, stop), count, self._stacked))
            for size, stop in zip(sizes, accumulate(sizes))
        ]

    def deal(self, samples: Any) -> list[Any]:
        """The samples of each piece."""
        pieces = max(min(self.ranks, len(samples) // self._fewest), 1)
        return [samples[first::pieces] for first in range(pieces)]


class SmallerPieces:
    """Deals each piece out again, to the ``parts`` devices that it stands for.

    Args:
        pieces: What cuts the batch into those pieces; ``None`` if it is one.
        parts: The devices in each.
        stacked: See ``stacks_samples``.
    """

    def __init__(
        self, pieces: PieceCollate | SmallerPieces | None, parts: int, stacked: bool | None
    ) -> None:
        self._pieces, self._parts, self._stacked = pieces, parts, stacked

    def split(self, batch: Any) -> list[tuple[int, Any]]:
        stacked = self._stacked
        pieces = (
            self._pieces.split(batch) if self._pieces else [(count_samples(batch, stacked), batch)]
        )
        fewest = min(count for count, _ in pieces)
        # A last batch that no sampler has padded must not leave BatchNorm with a lone sample.
        parts = self._parts if fewest % self._parts == 0 else max(min(self._parts, fewest // 2), 1)
        return [
            (
                len(samples),
                map_tensors(torch.Tensor.contiguous, take(piece, samples, count, stacked)),
            )
            for first in range(parts)
            for count, piece in pieces
            for samples in [range(first, count, parts)]
        ]
