"""Composing the heaviest batch that a run is likely to meet.

A batch of only the heaviest samples would never be drawn, and would waste memory. So the batch
holds the single heaviest, the tallest and the widest sample, and the rest are as heavy as in the
heaviest of all the random batches that the run will draw.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from mmadapt._batch.samples import Sample, SampleFile
from mmadapt._engine.annotations import (
    HEIGHT,
    INSTANCES,
    WIDTH,
    scan_annotations,
)
from mmadapt._engine.config import class_names
from mmadapt._engine.datasets import scratch_copy, switched_copies
from mmadapt._engine.largest_scale import pin_transforms
from mmadapt._engine.loader import index_sampler, is_endless

_PLAIN_DRAWS = 8
_DRAWS_OF_HEAVIEST = 3
_DRAWS_OF_VARYING_SHAPES = 32


def heaviest_draw(instances: np.ndarray, batch_size: int, batches: float) -> np.ndarray:
    """The instance counts, descending, in the heaviest of ``batches`` random batches.

    By large-deviation theory, that batch looks like a draw from the data set with sample i made
    ``exp(tilt * instances[i])`` times as likely. The tilt is the one at which such a batch turns
    up once in the run: ``batch_size * KL(tilted, uniform) = log(batches)``.
    """
    counts = np.bincount(instances)
    levels = np.flatnonzero(counts)[::-1]
    counts = counts[levels]
    budget = math.log(max(batches, 1)) / batch_size
    low, high = 0.0, 20.0
    for _ in range(40):
        tilt = (low + high) / 2
        exponents = tilt * (levels - levels[0])
        weights = counts * np.exp(exponents)
        shares = weights / weights.sum()
        divergence = shares @ exponents - math.log(weights.sum() / counts.sum())
        low, high = (tilt, high) if divergence < budget else (low, tilt)
    places = np.arange(batch_size)
    drawn = np.searchsorted(np.cumsum(shares), (places + 0.5) / batch_size)
    # No sample comes twice, so the n-th heaviest of the batch is at most that of the data set.
    possible = np.searchsorted(np.cumsum(counts), places, side='right')
    return levels[np.minimum(np.maximum(drawn, possible), len(levels) - 1)]


@dataclass
class _Pool:
    """Loaded samples that stand for a part of a data set, under one pipeline."""

    instances: np.ndarray  # as annotated, for each sample of the part
    by_instances: dict[int, list[Sample]]
    extremes: list[Sample]

    def compose(self, size: int, batches: float) -> list[list[Sample]]:
        if size < len(self.extremes):
            return [list(batch) for batch in combinations(self.extremes, size)]
        batch = list(self.extremes)
        wanted = heaviest_draw(self.instances, size, batches)[1 : 1 + size - len(batch)]
        for place, count in enumerate(wanted):
            alike = self.by_instances[min(self.by_instances, key=lambda n: abs(n - count))]
            batch.append(alike[place % len(alike)])
        return [batch]

    def measures(self) -> list[int]:
        names = ('instances', 'height', 'width')
        return [max(getattr(sample, name) for sample in self.extremes) for name in names]


class HeaviestBatches:
    """The heaviest batches of one loader, at any size.

    Args:
        loader: A spare loader over the run's data set, whose sampler may be used up.
        hooks: The Runner's hooks, some of which switch to another pipeline later.
        run_samples: The samples that all ranks will read in the whole run.
        sample_file: Where the loaded samples are kept.
    """

    def __init__(
        self, loader: DataLoader, hooks: list[Any], run_samples: int, sample_file: SampleFile
    ) -> None:
        self._loader, self._run_samples, self._samples = loader, run_samples, sample_file
        self._loaded: list[Sample] = []
        sampler = index_sampler(loader)
        self._source_shares = getattr(sampler, 'num_per_source', [1])
        # One pool per source, for each pipeline and each orientation that is batched apart.
        self._variants: list[list[_Pool]] = []
        first = list(islice(sampler, _PLAIN_DRAWS))
        if not isinstance(first[0], (int, np.integer)):
            # The annotations cannot be matched to indices such as (video, frame).
            samples = self._load_with_largest_scale(scratch_copy(loader.dataset), first)
            self._variants.append([_Pool(np.zeros(1, int), {0: samples}, _extremes(samples))])
            return
        table = scan_annotations(loader.dataset)
        for dataset in (scratch_copy(loader.dataset), *switched_copies(loader.dataset, hooks)):
            for sources in _batchable_parts(loader, table):
                pools = [self._fill_pool(scratch_copy(dataset), table, part) for part in sources]
                if not any(_covers(known, pools) for known in self._variants):
                    self._variants = [v for v in self._variants if not _covers(pools, v)] + [pools]

    @property
    def sample_bytes(self) -> tuple[float, float]:
        """A typical sample's bytes in tensors, and in all."""
        return (
            statistics.median(sample.tensor_bytes for sample in self._loaded),
            statistics.median(sample.total_bytes for sample in self._loaded),
        )

    @property
    def vary(self) -> bool:
        """Whether samples differ in shape or in instances, and so steps in what they allocate."""
        return len({(each.height, each.width, each.instances) for each in self._loaded}) > 1

    def batches(self, size: int) -> list[list[Sample]]:
        """The batches to try at one size. There are several where no one batch is the heaviest."""
        batches = []
        for pools in self._variants:
            counts = [max(size * n // sum(self._source_shares), 1) for n in self._source_shares]
            choices = [pool.compose(n, self._run_samples / size) for pool, n in zip(pools, counts)]
            for turn in range(max(map(len, choices))):
                batches.append([s for own in choices for s in own[turn % len(own)]])
        return batches

    def collate(self, batch: Sequence[Sample]) -> Any:
        return self._samples.collate(batch, self._loader)

    def _load(self, dataset: Any, indices: Sequence[Any]) -> list[Sample]:
        samples = self._samples.load(dataset, indices, self._loader)
        self._loaded += samples
        return samples

    def _load_with_largest_scale(self, dataset: Any, indices: Sequence[Any]) -> list[Sample]:
        pin_transforms(dataset)
        return self._load(dataset, indices)

    def _fill_pool(self, dataset: Any, table: np.ndarray, part: np.ndarray) -> _Pool:
        instances = table[part, INSTANCES]
        ranked = part[np.argsort(-instances, kind='stable')]
        # The tail matters most: ranks 0, 1, 3, 7, ..., and a few from the bulk.
        ranks = (
            {2**power - 1 for power in range(len(part).bit_length())} if instances.any() else set()
        )
        ranks |= set(np.linspace(0, len(part) - 1, _PLAIN_DRAWS).astype(int))
        heaviest = [int(ranked[0])] * _DRAWS_OF_HEAVIEST if instances.any() else []
        largest = _largest_annotated(table, part)
        indices = [int(ranked[rank]) for rank in sorted(ranks)] + largest

        # A crop after the largest resize shows fewer instances, so the plain pipeline runs too.
        unpinned = scratch_copy(dataset)
        pinned = pin_transforms(dataset)
        samples = self._load(dataset, indices + heaviest)
        if pinned and heaviest:
            samples += self._load(unpinned, heaviest)
        if len({(sample.height, sample.width) for sample in samples}) > 1:
            # Random crops and branches cannot be pinned, and only more draws find their extremes.
            again = np.resize(largest + indices[::-1], _DRAWS_OF_VARYING_SHAPES)
            samples += self._load(dataset, again.tolist())

        by_instances: dict[int, list[Sample]] = {}
        for sample in samples:
            by_instances.setdefault(int(table[sample.index, INSTANCES]), []).append(sample)
        return _Pool(instances, by_instances, _extremes(samples))


def _extremes(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with the most instances, rows and columns. Padding takes the last two."""
    chosen = [max(samples, key=lambda s: (s.instances, s.height * s.width, s.total_bytes))]
    for key in (lambda s: (s.height, s.width), lambda s: (s.width, s.height)):
        extreme = max(samples, key=key)
        if all(key(extreme)[0] > key(sample)[0] for sample in chosen):
            chosen.append(extreme)
    return chosen


def _covers(pools: Sequence[_Pool], others: Sequence[_Pool]) -> bool:
    return all(
        mine >= theirs
        for pool, other in zip(pools, others)
        for mine, theirs in zip(pool.measures(), other.measures())
    )


def _largest_annotated(table: np.ndarray, part: np.ndarray) -> list[int]:
    """The samples that can come out largest, whether or not a resize keeps their proportions."""
    width, height = (table[part, column].astype(float) for column in (WIDTH, HEIGHT))
    if not width.any():
        return []
    aspect = np.log(np.maximum(width, 1) / np.maximum(height, 1))
    scores = (width * height, width, height, aspect, -aspect, -abs(aspect))
    return list(dict.fromkeys(int(part[np.argmax(score)]) for score in scores))


def _batchable_parts(loader: DataLoader, table: np.ndarray) -> list[list[np.ndarray]]:
    """The sets of indices that can share a batch, each split by the source that they come from."""
    sampler = index_sampler(loader)
    ends = sampler.cumulative_sizes[1:-1] if hasattr(sampler, 'num_per_source') else []
    sources = np.split(np.arange(len(table)), ends)
    names = class_names(type(sampler)) + class_names(type(loader.batch_sampler))
    # At the end of each epoch, AspectRatioBatchSampler puts both orientations into one batch.
    by_orientation = {'AspectRatioBatchSampler', 'GroupMultiSourceSampler'} & set(names)
    if not (by_orientation and is_endless(loader)):
        return [sources]
    portrait = table[:, WIDTH] < table[:, HEIGHT]
    groups = ([part[portrait[part] == side] for part in sources] for side in (False, True))
    return [group for group in groups if all(len(part) for part in group)] or [sources]


def largest_validation_batch(loader: DataLoader, sample_file: SampleFile) -> list[list[Sample]]:
    """Batches of the validation samples that are largest before the pipeline, and after it."""
    dataset: Any = loader.dataset
    table = scan_annotations(dataset, read_headers=True)
    indices = _largest_annotated(table, np.arange(len(table))) or [0]
    samples = sample_file.load(scratch_copy(dataset), indices, loader)
    size = min(getattr(loader.batch_sampler, 'batch_size', 1), len(dataset))
    largest = dict.fromkeys([samples[0], max(samples, key=lambda s: s.height * s.width)])
    padded = list(dict.fromkeys([*largest, *_extremes(samples)]))
    if size < len(padded):
        return [[sample] * size for sample in largest]
    return [padded + [padded[-1]] * (size - len(padded))]
