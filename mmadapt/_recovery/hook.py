"""The hook that lets a run survive running out of memory."""

from __future__ import annotations

import logging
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
from mmadapt._core.sizes import format_bytes, is_unset, parse_bytes
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import memory_guard, release_cached_memory
from mmadapt._recovery import report
from mmadapt._recovery.backoff import Backoff
from mmadapt._recovery.checkpoint import CheckpointOnStop
from mmadapt._recovery.errors import OOMRecoveryError
from mmadapt._recovery.retry import Retries
from mmadapt._recovery.stop_signal import StopSignal
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.interception import Layer, wrap_next_call
from mmadapt._step.step import EvalStep, Limit, Step, TrainStep

_LOOP_NAMES = {'train': 'training', 'val': 'validation', 'test': 'test'}


class _GaveUpError(Exception):
    """Carries a step that cannot be recovered out to where the run is stopped."""

    def __init__(self, problem: str, step: Step, retries: Retries) -> None:
        super().__init__(problem)
        self.step, self.retries = step, retries


@HOOKS.register_module()
class OOMRecoveryHook(CheckpointOnStop):
    """Runs a step that ran out of memory again, as micro-batches with one optimizer step.

    No sample is skipped, and the iteration count and the schedule stay as they are. The whole
    batch is tried again now and then. If the run cannot go on, the hook saves a checkpoint, stops
    every rank, and names the iteration and the sample.

    Args:
        memory_limit: Crossing this counts as running out of memory. Per rank, in bytes or as a
            string such as ``'8GiB'``. It limits torch's reserved memory on CUDA, and the process's
            resident memory on the CPU.

    Examples:
        >>> custom_hooks = [dict(type='mmadapt.OOMRecoveryHook')]
    """

    priority = 'LOWEST'

    def __init__(self, *, memory_limit: int | float | str | None = None) -> None:
        super().__init__()
        self.memory_limit = (
            None if is_unset(memory_limit) else parse_bytes(memory_limit, 'memory_limit')
        )
        self._limit: Limit = nullcontext
        self._stop_signal: StopSignal | None = None
        self._start_afresh(torch.device('cpu'))

    def _start_afresh(self, device: torch.device) -> None:
        self._device = device
        self._copy_large = self._device.type == 'cpu'
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)
        self._failures = 0
        self._split_steps: Counter[str] = Counter()
        self._training = False

    def before_run(self, runner: Runner) -> None:
        if len(RunnerView(runner).hooks(OOMRecoveryHook)) > 1:
            raise AdaptError('The config has OOMRecoveryHook twice. Keep one.')
        self._start_afresh(RunnerView(runner).device)
        if self.memory_limit is not None:
            self._limit = memory_guard(self._device, self.memory_limit).enforce
        self._close_stop_signal()
        if get_world_size() > 1:
            self._stop_signal = StopSignal(runner.logger)

    def after_run(self, runner: Runner) -> None:
        self._close_stop_signal()
        plural = '' if self._failures == 1 else 's'
        text = f'OOMRecoveryHook recovered from {self._failures} out-of-memory error{plural}.'
        if self._failures:
            steps = ', '.join(
                f'{n} in {_LOOP_NAMES[loop]}' for loop, n in self._split_steps.items()
            )
            _log(runner, f'{text} Steps run as micro-batches: {steps}.')
        else:
            runner.logger.info(text)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'train', batch_idx)

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'val', batch_idx)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'test', batch_idx)

    def _protect_next_step(self, runner: Runner, loop: str, batch_idx: int) -> None:
        for layer, wrapper in ((Layer.RETRY, self._retry), (Layer.STOP, self._stop_on_failure)):
            wrap_next_call(
                runner.model, f'{loop}_step', layer, partial(wrapper, runner, loop, batch_idx)
            )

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
        common = (runner.model, call, data, loader, self._limit, self._copy_large)
        step = (
            TrainStep(*common, optim_wrapper=args[0] if args else kwargs['optim_wrapper'])
            if loop == 'train'
            else EvalStep(*common)
        )
        backoff = self._backoffs[loop]
        plan_before = backoff.plan
        retries = Retries(step, backoff, partial(release_cached_memory, self._device))
        try:
            result = retries.run()
        except CannotRecoverError as error:
            problem = str(error)
        else:
            self._failures += retries.failures
            if step.batch_backup is not None and step.batch_backup.lost_a_tensor():
                self._copy_large = True
            if backoff.plan != plan_before:
                text = report.describe_change(_place(runner, loop, batch_idx), backoff.plan)
                if loop == 'train' and not self._split_steps[loop]:
                    text += f' {report.describe_differences(runner.model)}'
                _log(runner, text)
            if backoff.plan is not None:
                self._split_steps[loop] += 1
            return result
        raise _GaveUpError(problem, step, retries)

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
            sentences = (
                f'Out of memory at {_place(runner, loop, batch_idx)}, and {failure}.',
                report.describe_samples(failure.step.batch, retries.culprit, loader, batch_idx),
                f'memory_limit is {format_bytes(self.memory_limit)}.' if self.memory_limit else '',
                self.save_on_stop(runner, loop, retries.weights_intact),
                'Use smaller inputs, AMP, activation checkpointing or more memory.'
                if retries.culprit is not None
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


def _place(runner: Runner, loop: str, batch_idx: int) -> str:
    if loop != 'train':
        place = f'{_LOOP_NAMES[loop]} iteration {batch_idx + 1}'
    elif not RunnerView(runner).counts_iterations:
        place = f'iteration {runner.iter + 1} (epoch {runner.epoch + 1}, batch {batch_idx + 1})'
    else:
        place = f'iteration {runner.iter + 1}'
    return f'{place} on rank {get_rank()}' if get_world_size() > 1 else place


def _log(runner: Runner, text: str) -> None:
    # On the other ranks, mmengine's logger drops everything below ERROR.
    runner.logger.log(logging.ERROR if get_rank() else logging.WARNING, text)
