"""Choosing the batch size of a Runner: the limits, the trials, and one decision for all ranks."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from mmengine.dist import get_world_size
from mmengine.runner import ValLoop

from mmadapt._batch import limits, report
from mmadapt._batch.heaviest import HeaviestBatches, largest_validation_batch
from mmadapt._batch.meters import Meter
from mmadapt._batch.options import Options
from mmadapt._batch.ranks import on_every_rank
from mmadapt._batch.record import Record
from mmadapt._batch.samples import Shelf
from mmadapt._batch.trial import BatchMaker, Reading, Sandbox, model_device, sandbox_for
from mmadapt._core import bounds
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size, loader_batch_sizes, loader_specs
from mmadapt._core.scaling import lr_factor
from mmadapt._core.search import Trial, best_trial, first_size, search
from mmadapt._core.sizes import format_bytes
from mmadapt._engine.config import buildable_recipe
from mmadapt._engine.loader import rebuild_loader, train_loaders


class Probe:
    """One search for a batch size. It leaves the Runner as it found it."""

    def __init__(self, runner: Any, meter: Meter, options: Options) -> None:
        self._runner, self._meter, self._options = runner, meter, options
        self._recipe = buildable_recipe(runner.cfg)
        self._configured = configured_batch_size(self._recipe)
        self._readings: dict[int, list[Reading]] = {}

    def samples_per_second(self, batch_size: int) -> float:
        """The speed of each rank in the trial at one size, without waiting for data."""
        return batch_size / max(reading.step_seconds for reading in self._readings[batch_size])

    @property
    def batches_vary(self) -> bool:
        return any(source.vary for source in self._sources)

    def run(self) -> Record:
        runner, options = self._runner, self._options
        caps, requirements = limits.size_limits(runner, options)
        sizes = bounds.allowed_sizes(options.min_batch_size, caps, requirements)
        with tempfile.TemporaryFile() as file, sandbox_for(runner, self._meter) as sandbox:
            self._sandbox: Sandbox = sandbox
            self._shelf = Shelf(file)
            caps += [cap for found in on_every_rank(self._load_samples) for cap in found]
            sizes = bounds.allowed_sizes(options.min_batch_size, caps, requirements)
            # Each rank's limit, and the memory that it holds between steps.
            states = on_every_rank(partial(self._warm_up, first_size(sizes)))
            self._limits = [limit for limit, _ in states]
            limit = min(self._limits)
            ceiling = int(options.memory_fraction * limit)
            report.log_start(runner.logger, options, self._meter, limit, ceiling)
            trials = search(
                self._try,
                sizes,
                ceiling_bytes=ceiling,
                baseline_bytes=self._on_tightest_rank([resident for _, resident in states]),
                preferred=self._configured,
            )
            best = best_trial(trials)
            if best is None:
                raise AdaptError(self._explain_failure(trials, limit, ceiling))
            validation = self._try_validation()

        scale = best.batch_size / limits.base_size(runner, options)
        return Record(
            mode=options.mode,
            configured_batch_size=self._configured,
            batch_size=best.batch_size,
            scale=scale,
            lr_factor=lr_factor(scale, options.lr_scaling),
            memory_limit_bytes=limit,
            limited_by=bounds.lowest(caps).name if best.batch_size == sizes[-1] else 'memory',
            world_size=get_world_size(),
            trials=trials,
            ceiling_bytes=ceiling,
            validation=validation,
        )

    def _load_samples(self) -> list[bounds.Cap]:
        runner = self._runner
        loaders = train_loaders(runner)
        sizes = loader_batch_sizes(self._recipe, self._configured)
        self._sources = [
            HeaviestBatches(
                rebuild_loader(runner, spec, loader),
                runner.hooks,
                runner.max_iters * size * get_world_size(),
                self._shelf,
            )
            for (_, spec), loader, size in zip(loader_specs(self._recipe), loaders, sizes)
        ]
        sample_bytes = [source.sample_bytes for source in self._sources]
        # On the CPU, the workers' batches come out of the same memory as the step.
        shares_host = model_device(runner).type == 'cpu' and self._options.memory_limit is None
        self._loader_bytes_per_sample = shares_host * sum(
            limits.host_bytes_per_sample(loader, in_all) * size / self._configured
            for loader, (_, in_all), size in zip(loaders, sample_bytes, sizes)
        )
        return limits.host_caps(loaders, sample_bytes, self._configured)

    def _batches(self, size: int) -> list[BatchMaker]:
        sizes = loader_batch_sizes(self._recipe, size)
        plans = [source.plans(each) for source, each in zip(self._sources, sizes)]

        def make(turn: int) -> Any:
            parts = [
                source.collate(own[turn % len(own)]) for source, own in zip(self._sources, plans)
            ]
            return tuple(parts) if 'other_loaders' in self._recipe['train_cfg'] else parts[0]

        return [partial(make, turn) for turn in range(max(map(len, plans)))]

    def _read_limit(self) -> int:
        self._meter.release()
        available = self._meter.available_bytes()
        return min(available, self._options.memory_limit or available)

    def _warm_up(self, size: int) -> tuple[int, int]:
        # The first step grows the CUDA context, so the limit is read again after it.
        self._sandbox.warm_up(self._batches(size)[0], self._read_limit())
        self._own_limit = self._read_limit()
        return self._own_limit, self._sandbox.resident_bytes()

    def _on_tightest_rank(self, used_bytes: Sequence[float]) -> int:
        """The usage that would leave the lowest ceiling as little room as the tightest rank has."""
        fraction, lowest = self._options.memory_fraction, min(self._limits)
        return int(
            max(used - fraction * (limit - lowest) for used, limit in zip(used_bytes, self._limits))
        )

    def _train_here(self, size: int) -> Reading:
        reading = self._sandbox.train(self._batches(size), self._own_limit)
        if reading.peak_bytes is not None:
            reading.peak_bytes += int(self._loader_bytes_per_sample * size)
        return reading

    def _try(self, size: int) -> Trial:
        start = time.perf_counter()
        readings = self._readings[size] = on_every_rank(partial(self._train_here, size))
        peak = self._peak(readings)
        fits = peak is not None and peak <= self._options.memory_fraction * min(self._limits)
        trial = Trial(size, peak, fits, round(time.perf_counter() - start, 3))
        speed = None if peak is None else self.samples_per_second(size)
        report.log_trial(self._runner.logger, trial, speed, readings[0].needs_two_samples)
        return trial

    def _peak(self, readings: Sequence[Reading]) -> int | None:
        peaks = [reading.peak_bytes for reading in readings if reading.peak_bytes is not None]
        return self._on_tightest_rank(peaks) if len(peaks) == len(readings) else None

    def _explain_failure(self, trials: Sequence[Trial], limit: int, ceiling: int) -> str:
        runnable = [t for t in trials if not self._readings[t.batch_size][0].needs_two_samples]
        if not runnable:
            return 'The model cannot train on one sample (BatchNorm), and no other size is allowed.'
        smallest = min(runnable, key=lambda trial: trial.batch_size)
        if smallest.peak_bytes is None:
            reached = max(each.reached_bytes for each in self._readings[smallest.batch_size])
            need = f'more than {format_bytes(reached)}'
        else:
            need = format_bytes(smallest.peak_bytes)
        return report.nothing_fits(
            smallest.batch_size, need, limit, ceiling, self._options, len(runnable) < len(trials)
        )

    def _try_validation(self) -> dict[str, Any] | None:
        loop = self._runner.val_loop
        # A loop that runs its steps in its own way may need a state that the probe cannot set up.
        if loop is None or type(loop).run_iter is not ValLoop.run_iter:
            return None
        outcomes = on_every_rank(self._validate_here)
        readings = [outcome for outcome in outcomes if isinstance(outcome, Reading)]
        if len(readings) < len(outcomes):
            problem = next(outcome for outcome in outcomes if isinstance(outcome, str))
            self._runner.logger.warning(f'AutoBatchSizeHook could not try validation: {problem}')
            return None
        validation = {
            'peak_bytes': self._peak(readings),
            'fits': all(
                reading.peak_bytes is not None and reading.peak_bytes <= limit
                for reading, limit in zip(readings, self._limits)
            ),
        }
        report.log_validation(self._runner.logger, validation, min(self._limits), self._largest)
        return validation

    def _validate_here(self) -> Reading | str:
        loader = self._runner.val_dataloader
        try:
            plans = largest_validation_batch(loader, self._shelf)
            self._largest = plans[0][0].index
            batches = [partial(self._shelf.collate, plan, loader) for plan in plans]
            return self._sandbox.validate(batches, self._own_limit)
        except Exception as error:
            # This trial is advice. It may fail for want of a hook that real validation runs first.
            return repr(error)
