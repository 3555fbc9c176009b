"""Running real training steps to see what they take, and leaving no trace of them."""

from __future__ import annotations

import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from mmengine.optim import OptimWrapperDict
from mmengine.runner import autocast

from mmadapt._batch.probe.largest_scale import pin_batch_augments
from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import WHOLE, StepPlan
from mmadapt._engine import optim
from mmadapt._engine.config import buildable_recipe
from mmadapt._engine.patch import Patch, stand_in_parameters
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import enforce_memory_limit
from mmadapt._memory.meters import Meter
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._state.backup import backup_bytes
from mmadapt._state.snapshot import Snapshot, snapshot_of
from mmadapt._step.offload import end_offloading

# Makes one batch. Batches are made inside the measurement, and are gone after their step.
BatchMaker = Callable[[], Any]
_TIMED_STEPS = 2
_BATCH_NORM_NEEDS_TWO = 'Expected more than 1 value per channel'
# What kernels and models raise for a shape that they cannot take. Any other error is a bug.
_SIZE_ERRORS = (RuntimeError, ValueError, AssertionError)
# How kernels say that a tensor has more elements than they can index.
_SIZE_LIMIT = re.compile(
    r'INT_MAX|32.?bit.?index|CUDNN_STATUS_NOT_SUPPORTED|invalid configuration argument'
    r'|integer out of range',
    re.IGNORECASE,
)


class Measurement:
    """The outcome of some steps. ``peak_bytes`` is ``None`` if they could not finish.

    Attributes:
        error: What stopped them, in its own words.
        too_large: Whether that was the batch's size, and not its memory.
        forward_bytes: The peak at the end of the first forward pass, if that was read.
    """

    def __init__(self) -> None:
        self.peak_bytes: int | None = None
        self.forward_bytes: int | None = None
        self.reached_bytes = self.backup_bytes = 0
        self.step_seconds = self.step_cpu_seconds = 0.0
        self.error = ''
        self.needs_two_samples = self.too_large = False
        self.forward_seconds = self.backward_seconds = self.update_seconds = 0.0

    @property
    def busy_cores(self) -> float:
        """How many of the host's cores the last step kept busy."""
        return self.step_cpu_seconds / (self.step_seconds or 1)

    def iteration_seconds(self, pieces: int, first_pass: bool) -> float:
        """What an iteration of such pieces takes, with or without a first pass over them."""
        piece = self.forward_seconds * (1 + first_pass) + self.backward_seconds
        return pieces * piece + self.update_seconds

    def take_means(self, steps: Sequence[tuple[float, float, float]]) -> None:
        means = map(statistics.mean, zip(*steps))
        self.forward_seconds, self.backward_seconds, self.update_seconds = means


