"""Composing the heaviest batch that a run is likely to meet.

A batch of only the heaviest samples would never be drawn, and would waste memory. So the batch
holds the single heaviest, the tallest and the widest sample, and the rest are as heavy as in the
heaviest of all the random batches that the run will draw.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from logging import Logger
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from mmadapt._batch.probe.annotations import (
    HEIGHT,
    INSTANCES,
    WIDTH,
    scan_annotations,
)
from mmadapt._batch.probe.largest_scale import pinned_transforms
from mmadapt._batch.probe.samples import Sample, SampleFile, SampleReader
from mmadapt._core.errors import AdaptError
from mmadapt._engine.config import class_names
from mmadapt._engine.datasets import pipeline_switches
from mmadapt._engine.isolation import Reading, isolated
from mmadapt._engine.loader import batch_size_of, index_sampler, is_endless, is_stream
from mmadapt._engine.view import RunnerView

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
        run: Its hooks may switch to another pipeline later.
        run_samples: The samples that all ranks will read in the whole run.
        sample_file: Where the loaded samples are kept.
    """

    def __init__(
        self, loader: DataLoader, run: RunnerView, run_samples: int, sample_file: SampleFile
    ) -> None:
        self.loader, self._run_samples, self._samples = loader, run_samples, sample_file
        self._source_shares = getattr(index_sampler(loader), 'num_per_source', [1])
        self._loaded: list[Sample] = []
        # One pool per source, for each pipeline and each orientation that is batched apart.
        self._variants: list[list[_Pool]] = []
        table = self._add_pipeline(run, None, None)
        for name, switch in pipeline_switches(run.runner.hooks, run.runner.max_epochs):
            try:
                self._add_pipeline(run, table, switch)
            except AdaptError as error:
                run.logger.warning(
                    f'The pipeline that {name} turns on later was not probed, and the run is '
                    f'likely to fail there. {error}'
                )

    def _add_pipeline(
        self, run: RunnerView, table: np.ndarray | None, switch: Callable[[Any], None] | None
    ) -> np.ndarray | None:
        """Load its pools. Returns the table of annotations, which need not be read twice."""

        def work(reading: Reading) -> tuple[list[list[_Pool]], np.ndarray | None, list[Sample]]:
            if switch:
                switch(self.loader.dataset)
            reader = SampleReader(self.loader.dataset, self._samples, reading)
            return (*_load_variants(self.loader, reader, table), reader.loaded)

        variants, found, loaded = isolated(work, self.loader, run.logger)
        self._loaded += loaded
        for pools in variants:
            if not any(_covers(known, pools) for known in self._variants):
                self._variants = [v for v in self._variants if not _covers(pools, v)] + [pools]
        return found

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

    def lightest(self) -> Sample:
        """The sample with the fewest instances that may share a batch with the first batch's."""
        by_instances = self._variants[0][-1].by_instances
        return by_instances[min(by_instances)][0]

    def collate(self, batch: Sequence[Sample]) -> Any:
        return self._samples.collate(batch, self.loader)


def _load_variants(
    loader: DataLoader, reader: SampleReader, table: np.ndarray | None
) -> tuple[list[list[_Pool]], np.ndarray | None]:
    first = [] if is_stream(loader) else list(islice(index_sampler(loader), _PLAIN_DRAWS))
    if first and isinstance(first[0], (int, np.integer)):
        table = scan_annotations(loader.dataset) if table is None else table
        parts = _batchable_parts(loader, table)
        return [[_fill_pool(reader, table, part) for part in sources] for sources in parts], table
    # No annotations can be matched to a stream, or to indices such as (video, frame).
    with pinned_transforms(loader.dataset):
        samples = reader.load(first) if first else reader.first(_DRAWS_OF_VARYING_SHAPES)
    if not samples:
        raise AdaptError('it is empty')
    return [[_Pool(np.zeros(1, int), {0: samples}, _extremes(samples))]], None


def _fill_pool(reader: SampleReader, table: np.ndarray, part: np.ndarray) -> _Pool:
    instances = table[part, INSTANCES]
    ranked = part[np.argsort(-instances, kind='stable')]
    # The tail matters most: ranks 0, 1, 3, 7, ..., and a few from the bulk.
    ranks = {2**power - 1 for power in range(len(part).bit_length())} if instances.any() else set()
    ranks |= set(np.linspace(0, len(part) - 1, _PLAIN_DRAWS).astype(int))
    heaviest = [int(ranked[0])] * _DRAWS_OF_HEAVIEST if instances.any() else []
    largest = _largest_annotated(table, part)
    indices = [int(ranked[rank]) for rank in sorted(ranks)] + largest

    with pinned_transforms(reader.dataset) as pinned:
        samples = reader.load(indices + heaviest)
    if pinned:
        # A crop after the largest resize shows fewer instances, so the plain pipeline runs too.
        samples += reader.load(heaviest)
    if len({(sample.height, sample.width) for sample in samples}) > 1:
        # Random crops and branches cannot be pinned, and only more draws find their extremes.
        again = np.resize(largest + indices[::-1], _DRAWS_OF_VARYING_SHAPES)
        with pinned_transforms(reader.dataset):
            samples += reader.load(again.tolist())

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


def largest_validation_batch(
    loader: DataLoader, sample_file: SampleFile, logger: Logger
) -> list[list[Sample]]:
    """Batches of the validation samples that are largest before the pipeline, and after it."""

    def work(reading: Reading) -> list[Sample]:
        reader = SampleReader(loader.dataset, sample_file, reading)
        if is_stream(loader):
            return reader.first(_PLAIN_DRAWS)
        table = scan_annotations(loader.dataset, read_headers=True)
        return reader.load(_largest_annotated(table, np.arange(len(table))) or [0])

    samples = isolated(work, loader, logger)
    size = min(batch_size_of(loader) or 1, len(loader.dataset))  # type: ignore[arg-type]
    largest = dict.fromkeys([samples[0], max(samples, key=lambda s: s.height * s.width)])
    padded = list(dict.fromkeys([*largest, *_extremes(samples)]))
    if size < len(padded):
        return [[sample] * size for sample in largest]
    return [padded + [padded[-1]] * (size - len(padded))]
