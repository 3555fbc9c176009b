"""Attempting a step with ever stronger remedies, and then in ever smaller pieces."""

from __future__ import annotations

import gc
import logging
import math
import traceback
from dataclasses import replace
from typing import Any

import torch
from mmengine.logging import print_log

from mmadapt import _torch
from mmadapt._core.plan import WHOLE, Remedy, StepPlan
from mmadapt._memory.limit import release_cached_memory
from mmadapt._memory.oom import RemedyError, is_from_backend, is_out_of_memory
from mmadapt._recovery.backoff import Backoff
from mmadapt._recovery.steps.base import FailedOnCpuError, SplitFirstError, Stage, Step
from mmadapt._recovery.steps.train import TrainStep
from mmadapt._step.errors import CannotRecoverError, StartOverError
from mmadapt._step.remedies import may_help, stronger_remedies

# Pressure from outside comes and goes, so one failure does not prove that a sample is too large.
TRIES_PER_SAMPLE = 5
TRIES_BEFORE_SPLITTING = 2
MOST_ATTEMPTS = 64

_BATCH_NORM_ON_ONE_VALUE = 'Expected more than 1 value per channel when training'
_BACKEND_FAILED = 'it was the library that connects the ranks, such as NCCL, that got none'
_ONEDNN_GOT_NO_MEMORY = 'could not create a primitive'


