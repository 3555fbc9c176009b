"""Timing what the run will mostly do. The trials take its heaviest batches, which are slower."""

from __future__ import annotations

import pickle
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from mmadapt._batch.probe.samples import Sample, SampleFile, SampleReader
from mmadapt._batch.probe.sandbox import BatchMaker, Sandbox
from mmadapt._core.errors import AdaptError
from mmadapt._core.pace import Cost
from mmadapt._core.plan import StepPlan
from mmadapt._engine.isolation import Reading, isolated
from mmadapt._engine.loader import batch_size_of, is_stream
from mmadapt._engine.view import RunnerView
from mmadapt._memory import host

_FEWEST_SAMPLES, _MOST_SAMPLES, _KEPT_SAMPLES = 4, 48, 16
_SECONDS, _PATIENCE_SECONDS = 3, 60
# Of a run's samples or steps. A short run is not worth a long measurement.
_SHARE_OF_THE_RUN = 0.1
# The first of them warms the allocator up, and does not count.
_STEPS = 4


@dataclass(frozen=True)
class Loading:
    """What reading samples took in a process like one of the loader's workers.

    Attributes:
        samples: The last of them, in the sampler's order.
        worker_bytes: The memory that the process had come to hold for itself.
    """

    cost: Cost
    samples: list[Sample]
    worker_bytes: int


class Timer:
    """Measures this rank alone, inside ``trials_for``. ``None`` means that it could not."""

    def __init__(self, run: RunnerView, sandbox: Sandbox, file: SampleFile, limit: int) -> None:
        self._run, self._sandbox, self._file, self._limit = run, sandbox, file, limit

    def loading(self, loader: DataLoader, run_samples: float) -> Loading | None:
        most = min(max(_SHARE_OF_THE_RUN * run_samples, _FEWEST_SAMPLES), _MOST_SAMPLES)
        work = partial(_read, loader, self._file, int(most))
        try:
            return isolated(work, loader, self._run.logger, _PATIENCE_SECONDS)
        except AdaptError as error:  # The run itself deals with a sample that hangs or crashes.
            self._run.logger.warning(f'The loader could not be timed. {error}')
            return None

    def training(
        self, loading: Loading, size: int, plan: StepPlan, pieces: int, first_pass: bool
    ) -> Cost | None:
        if _SHARE_OF_THE_RUN * self._run.runner.max_iters * pieces < _STEPS:
            return None
        batches = self._batches(self._run.loader(), loading, size)
        found = self._sandbox.time_training(batches, self._limit, plan)
        if found.peak_bytes is None:
            return None
        seconds = found.iteration_seconds(pieces, first_pass) / (size * pieces)
        return Cost(seconds, seconds * found.busy_cores)

    def validation(self, loading: Loading) -> Cost | None:
        loader = self._run.loader('val')
        size = batch_size_of(loader) or 1
        size = size if is_stream(loader) else min(size, len(loader.dataset))  # type: ignore[arg-type]
        batches = self._batches(loader, loading, size)[:2]
        with suppress(Exception):  # It may need a hook that real validation runs first.
            found = self._sandbox.validate(batches, self._limit, is_largest=False)
            if found.peak_bytes is not None:
                return Cost(found.step_seconds, found.step_cpu_seconds).times(1 / size)
        return None

    def _batches(self, loader: DataLoader, loading: Loading, size: int) -> list[BatchMaker]:
        samples = cycle(loading.samples)
        return [
            partial(self._file.collate, [*islice(samples, size)], loader) for _ in range(_STEPS)
        ]


def _read(loader: DataLoader, file: SampleFile, most: int, reading: Reading) -> Loading | None:
    costs: list[list[float]] = []
    kept: list[Sample] = []
    start = before = _clocks()
    for index, data in islice(_samples(loader, SampleReader(loader.dataset, file, reading)), most):
        if loader.num_workers:
            pickle.dumps(data, pickle.HIGHEST_PROTOCOL)  # about what sending it takes
        after = _clocks()
        costs.append([now - then for now, then in zip(after, before)])
        if len(kept) < _KEPT_SAMPLES:
            kept.append(file.store(index, data))
        if after[0] - start[0] > _SECONDS and len(costs) >= _FEWEST_SAMPLES:
            break
        before = _clocks()
    if not costs:
        return None
    # The first ones load libraries, and find a mosaic's cache empty.
    steady = costs[(len(costs) + 2) // 4 :]
    cost = Cost(*(max(statistics.mean(each), 1e-9) for each in zip(*steady)))
    return Loading(cost, kept, host.private_bytes())


def _samples(loader: DataLoader, reader: SampleReader) -> Iterator[tuple[Any, Any]]:
    if is_stream(loader):
        yield from enumerate(loader.dataset)  # type: ignore[arg-type]
        return
    order = chain.from_iterable(loader.batch_sampler) if loader.batch_sampler else loader.sampler
    for index in islice(order, 2 * _MOST_SAMPLES):
        try:
            data = reader.read(index)
        except Exception:  # The run itself deals with unreadable files.
            continue
        yield index, data


def _clocks() -> tuple[float, float]:
    """The time that has passed, less that in which other processes had the cores; and CPU time."""
    queued = 0
    with suppress(OSError):
        queued = int(Path('/proc/self/schedstat').read_text().split()[1])
    return time.perf_counter() - queued / 1e9, time.process_time()
