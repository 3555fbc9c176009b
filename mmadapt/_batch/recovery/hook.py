"""The hook that lets a run survive running out of memory."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop

from mmadapt._batch.guard import memory_guard, trim_heap
from mmadapt._batch.recovery import report
from mmadapt._batch.recovery.errors import CannotRecoverError, OOMRecoveryError
from mmadapt._batch.recovery.override import Override
from mmadapt._batch.recovery.ranks import Alarm
from mmadapt._batch.recovery.retry import Retries
from mmadapt._batch.recovery.sizing import Sizing
from mmadapt._batch.recovery.step import EvalStep, Limit, Step, TrainStep
from mmadapt._batch.trial import model_device
from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import format_bytes, is_unset, parse_bytes
from mmadapt._engine import midway
from mmadapt._engine.adapt import is_resumed
from mmadapt._engine.optim import accumulation_of, wrappers_of

_RECORD_KEY = 'mmadapt_oom'
_LOOP_NAMES = {'train': 'training', 'val': 'validation', 'test': 'test'}


@HOOKS.register_module()
class OOMRecoveryHook(Hook):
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
        self.memory_limit = (
            None if is_unset(memory_limit) else parse_bytes(memory_limit, 'memory_limit')
        )
        self._limit: Limit = nullcontext
        self._alarm: Alarm | None = None
        self._override: Override | None = None
        self._resumed_record: dict | None = None
        self._start_afresh(torch.device('cpu'))

    def _start_afresh(self, device: torch.device) -> None:
        self._device = device
        self._copy_large = self._device.type == 'cpu'
        self._sizings: dict[str, Sizing] = defaultdict(Sizing)
        self._failures = 0
        self._split_steps: Counter[str] = Counter()
        self._training = False

    def before_run(self, runner: Any) -> None:
        if sum(isinstance(hook, OOMRecoveryHook) for hook in runner.hooks) > 1:
            raise AdaptError('The config has OOMRecoveryHook twice. Keep one.')
        self._start_afresh(model_device(runner))
        if self.memory_limit is not None:
            self._limit = memory_guard(self._device, self.memory_limit).enforce
        self._close_alarm()
        if get_world_size() > 1:
            self._alarm = Alarm(runner.logger)

    def after_run(self, runner: Any) -> None:
        self._close_alarm()
        plural = '' if self._failures == 1 else 's'
        text = f'OOMRecoveryHook recovered from {self._failures} out-of-memory error{plural}.'
        if self._failures:
            steps = ', '.join(
                f'{n} in {_LOOP_NAMES[loop]}' for loop, n in self._split_steps.items()
            )
            _log(runner, f'{text} Steps run as micro-batches: {steps}.')
        else:
            runner.logger.info(text)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self._resumed_record = checkpoint.get('meta', {}).get(_RECORD_KEY)

    def before_train(self, runner: Any) -> None:
        self._training = True

    def after_train(self, runner: Any) -> None:
        self._training = False

    def before_train_epoch(self, runner: Any) -> None:
        self._epoch_start = midway.SchedulePosition(runner)
        record, self._resumed_record = self._resumed_record, None
        if not record or not is_resumed(runner) or not record['batches_done']:
            return
        if (record['epoch_start'], record['epoch_length']) == (
            runner.iter,
            len(runner.train_dataloader),
        ):
            runner.logger.info(
                f'Passing over the {record["batches_done"]} batches of this epoch that were '
                'trained before memory ran out.'
            )
            midway.skip_first_batches(runner, record['batches_done'])

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'train', batch_idx)

    def before_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'val', batch_idx)

    def before_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self._protect_next_step(runner, 'test', batch_idx)

    def _protect_next_step(self, runner: Any, loop: str, batch_idx: int) -> None:
        """Wrap one call only, so that the model is as it was for probes, copies and checkpoints."""
        if self._override is not None:
            self._override.undo()
        model, name = runner.model, f'{loop}_step'
        method = getattr(model, name)
        loader = getattr(runner, f'{loop}_dataloader')

        def protected(data: Any, *args: Any, **kwargs: Any) -> Any:
            override.undo()

            def call(batch: Any) -> Any:
                return method(batch, *args, **kwargs)

            call.__wrapped__ = method  # type: ignore[attr-defined]
            common = (model, call, data, loader, self._limit, self._copy_large)
            step = (
                TrainStep(*common, optim_wrapper=args[0] if args else kwargs['optim_wrapper'])
                if loop == 'train'
                else EvalStep(*common)
            )
            try:
                return self._run(runner, loop, batch_idx, step)
            except BaseException as error:
                reason = self._close_alarm()
                if (
                    reason
                    and isinstance(error, RuntimeError)
                    and type(error) is not OOMRecoveryError
                ):
                    raise OOMRecoveryError(reason) from error  # the peer's exit broke a collective
                raise

        self._override = override = Override(model, name, protected)

    def _run(self, runner: Any, loop: str, batch_idx: int, step: Step) -> Any:
        if self._alarm is not None and self._alarm.reason is not None:
            raise OOMRecoveryError(self._alarm.reason)
        sizing = self._sizings[loop]
        plan_before = sizing.plan
        retries = Retries(step, sizing, self._release)
        try:
            result = retries.run()
        except CannotRecoverError as error:
            problem = str(error)
        else:
            self._failures += retries.failures
            if step.batch_record is not None and step.batch_record.lost_a_tensor():
                self._copy_large = True
            if sizing.plan != plan_before:
                text = report.describe_change(_place(runner, loop, batch_idx), sizing.plan)
                if loop == 'train' and not self._split_steps[loop]:
                    text += f' {report.describe_differences(runner.model)}'
                _log(runner, text)
            if sizing.plan is not None:
                self._split_steps[loop] += 1
            return result

        def explain() -> str:
            loader = getattr(runner, f'{loop}_dataloader')
            sentences = (
                f'Out of memory at {_place(runner, loop, batch_idx)}, and {problem}.',
                report.describe_samples(step.batch, retries.culprit, loader, batch_idx),
                f'memory_limit is {format_bytes(self.memory_limit)}.' if self.memory_limit else '',
                self._save(runner, loop, retries.weights_intact),
                'Use smaller inputs, AMP, activation checkpointing or more memory.'
                if retries.culprit is not None
                else 'Use a smaller batch size or more memory.',
            )
            return ' '.join(filter(None, sentences))

        if retries.trace is not None:
            runner.logger.error(f'The last attempt failed here:\n{"".join(retries.trace.format())}')
        reason = (self._alarm and self._alarm.sound(explain)) or explain()
        runner.logger.error(reason)
        raise OOMRecoveryError(reason) from retries.error

    def _save(self, runner: Any, loop: str, weights_intact: bool) -> str:
        """Write a checkpoint if that is sound, and say what was done."""
        if not self._training:
            return ''
        if not weights_intact:
            return 'No checkpoint was saved, because the weights may be half updated.'
        if _is_sharded(runner):
            return 'No checkpoint was saved, because one rank does not hold all of the state.'
        position, meta = midway.SchedulePosition(runner), {}
        if loop == 'train' and isinstance(runner.train_loop, EpochBasedTrainLoop):
            # mmengine can only resume an epoch from its start, so the schedule must stand there.
            position = self._epoch_start
            only_in_gradients = runner.iter % accumulation_of(runner.optim_wrapper)
            meta[_RECORD_KEY] = dict(
                epoch_start=position.iter,
                epoch_length=len(runner.train_dataloader),
                batches_done=max(0, runner.iter - only_in_gradients - position.iter),
            )
        try:
            runner.model.zero_grad()
            self._release()
            if loop == 'val':
                midway.leave_validation(runner)
            path = midway.save_from_this_rank(runner, position, f'oom_iter_{runner.iter}.pth', meta)
        except Exception as error:  # the OOM is the news, so this must not replace it
            return f'Saving a checkpoint failed too ({type(error).__name__}: {error}).'
        return f'Saved {path}; continue from it with --resume.'

    def _release(self) -> None:
        trim_heap()
        if self._device.type == 'cuda':
            torch.cuda.empty_cache()

    def _close_alarm(self) -> str | None:
        """Stop listening to the other ranks. Returns the reason if one of them has stopped."""
        alarm, self._alarm = self._alarm, None
        if alarm is None:
            return None
        alarm.close()
        return alarm.reason


def _is_sharded(runner: Any) -> bool:
    if get_world_size() == 1:
        return False
    optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
    return not isinstance(runner.model, MMDistributedDataParallel) or any(
        hasattr(optimizer, 'consolidate_state_dict') for optimizer in optimizers
    )


def _place(runner: Any, loop: str, batch_idx: int) -> str:
    if loop != 'train':
        place = f'{_LOOP_NAMES[loop]} iteration {batch_idx + 1}'
    elif isinstance(runner.train_loop, EpochBasedTrainLoop):
        place = f'iteration {runner.iter + 1} (epoch {runner.epoch + 1}, batch {batch_idx + 1})'
    else:
        place = f'iteration {runner.iter + 1}'
    return f'{place} on rank {get_rank()}' if get_world_size() > 1 else place


def _log(runner: Any, text: str) -> None:
    # On the other ranks, mmengine's logger drops everything below ERROR.
    runner.logger.log(logging.ERROR if get_rank() else logging.WARNING, text)