class Retries:
    """Runs one step to its end, or raises ``CannotRecoverError``.

    Args:
        step: The step.
        backoff: What earlier steps of its loop have learnt. It is updated.
        device: Where the model is.
        remedy: ``OOMRecoveryHook``'s option.
    """

    def __init__(self, step: Step, backoff: Backoff, device: torch.device, remedy: str) -> None:
        self.plan: StepPlan | None = None
        self.failures = 0
        self.error: BaseException | None = None
        """The last OOM, cut loose from the frames that hold the activations."""
        self.trace: traceback.TracebackException | None = None
        self.culprit: int | None = None
        """The position in the batch of a sample that does not fit."""
        self.weights_intact = True
        self.remedy_problem: str | None = None
        """Why a remedy could not do its work."""
        self.changed_kernels = False
        self._step = step
        self._backoff = backoff
        self._device = device
        self._remedy = remedy
        self._obstacle: str | None = None
        """Why the batch cannot be split."""
        self._exact_tries, self._most_failures = 0, MOST_ATTEMPTS
        self._failed_remedies: set[tuple[Remedy, ...]] = set()
        self._lone_failures: list[int | None] = []

    def run(self) -> Any:
        step, remembered = self._step, self._backoff.plan
        # Counted now, since the step may change the batch. Only splitting has need of it.
        count = self._count() if remembered is not None and remembered.splits else 0
        self.plan = self._backoff.first_plan(count) if remembered and not self._obstacle else None
        while True:
            verdict, plan = None, self.plan or WHOLE
            in_pieces = plan.splits or (self._remedy == 'split' and self.plan is not None)
            try:
                result = step.attempt(plan, in_pieces)
            except FailedOnCpuError as error:
                self.culprit, self.error = step.samples.start if step.samples else None, error
                raise
            except CannotRecoverError as error:
                verdict = str(error)
            except StartOverError as error:
                self._reset()
                error.is_undone = not (step.batch_backup and step.batch_backup.lost_a_tensor())
                raise
            except SplitFirstError:
                self._reset()
                step.check_retry()
                size = plan.piece_size if plan.splits else count
                self.plan = replace(plan, piece_size=size, split_first=True)
                continue
            except Exception as error:
                if is_out_of_memory(error):
                    self._note(error)
                    if is_from_backend(error):
                        verdict, in_pieces = _BACKEND_FAILED, False
                elif self._is_caused_by_lone_sample(error, count):
                    verdict = (
                        'smaller micro-batches leave a BatchNorm layer with one value per channel'
                    )
                else:
                    raise
            else:
                if self.plan is not None:
                    self._backoff.succeeded(self.plan, count)
                return result
            # Out here, since the frames of the failed attempt live as long as the except block.
            self._reset()
            is_finishing = step.stage in (Stage.FINISHING, Stage.UPDATING)
            if verdict is not None and (is_finishing or not in_pieces):
                raise CannotRecoverError(verdict)
            if is_finishing:
                raise CannotRecoverError('it was the optimizer step that failed')
            step.check_retry()
            self._obstacle = self._obstacle or verdict
            count = self._count()
            try:
                self.plan = self._next_plan(plan, count)
            except CannotRecoverError:
                if not self._fall_back_to_cpu():
                    raise

    def _fall_back_to_cpu(self) -> bool:
        position = None if self._obstacle else self.culprit
        if not self._step.fall_back_to_cpu(position):
            return False
        self.plan = None if position is None else StepPlan(piece_size=1, split_first=True)
        self.culprit, self._lone_failures = None, []
        self._most_failures = self.failures + MOST_ATTEMPTS
        return True

    def _count(self) -> int:
        """The samples in the batch, or 0 if they cannot be told apart."""
        try:
            return self._step.count()
        except CannotRecoverError as error:
            self._obstacle = self._obstacle or str(error)
            return 0

    def _next_plan(self, failed: StepPlan, count: int) -> StepPlan:
        if self._remedy == 'split':
            if self._obstacle:
                raise CannotRecoverError(self._obstacle)
            return self._smaller_plan(failed, count)
        ladder = [(), *(stronger_remedies(self._device) if self._step.has_activations else ())]
        usable = [rung for rung in ladder if not rung or rung not in self._failed_remedies]
        if failed.splits and not self._obstacle:
            return self._smaller_plan(replace(failed, remedies=usable[-1]), count)
        if not self._exact_tries and not failed.splits and failed.remedies in ladder[:-1]:
            stronger = ladder[ladder.index(failed.remedies) + 1 :]
            return StepPlan(remedies=next(rung for rung in stronger if may_help(rung, self.error)))
        self._exact_tries += 1
        # Splitting changes nothing in evaluation, so there it is the first resort.
        may_split = not self._obstacle and (
            not isinstance(self._step, TrainStep)
            or (self._remedy == 'auto' and self._step.has_activations)
        )
        tries = TRIES_BEFORE_SPLITTING if self._step.has_activations else 1
        if self._exact_tries < (tries if may_split else TRIES_PER_SAMPLE):
            return StepPlan(remedies=usable[-1], backups_on_host=True)
        if may_split:
            return self._smaller_plan(StepPlan(remedies=usable[-1]), count)
        self.culprit = 0 if count == 1 else None
        raise CannotRecoverError(self._why_not_split())

    def _why_not_split(self) -> str:
        if not isinstance(self._step, TrainStep):
            return f'{TRIES_PER_SAMPLE} attempts failed, and {self._obstacle}'
        if self._obstacle and self._remedy == 'auto':
            return f'recomputing and offloading are not enough, and {self._obstacle}'
        return "recomputing and offloading are not enough, and only remedy='auto' splits the batch"

    def _note(self, error: Exception) -> None:
        self.failures += 1
        self.trace = traceback.TracebackException.from_exception(error, lookup_lines=False)
        self.error = error
        if str(error) == _ONEDNN_GOT_NO_MEMORY:
            _stop_using_onednn()
            self.changed_kernels = True
        if isinstance(error, RemedyError):
            self.remedy_problem = str(error)
            self._failed_remedies.add((self.plan or WHOLE).remedies)
        pending: list[BaseException | None] = [error]
        while pending:
            link = pending.pop()
            if link is not None and link.__traceback__ is not None:
                link.__traceback__ = None
                pending += [link.__cause__, link.__context__]

    def _is_caused_by_lone_sample(self, error: Exception, count: int) -> bool:
        alone = count > 1 and self._step.samples is not None and len(self._step.samples) == 1
        return alone and isinstance(error, ValueError) and _BATCH_NORM_ON_ONE_VALUE in str(error)

    def _reset(self) -> None:
        """Free what the failed attempt held, and put back what it changed."""
        self.weights_intact = False
        _torch.drain_autograd()
        gc.collect()
        if self._step.stage is not Stage.UPDATING:
            try:
                self._step.undo()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise CannotRecoverError('there was no memory left to undo the attempt') from None
            self.weights_intact = True
        release_cached_memory(self._device)

    def _smaller_plan(self, plan: StepPlan, count: int) -> StepPlan:
        step = self._step
        largest = len(plan.pieces(count)[0])
        if largest > 1:
            split_first = plan.split_first or step.stage is Stage.PREPARING
            return replace(plan, piece_size=math.ceil(largest / 2), split_first=split_first)
        position = 0 if count == 1 else step.samples.start if step.samples else None
        self._lone_failures.append(position)
        if self._lone_failures[-TRIES_PER_SAMPLE:] == [position] * TRIES_PER_SAMPLE:
            self.culprit = position
            if position is None:
                raise CannotRecoverError('there is no room even before the first sample')
            raise CannotRecoverError('one sample alone does not fit')
        if self.failures >= self._most_failures:
            self.culprit = position
            raise CannotRecoverError(f'{self.failures} attempts failed, down to one sample alone')
        return replace(plan, piece_size=1, split_first=True)


def _stop_using_onednn() -> None:
    """Once its code generator has been refused memory, it fails for good on this thread."""
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    print_log(
        "torch's fast CPU library, oneDNN, stops working once it has been refused memory. The run "
        "goes on with torch's slower CPU kernels; resume it from a checkpoint to get the fast ones "
        'back.',
        logger='current',
        level=logging.WARNING,
    )