class Sandbox:
    """Steps the Runner's own model with a spare optimizer. Use :func:`sandbox_for`.

    Attributes:
        tolerant: Whether a shape error only ends the steps, as at a size that the run has no
            need of. Otherwise that goes for a lack of memory and for a kernel's size limit.
    """

    def __init__(
        self, run: RunnerView, meter: Meter, snapshot: Snapshot, stand_ins: Mapping[Any, Any]
    ) -> None:
        self._stand_ins = stand_ins
        self._runner, self._meter, self._snapshot = run.runner, meter, snapshot
        self._model, self._device = run.bare_model, run.device
        self._optim_wrapper: Any = None
        self.tolerant = False
        # From the class, past torch.compile: it would compile for every size that is tried.
        self.step: Any = partial(type(self._model).train_step, self._model)

    def close(self) -> None:
        self._optim_wrapper = None

    def resident_bytes(self) -> int:
        """What stays in use between steps."""
        self._meter.release()
        self._meter.reset_peak()
        return self._meter.peak_bytes()

    def warm_up(self, batch: BatchMaker, limit_bytes: int) -> None:
        """Take one optimizer step, which allocates its state and loads the device's libraries."""
        self.train([batch], limit_bytes, repeats=0)

    def train(
        self,
        batches: Sequence[BatchMaker],
        limit_bytes: int,
        repeats: int = 2,
    ) -> Measurement:
        """Take at least ``repeats`` training steps, and at least one with each batch."""

        def steps(measurement: Measurement) -> None:
            self._prepare_optimizers(batches[0], WHOLE, measurement)
            # Under accumulation the second step is the larger: it starts with gradients in place.
            each = max(optim.accumulation_of(self._optim_wrapper), -(-repeats // len(batches)))
            with self._noting_forward_bytes(measurement):
                for batch in batches if repeats else ():
                    for _ in range(each):
                        self._train_step(batch, WHOLE, measurement)

        return self._measure_training(steps, limit_bytes)

    def _noting_forward_bytes(self, measurement: Measurement) -> Patch:
        backward = self._optim_wrapper.backward

        def noting(*args: Any, **kwargs: Any) -> None:
            measurement.forward_bytes = measurement.forward_bytes or self._meter.peak_bytes()
            backward(*args, **kwargs)

        return Patch(self._optim_wrapper, 'backward', noting)

    def train_pieces(
        self, batches: Sequence[BatchMaker], limit_bytes: int, plan: StepPlan, accumulates: bool
    ) -> Measurement:
        """Time the parts of a step, after a first step with each batch has warmed it up."""
        repeats = _TIMED_STEPS if len(batches) == 1 else 1

        def steps(measurement: Measurement) -> None:
            self._prepare_optimizers(batches[0], plan, measurement)
            parts = []
            measurement.backup_bytes = backup_bytes(self._model, batches[0](), False)
            for batch in batches:
                with optim.accumulating(self._optim_wrapper, 1 + repeats if accumulates else 1):
                    timed = [self._timed_step(batch, plan, measurement) for _ in range(1 + repeats)]
                forward, backward, _ = min(timed[1:], key=lambda times: times[0] + times[1])
                parts.append((forward, backward, timed[-1][2]))
            measurement.take_means(parts)

        return self._measure_training(steps, limit_bytes)

    def time_training(
        self, batches: Sequence[BatchMaker], limit_bytes: int, plan: StepPlan
    ) -> Measurement:
        """Time the parts of one step with each batch but the first, at the run's own scales."""

        def steps(measurement: Measurement) -> None:
            self._prepare_optimizers(batches[0], plan, measurement)
            with optim.accumulating(self._optim_wrapper, 1):
                timed = [self._timed_step(batch, plan, measurement) for batch in batches]
            measurement.take_means(timed[1:])

        return self._measure_training(steps, limit_bytes, is_largest=False)

    def experiment(self, work: Callable[[Any, Any], None], limit_bytes: int) -> None:
        """Call ``work`` with the model and a spare optimizer. It ends early if memory runs out."""

        def steps(_: Measurement) -> None:
            work(self._model, self._optim_wrapper or self._spare_optimizers())

        self._measure(steps, limit_bytes, training=True)

    def _measure_training(
        self, steps: Callable[[Measurement], None], limit: int, is_largest: bool = True
    ) -> Measurement:
        measurement = self._measure(steps, limit, training=True, is_largest=is_largest)
        if measurement.peak_bytes is None:
            # The optimizer may have stopped halfway through creating its state.
            self._optim_wrapper = None
            self._meter.release()
        return measurement

    def _prepare_optimizers(self, batch: BatchMaker, plan: StepPlan, into: Measurement) -> None:
        if self._optim_wrapper is None:
            self._optim_wrapper = self._spare_optimizers()
            for _ in range(optim.accumulation_of(self._optim_wrapper)):
                self._train_step(batch, plan, into)

    def _timed_step(
        self, batch: BatchMaker, plan: StepPlan, measurement: Measurement
    ) -> tuple[float, float, float]:
        """The seconds before the backward pass, in it, and after it."""
        wrapper, marks = self._optim_wrapper, []
        if isinstance(wrapper, OptimWrapperDict):
            self._train_step(batch, plan, measurement)
            return 0.0, measurement.step_seconds, 0.0
        backward = wrapper.backward

        def timed_backward(*args: Any, **kwargs: Any) -> None:
            self._meter.synchronize()
            marks.append(time.perf_counter())
            backward(*args, **kwargs)
            self._meter.synchronize()
            marks.append(time.perf_counter())

        with Patch(wrapper, 'backward', timed_backward):
            self._train_step(batch, plan, measurement)
        end = time.perf_counter()
        start = end - measurement.step_seconds
        first, last = (marks[0], marks[-1]) if marks else (start, end)
        return first - start, last - first, end - last

    def validate(
        self, batches: Sequence[BatchMaker], limit_bytes: int, is_largest: bool = True
    ) -> Measurement:
        """Take a validation step with each batch, while the optimizer's state is resident."""

        def steps(measurement: Measurement) -> None:
            with torch.no_grad(), autocast(enabled=self._runner.val_loop.fp16):
                for make_batch in batches:
                    step = partial(type(self._model).val_step, self._model, make_batch())
                    self._time(step, measurement)
                    del step  # The next batch must not meet this one in memory.

        return self._measure(steps, limit_bytes, training=False, is_largest=is_largest)

    def _spare_optimizers(self) -> Any:
        if RunnerView(self._runner).is_scripted:
            wrapper = optim.copy_optimizers(self._runner.optim_wrapper, self._stand_ins)
        else:
            wrapper = optim.build_optimizers(self._runner, buildable_recipe(self._runner.cfg))
        optim.make_harmless(wrapper)
        optim.share_state(self._runner.optim_wrapper, wrapper)
        return wrapper

    def _train_step(self, make_batch: BatchMaker, plan: StepPlan, measurement: Measurement) -> None:
        batch = make_batch()

        def step() -> None:
            with plan.remedies_applied(self._model):
                self.step(batch, self._optim_wrapper)

        self._time(step, measurement)

    def _time(self, step: Callable[[], Any], measurement: Measurement) -> None:
        start, cpu_start = time.perf_counter(), time.process_time()
        step()
        self._meter.synchronize()
        measurement.step_seconds = time.perf_counter() - start
        measurement.step_cpu_seconds = time.process_time() - cpu_start

    def _measure(
        self,
        steps: Callable[[Measurement], None],
        limit: int,
        *,
        training: bool,
        is_largest: bool = True,
    ) -> Measurement:
        runner, measurement = self._runner, Measurement()
        # Heads and batch augments read these, and RuntimeInfoHook may not have run yet.
        progress = ('epoch', 'iter', 'max_epochs', 'max_iters')
        runner.message_hub.update_info_dict({name: getattr(runner, name) for name in progress})
        self._model.train(training)
        if is_largest:
            pin_batch_augments(self._model)
        self.resident_bytes()
        try:
            # Lighter batches need no guard, which on the CPU would slow them by up to a half.
            with enforce_memory_limit(self._device, limit) if is_largest else nullcontext():
                steps(measurement)
            measurement.peak_bytes = self._meter.peak_bytes()
        except Exception as error:
            # The error is not kept: its traceback holds the activations.
            measurement.error = f'{type(error).__name__}: {error}'
            measurement.needs_two_samples = _BATCH_NORM_NEEDS_TWO in measurement.error
            if not is_out_of_memory(error) and not measurement.needs_two_samples:
                tolerated = self.tolerant and isinstance(error, _SIZE_ERRORS)
                measurement.too_large = tolerated or bool(_SIZE_LIMIT.search(str(error)))
                if not measurement.too_large or isinstance(error, AdaptError):
                    raise
        measurement.reached_bytes = self._meter.peak_bytes()
        self._model.zero_grad()
        end_offloading()
        self._meter.release()
        self._snapshot.restore()
        return measurement


@contextmanager
def sandbox_for(run: RunnerView, meter: Meter) -> Iterator[Sandbox]:
    """A sandbox, after which the model, the message hub and the generators are as before."""
    with ExitStack() as stack:
        meter.release()
        if not gc.get_freeze_count():
            # Trials collect garbage often, and walking the toolboxes' objects takes 0.3 s.
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(meter.release)
        if (cudnn := torch.backends.cudnn).benchmark:
            # The autotuner tries workspaces as large as the free memory, and then does without.
            stack.enter_context(Patch(cudnn, 'benchmark', False))
            # The key of cuDNN's cached plans has this flag and not that one. Under the run's own
            # key, the run would find the probe's untuned plans and never autotune.
            stack.enter_context(Patch(cudnn, 'deterministic', not cudnn.deterministic))
        model, stand_ins = run.bare_model, {}
        if run.is_wrapped:
            stand_ins = stack.enter_context(stand_in_parameters(model, model.parameters()))
        snapshot = stack.enter_context(
            snapshot_of(
                model=model,
                tensors=[*model.parameters(), *model.buffers()],  # A script module hides its own.
                message_hub=vars(run.runner.message_hub),
                optimizer=optim.optimizer_states(run.runner.optim_wrapper),
                logger=run.logger,
            )
        )
        sandbox = Sandbox(run, meter, snapshot, stand_ins)
        stack.callback(sandbox.close)
        yield sandbox
