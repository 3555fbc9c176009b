"""The hook that lets a run survive running out of memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import StepPlan
from mmadapt._core.sizes import format_bytes, is_unset, parse_bytes
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import memory_guard
from mmadapt._recovery import report
from mmadapt._recovery.backoff import Backoff
from mmadapt._recovery.errors import OOMRecoveryError
from mmadapt._recovery.retry import Retries
from mmadapt._recovery.steps.base import EvalStep, Limit, Step
from mmadapt._recovery.steps.metric import MetricStep
from mmadapt._recovery.steps.train import TrainStep
from mmadapt._recovery.stop_signal import StopSignal
from mmadapt._resume.hook import Resumable, ResumeHook
from mmadapt._state.backup import BatchBackup
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.interception import Layer, wrap_next_call
from mmadapt._step.offload import end_offloading

_LOOP_NAMES = {'train': 'training', 'val': 'validation', 'test': 'test'}
_REMEDIES = ('auto', 'exact', 'split')


class _GaveUpError(Exception):
    """Carries a step that cannot be recovered out to where the run is stopped."""

    def __init__(self, problem: str, step: Step, retries: Retries) -> None:
        super().__init__(problem)
        self.step, self.retries = step, retries


@HOOKS.register_module()
class OOMRecoveryHook(Resumable):
    """Runs a step that ran out of memory again, in a way that takes less.

    No sample is skipped, and the iteration count and the schedule stay as they are. The plain
    step is tried again now and then. If the run cannot go on, the hook saves a checkpoint, stops
    every rank, and names the iteration and the sample.

    Args:
        memory_limit: Crossing this counts as running out of memory. Per rank, in bytes or as a
            string such as ``'8GiB'``. It limits torch's reserved memory on CUDA, and the process's
            resident memory on the CPU.
        remedy: ``'auto'`` recomputes or offloads activations, which gives the same bits, and splits
            the batch into micro-batches only if that is not enough. ``'exact'`` stops instead of
            splitting a training batch. ``'split'`` uses micro-batches alone.

    Examples:
        >>> custom_hooks = [dict(type='mmadapt.OOMRecoveryHook')]
    """

    priority = 'LOWEST'
    saves_at_any_step = True

    def __init__(
        self, *, memory_limit: int | float | str | None = None, remedy: str = 'auto'
    ) -> None:
        super().__init__()
        self.remedy = remedy.strip().lower() if isinstance(remedy, str) else remedy
        if self.remedy not in _REMEDIES:
            raise AdaptError(f"remedy={remedy!r} is unknown. Give 'auto', 'exact' or 'split'.")
        self.memory_limit = (
            None if is_unset(memory_limit) else parse_bytes(memory_limit, 'memory_limit')
        )
        self._limit: Limit = nullcontext
        self._stop_signal: StopSignal | None = None
        self._start_afresh(torch.device('cpu'))

    def _start_afresh(self, device: torch.device) -> None:
        self._device = device
        self._back_up_batch = partial(
            BatchBackup, copy_large=device.type == 'cpu', watch_pixels=True
        )
        self._backoffs: dict[tuple[str, bool], Backoff] = defaultdict(Backoff)
        self._walks: dict[str, Any] = {}
        self._failures = 0
        self._split_steps: Counter[str] = Counter()
        self._exact_steps = 0
        self._counted: tuple | None = None
        self._changed_kernels = False

    def before_run(self, runner: Runner) -> None:
        if len(RunnerView(runner).hooks(OOMRecoveryHook)) > 1:
            raise AdaptError('The config has OOMRecoveryHook twice. Keep one.')
        super().before_run(runner)
        self._start_afresh(RunnerView(runner).device)
        if self.memory_limit is not None:
            self._limit = memory_guard(self._device, self.memory_limit).enforce
        self._close_stop_signal()
        if get_world_size() > 1:
            self._stop_signal = StopSignal(runner.logger)

    def after_run(self, runner: Runner) -> None:
        self._close_stop_signal()
        end_offloading()
        plural = '' if self._failures == 1 else 's'
        text = f'OOMRecoveryHook recovered from {self._failures} out-of-memory error{plural}.'
        if not self._failures:
            runner.logger.info(text)
            return
        if self._exact_steps:
            text += f' Steps that recomputed or offloaded activations: {self._exact_steps}.'
        if self._split_steps:
            steps = (f'{n} in {_LOOP_NAMES[loop]}' for loop, n in self._split_steps.items())
            text += f' Steps that were split into micro-batches: {", ".join(steps)}.'
        report.warn(runner, f'{text} {self._exactness()}')

    def _exactness(self) -> str:
        return report.describe_exactness(self._split_steps['train'], self._changed_kernels)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'train', batch_idx)

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'val', batch_idx)
        self._protect_metrics(runner, 'val', batch_idx)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'test', batch_idx)
        self._protect_metrics(runner, 'test', batch_idx)

    def _protect_next_step(self, runner: Runner, loop: str, batch_idx: int) -> None:
        for layer, wrapper in ((Layer.RETRY, self._retry), (Layer.STOP, self._stop_on_failure)):
            wrap_next_call(
                runner.model, f'{loop}_step', layer, partial(wrapper, runner, loop, batch_idx)
            )

    def _protect_metrics(self, runner: Runner, loop: str, batch_idx: int) -> None:
        for metric in getattr(getattr(runner, f'{loop}_evaluator'), 'metrics', ()):
            retry = partial(self._retry_metric, runner, loop, batch_idx, metric)
            wrap_next_call(metric, 'process', Layer.RETRY, retry)
            stop = partial(self._stop_on_failure, runner, loop, batch_idx)
            wrap_next_call(metric, 'process', Layer.STOP, stop)

    def _retry_metric(
        self,
        runner: Runner,
        loop: str,
        batch_idx: int,
        metric: Any,
        process: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        loader = RunnerView(runner).loader(loop)
        step = MetricStep(runner.model, metric, process, (args, kwargs), loader)
        backoff = self._backoffs[f'{loop} {step.name}', False]
        was_split = backoff.plan is not None and backoff.plan.splits
        try:
            result = self._run(step, backoff, 'exact')
        except _GaveUpError as error:
            raise _GaveUpError(f'in {step.name}, {error}', step, error.retries) from None
        _report_cpu(runner, loop, batch_idx, step, step.name)
        if backoff.plan is not None and backoff.plan.splits and not was_split:
            size = backoff.plan.piece_size
            report.warn(
                runner, f'Memory is short in {step.name}: going on with {size} samples at a time.'
            )
        return result

    def _run(self, step: Step, backoff: Backoff, remedy: str) -> Any:
        retries = Retries(step, backoff, self._device, remedy)
        try:
            result = retries.run()
        except CannotRecoverError as error:
            problem = str(error)
        else:
            self._failures += retries.failures
            self._changed_kernels |= retries.changed_kernels
            return result
        raise _GaveUpError(problem, step, retries)

    def _retry(
        self,
        runner: Runner,
        loop: str,
        batch_idx: int,
        method: Any,
        data: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._stop_signal is not None and self._stop_signal.reason is not None:
            raise OOMRecoveryError(self._stop_signal.reason)

        def call(batch: Any) -> Any:
            return method(batch, *args, **kwargs)

        call.__wrapped__ = method  # type: ignore[attr-defined]
        loader = RunnerView(runner).loader(loop)
        common = (runner.model, call, data, loader, self._limit, self._back_up_batch)
        step: Step
        if loop == 'train':
            optim_wrapper = args[0] if args else kwargs['optim_wrapper']
            only_splits = self.remedy == 'split'
            step = TrainStep(
                *common, optim_wrapper=optim_wrapper, only_splits=only_splits, cache=self._walks
            )
        else:
            step = EvalStep(*common)
        # That a training step fits without gradients says nothing about one with them.
        backoff = self._backoffs[loop, step.has_activations]
        before = backoff.plan
        result = self._run(step, backoff, self.remedy)
        _report_cpu(runner, loop, batch_idx, step, 'the model')
        if step.batch_backup is not None and step.batch_backup.lost_a_tensor():
            self._back_up_batch = partial(BatchBackup, copy_large=True)
        if backoff.plan is not None or before is not None:
            self._report(runner, loop, batch_idx, before, backoff.plan)
        return result

    def _report(
        self,
        runner: Runner,
        loop: str,
        batch_idx: int,
        before: StepPlan | None,
        plan: StepPlan | None,
    ) -> None:
        was_split = self._split_steps['train'] > 0
        if plan is None:
            end_offloading()
        elif self._counted != (step := (loop, runner.iter, batch_idx, plan.splits)):
            self._counted = step  # an iteration may come here once for each of its pieces
            if plan.splits:
                self._split_steps[loop] += 1
            else:
                self._exact_steps += 1
        describe = partial(report.describe_change, _place(runner, loop, batch_idx), before)
        if (text := describe(plan)) == describe(before):
            return
        if loop == 'train':
            text += f' {self._exactness()}'
            if plan is not None and plan.splits and not was_split:
                text += f' {report.describe_differences(runner.model)}'
        report.warn(runner, text)

    def _stop_on_failure(
        self,
        runner: Runner,
        loop: str,
        batch_idx: int,
        step: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        try:
            return step(*args, **kwargs)
        except _GaveUpError as error:
            failure = error.with_traceback(None)
        except BaseException as error:
            reason = self._close_stop_signal()
            if reason and isinstance(error, RuntimeError) and type(error) is not OOMRecoveryError:
                raise OOMRecoveryError(reason) from error  # the peer's exit broke a collective
            raise
        retries = failure.retries

        def explain() -> str:
            loader = RunnerView(runner).loader(loop)
            describe = partial(report.describe_samples, failure.step.batch)
            is_metric = isinstance(failure.step, MetricStep)
            has_culprit = retries.culprit is not None
            sentences = (
                f'Out of memory at {_place(runner, loop, batch_idx)}, and {failure}.',
                retries.remedy_problem,
                # What a metric holds may be to blame, and not the one sample that it was at.
                describe(None, loader, batch_idx) if is_metric and has_culprit else '',
                describe(retries.culprit, loader, batch_idx),
                f'memory_limit is {format_bytes(self.memory_limit)}.' if self.memory_limit else '',
                _save(runner, loop, retries.weights_intact),
                'Use smaller inputs, AMP, activation checkpointing or more memory.'
                if has_culprit
                else 'Use a smaller batch size or more memory.',
            )
            return ' '.join(filter(None, sentences))

        if retries.trace is not None:
            runner.logger.error(f'The last attempt failed here:\n{"".join(retries.trace.format())}')
        reason = (self._stop_signal and self._stop_signal.send(explain)) or explain()
        self._close_stop_signal()
        runner.logger.error(reason)
        raise OOMRecoveryError(reason) from retries.error

    def _close_stop_signal(self) -> str | None:
        """Stop listening to the other ranks. Returns the reason if one of them has stopped."""
        signal, self._stop_signal = self._stop_signal, None
        if signal is None:
            return None
        signal.close()
        return signal.reason


def add_recovery(runner: Runner, remedy: str, memory_limit: int | None, *, is_late: bool) -> None:
    """Give the run an OOMRecoveryHook if it has none. ``is_late`` means after ``before_run``."""
    if not (hooks := RunnerView(runner).hooks(OOMRecoveryHook)):
        runner.register_hook(hook := OOMRecoveryHook(memory_limit=memory_limit, remedy=remedy))
        if is_late:
            hook.before_run(runner)
    elif remedy == 'exact':
        hooks[0].remedy = remedy


def _report_cpu(runner: Runner, loop: str, batch_idx: int, step: Step, what: str) -> None:
    for position in step.on_cpu:
        samples = report.describe_samples(
            step.batch, position, RunnerView(runner).loader(loop), batch_idx
        )
        report.warn(
            runner,
            f'The device has no room for {what} at {_place(runner, loop, batch_idx)}, so it ran '
            f'on the CPU, which rounds differently. {samples}',
        )


def _save(runner: Runner, loop: str, weights_intact: bool) -> str:
    hook = ResumeHook.of(runner)
    if hook.can_save_now and not weights_intact:
        return 'No checkpoint was saved, because the weights may be half updated.'
    return hook.save_now(runner, f'oom_iter_{runner.iter}.pth', loop)


def _place(runner: Runner, loop: str, batch_idx: int) -> str:
    if loop != 'train':
        place = f'{_LOOP_NAMES[loop]} iteration {batch_idx + 1}'
    elif not RunnerView(runner).counts_iterations:
        place = f'iteration {runner.iter + 1} (epoch {runner.epoch + 1}, batch {batch_idx + 1})'
    else:
        place = f'iteration {runner.iter + 1}'
    return f'{place} on rank {get_rank()}' if get_world_size() > 1 else place
