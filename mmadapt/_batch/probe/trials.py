"""Measuring trials: what a step takes on every rank, with the run's heaviest batches."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmengine.dist import get_world_size
from mmengine.runner import ValLoop
from torch.utils.data import DataLoader

from mmadapt._batch import report
from mmadapt._batch.adapt.built_objects import per_batch_settings
from mmadapt._batch.options import Options
from mmadapt._batch.probe.heaviest import HeaviestBatches, largest_validation_batch
from mmadapt._batch.probe.host_queue import Room, TrainingQueues
from mmadapt._batch.probe.ranks import on_every_rank
from mmadapt._batch.probe.samples import SampleFile
from mmadapt._batch.probe.sandbox import BatchMaker, Measurement, Sandbox, sandbox_for
from mmadapt._batch.probe.timing import Timer
from mmadapt._batch.probe.traits import Traits, examine
from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import StepPlan
from mmadapt._core.recipe import configured_batch_size, loader_batch_sizes, loader_specs
from mmadapt._core.search import Trial
from mmadapt._engine.loader import index_sampler, rebuild_loader
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._memory.meters import Meter
from mmadapt._step.virtual_ranks.lockstep import Lockstep
from mmadapt._step.virtual_ranks.state import DeviceStates
from mmadapt._step.virtual_ranks.sync_norm import converts_to_sync_norm

# It leaves room for the backups that a run holds beside a step.
_UNDER_THE_CEILING = 0.97


class Trials:
    """Runs trials on all ranks at once, and chooses nothing. Use :func:`trials_for`.

    Attributes:
        queues: What the training loaders hold in the host's memory.
        history: The trials so far.
        measurements: For each size that was tried, the last measurement of each rank.
    """

    def __init__(
        self, run: RunnerView, meter: Meter, options: Options, sandbox: Sandbox, samples: SampleFile
    ) -> None:
        self._run, self._meter, self._options = run, meter, options
        self._sandbox, self._samples = sandbox, samples
        self._recipe = run.buildable_recipe
        self._configured = configured_batch_size(self._recipe)
        self.measurements: dict[int, list[Measurement]] = {}
        self.history: list[Trial] = []
        on_every_rank(self._load_samples)
        self.queues = TrainingQueues(run, [source.sample_bytes for source in self._sources])

    def needs_two_samples(self) -> bool:
        """Whether a BatchNorm refuses a lone sample."""
        return any(on_every_rank(self._needs_two_samples_here))

    def warm_up(self, size: int) -> None:
        """Take a first step, and then read the limit and the baseline. Call it before a trial."""
        states = on_every_rank(partial(self._warm_up_here, size))
        self._limits = [limit for limit, _ in states]
        self.limit_bytes = min(self._limits)
        self.ceiling_bytes = int(self._options.memory_fraction * self.limit_bytes)
        self.baseline_bytes = self._on_tightest_rank([resident for _, resident in states])
        report.log_start(
            self._run.logger, self._options, self._meter, self.limit_bytes, self.ceiling_bytes
        )

    def train(self, size: int) -> Trial:
        """Try plain training steps on ``size`` samples, and log the result."""
        trial = self._try(size, partial(self._train_here, size))
        speed = None if trial.peak_bytes is None else self.samples_per_second(size)
        cannot_run = any(m.needs_two_samples or m.too_large for m in self.measurements[size])
        report.log_trial(self._run.logger, trial, speed, cannot_run)
        return trial

    def speed_at(self, size: int) -> float | None:
        """The samples per second at a size that the search may have passed over."""
        if size not in self.measurements:
            self.measurements[size] = on_every_rank(partial(self._train_here, size))
        return (
            None if self._peak(self.measurements[size]) is None else self.samples_per_second(size)
        )

    def train_piece(self, size: int, plan: StepPlan, pieces: int) -> Trial:
        """Try a piece of an iteration, with what else the run will hold beside it."""
        return self._try(size, partial(self._train_piece_here, size, plan, pieces))

    def train_lockstep(self, size: int, plan: StepPlan, pieces: int) -> Trial:
        """Try all pieces of an iteration at once. Their measurement counts as that of one."""
        return self._try(size, partial(self._train_lockstep_here, size, plan, pieces))

    def examine(self, size: int) -> Traits:
        """Find how the model ties its samples together, from batches of ``size`` and twice that."""
        return on_every_rank(partial(self._examine_here, size))[0]

    def loss_reduction(self, size: int) -> str:
        """``Traits.loss``. The model may fail on the doubled batch, which the run does not need."""
        return on_every_rank(partial(self._examine_here, size, tolerant=True))[0].loss

    def timer(self) -> Timer:
        self._sandbox.tolerant = False
        return Timer(self._run, self._sandbox, self._samples, self._own_limit)

    @property
    def spare_loader(self) -> DataLoader:
        """One like the training loader, whose sampler is not the run's."""
        return self._sources[0].loader

    def room_for_loaders(self) -> Room:
        peaks = (trial.peak_bytes or 0 for trial in self.history if trial.fits)
        on_host = max(peaks, default=0) - self.baseline_bytes
        return Room.of_rank(max(on_host, 0) if self._run.device.type == 'cpu' else 0)

    def _try(self, size: int, measure: Callable[[], Measurement]) -> Trial:
        start = time.perf_counter()
        found = self.measurements[size] = on_every_rank(measure)
        if error := next((each.error for each in found if each.too_large), None):
            self._run.logger.warning(f'The model cannot run on {size} samples at a time: {error}')
        peak = self._peak(found)
        fits = peak is not None and peak <= self._options.memory_fraction * self.limit_bytes
        self.history.append(Trial(size, peak, fits, round(time.perf_counter() - start, 3)))
        return self.history[-1]

    def last_error(self) -> str:
        """What stopped the last trial, if none has fitted. It may only look like an OOM."""
        if not self.history or any(trial.fits for trial in self.history):
            return ''
        stopped = self.measurements[self.history[-1].batch_size]
        errors = [each.error for each in stopped if each.error and not each.needs_two_samples]
        return errors[0] if errors else ''

    def validate(self) -> dict[str, Any] | None:
        """Try validation at its largest. Returns ``peak_bytes`` and ``fits``, if it could run."""
        loop = self._run.runner.val_loop
        # A loop that runs its steps in its own way may need a state that the probe cannot set up.
        if loop is None or type(loop).run_iter is not ValLoop.run_iter:
            return None
        outcomes = on_every_rank(self._validate_here)
        found = [outcome for outcome in outcomes if isinstance(outcome, Measurement)]
        if len(found) < len(outcomes):
            problem = next(outcome for outcome in outcomes if isinstance(outcome, str))
            self._run.logger.warning(f'AutoBatchSizeHook could not try validation: {problem}')
            return None
        validation = {
            'peak_bytes': self._peak(found),
            'fits': all(
                each.peak_bytes is not None and each.peak_bytes <= limit
                for each, limit in zip(found, self._limits)
            ),
        }
        report.log_validation(self._run.logger, validation, self.limit_bytes, self._largest)
        return validation

    def samples_per_second(self, size: int) -> float:
        """The speed of each rank in the trial at one size, without waiting for data."""
        return size / max(each.step_seconds for each in self.measurements[size])

    @property
    def batches_vary(self) -> bool:
        return any(source.vary for source in self._sources)

    def _load_samples(self) -> None:
        runner, loaders = self._run.runner, self._run.train_loaders
        sizes = loader_batch_sizes(self._recipe, self._configured)
        self._sources = [
            HeaviestBatches(
                rebuild_loader(runner, spec, loader),
                self._run,
                runner.max_iters * size * get_world_size(),
                self._samples,
            )
            for (_, spec), loader, size in zip(loader_specs(self._recipe), loaders, sizes)
        ]

    def _loader_bytes(self, size: int) -> float:
        """On the CPU, the workers' batches come out of the same memory as the step."""
        if self._run.device.type != 'cpu' or self._options.memory_limit is not None:
            return 0
        return sum(queue.host_bytes for queue in self.queues.at(size))

    def _batches(self, size: int) -> list[BatchMaker]:
        sizes = loader_batch_sizes(self._recipe, size)
        choices = [source.batches(each) for source, each in zip(self._sources, sizes)]

        def make(turn: int) -> Any:
            parts = [
                source.collate(own[turn % len(own)]) for source, own in zip(self._sources, choices)
            ]
            return tuple(parts) if 'other_loaders' in self._recipe['train_cfg'] else parts[0]

        return [partial(make, turn) for turn in range(max(map(len, choices)))]

    def _read_limit(self) -> int:
        self._meter.release()
        available = self._meter.available_bytes()
        return min(available, self._options.memory_limit or available)

    def _needs_two_samples_here(self) -> bool:
        return self._sandbox.train(self._batches(1)[:1], self._read_limit(), 0).needs_two_samples

    def _warm_up_here(self, size: int) -> tuple[int, int]:
        # The first step grows the CUDA context, so the limit is read again after it.
        self._sandbox.tolerant = size > self._configured
        self._sandbox.warm_up(self._batches(size)[0], self._read_limit())
        self._own_limit = self._read_limit()
        return self._own_limit, self._sandbox.resident_bytes()

    def _on_tightest_rank(self, used_bytes: Sequence[float]) -> int:
        """The usage that would leave the lowest ceiling as little room as the tightest rank has."""
        fraction, lowest = self._options.memory_fraction, min(self._limits)
        return int(
            max(used - fraction * (limit - lowest) for used, limit in zip(used_bytes, self._limits))
        )

    def _train_here(self, size: int) -> Measurement:
        self._sandbox.tolerant = size > self._configured
        measurement = self._sandbox.train(self._batches(size), self._own_limit)
        if measurement.peak_bytes is not None:
            measurement.peak_bytes += int(self._loader_bytes(size))
        return measurement

    def _train_lockstep_here(self, size: int, plan: StepPlan, pieces: int) -> Measurement:
        states, own_step = DeviceStates(self._run.bare_model), self._sandbox.step
        lockstep = Lockstep(self._run.runner, states)

        def step(batches: list, optim_wrapper: Any) -> None:
            states.begin_iteration()
            try:
                lockstep(own_step, batches, optim_wrapper)
            finally:
                states.end_iteration()

        def for_each_rank(make: BatchMaker) -> BatchMaker:
            return lambda: [make() for _ in range(pieces)]

        self._sandbox.tolerant = False
        with Patch(self._sandbox, 'step', step):
            batches = [*map(for_each_rank, self._batches(size))]
            return self._measure_piece(batches, size * pieces, plan, 1)

    def _train_piece_here(self, size: int, plan: StepPlan, pieces: int) -> Measurement:
        self._sandbox.tolerant = size > self._configured
        return self._measure_piece(self._batches(size), size, plan, pieces)

    def _measure_piece(
        self, batches: list[BatchMaker], size: int, plan: StepPlan, pieces: int
    ) -> Measurement:
        accumulates = pieces > 1 or self._run.accumulation > 1
        limit = self._own_limit
        if plan.remedies and self._run.device.type == 'cuda':
            # The allocator gives up spare blocks only at a limit, so it gets one under the ceiling.
            limit = int(_UNDER_THE_CEILING * self._options.memory_fraction * limit)
        measurement = self._sandbox.train_pieces(batches, limit, plan, accumulates)
        if measurement.peak_bytes is not None:
            beside = self._loader_bytes(size * pieces) + measurement.backup_bytes
            if self._run.accumulation > 1:  # Earlier iterations' gradients are backed up.
                trained = (p for p in self._run.bare_model.parameters() if p.requires_grad)
                beside += sum(p.nbytes for p in trained) * min(pieces, 2)
            if self._run.device.type == 'cpu':  # The other pieces wait in the same memory.
                beside += self._sources[0].sample_bytes[1] * size * (pieces - 1)
            measurement.peak_bytes += int(beside)
        return measurement

    def _examine_here(self, size: int, tolerant: bool = False) -> Traits:
        traits, source = Traits(), self._sources[0]
        # A loss that is normalised by its positives shows only if the halves differ in those.
        samples = [*source.batches(2 * size)[0][:-1], source.lightest()]
        if len(self._sources) > 1 or hasattr(index_sampler(self._run.loader()), 'num_per_source'):
            # Each half needs samples from every source.
            samples = source.batches(size)[0] * 2
        if len(self._sources) > 1:
            traits.unsplittable = 'its loop has several loaders'

        def batch_of(positions: Sequence[int]) -> Any:
            return source.collate([samples[position] for position in positions])

        sync_bn = converts_to_sync_norm(self._run.runner.cfg, self._run.bare_model)
        work = partial(
            examine, traits, batch_of=batch_of, size=size, sync_bn=sync_bn, only_growth=tolerant
        )
        self._sandbox.tolerant = tolerant
        self._sandbox.experiment(work, self._own_limit)
        traits.per_batch += per_batch_settings(self._run.bare_model, self._options.rules)
        return traits

    def _peak(self, measurements: Sequence[Measurement]) -> int | None:
        peaks = [each.peak_bytes for each in measurements if each.peak_bytes is not None]
        return self._on_tightest_rank(peaks) if len(peaks) == len(measurements) else None

    def _validate_here(self) -> Measurement | str:
        loader = self._run.loader('val')
        try:
            batches = largest_validation_batch(loader, self._samples, self._run.logger)
            self._largest = batches[0][0].index
            makers = [partial(self._samples.collate, batch, loader) for batch in batches]
            self._sandbox.tolerant = False
            found = self._sandbox.validate(makers, self._own_limit)
            return found.error if found.too_large else found
        except Exception as error:
            # This trial is advice. It may fail for want of a hook that real validation runs first.
            return repr(error)


@contextmanager
def trials_for(run: RunnerView, meter: Meter, options: Options) -> Iterator[Trials]:
    """Trials after which the Runner is as it was found."""
    with tempfile.TemporaryFile() as file, sandbox_for(run, meter) as sandbox:
        trials = Trials(run, meter, options, sandbox, SampleFile(file))
        try:
            yield trials
        except AdaptError as error:
            if cause := trials.last_error():
                raise AdaptError(f'{error} The last trial ended with {cause}') from None
            raise
