"""Attempting a step in ever smaller pieces, until it fits."""

from __future__ import annotations

import gc
import logging
import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
from mmengine.logging import print_log

from mmadapt._core.plan import WHOLE, StepPlan
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._recovery.backoff import Backoff
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.step import SplitFirstError, Stage, Step

# Pressure from outside comes and goes, so one failure does not prove that a sample is too large.
TRIES_PER_SAMPLE = 5
MOST_ATTEMPTS = 64

_BATCH_NORM_ON_ONE_VALUE = 'Expected more than 1 value per channel when training'
_ONEDNN_GOT_NO_MEMORY = 'could not create a primitive'


class Retries:
    """Runs one step to its end, or raises ``CannotRecoverError``.

    Args:
        step: The step.
        backoff: What earlier steps of its loop have learnt. It is updated.
        release: Gives cached memory back.
    """

    def __init__(self, step: Step, backoff: Backoff, release: Callable[[], None]) -> None:
        self.plan: StepPlan | None = None
        self.failures = 0
        self.error: BaseException | None = None
        """The last OOM, cut loose from the frames that hold the activations."""
        self.trace: traceback.TracebackException | None = None
        self.culprit: int | None = None
        """The position in the batch of a sample that does not fit."""
        self.weights_intact = True
        self._step = step
        self._backoff = backoff
        self._release = release
        self._lone_failures: list[int | None] = []

    def run(self) -> Any:
        step = self._step
        if self._backoff.plan is not None:
            self.plan = self._backoff.first_plan(step.count())
        # Counted now, since the step may change the batch. The plain step has no need of it.
        count = step.count() if self.plan else 0
        while True:
            verdict = None
            try:
                result = step.attempt(self.plan)
            except CannotRecoverError as error:
                verdict = str(error)
            except SplitFirstError:
                self._reset()
                step.check_retry()
                size = self.plan.piece_size if self.plan else count
                self.plan = StepPlan(piece_size=size, split_first=True)
                continue
            except Exception as error:
                if is_out_of_memory(error):
                    self._note(error)
                elif self._is_caused_by_lone_sample(error, count):
                    verdict = 'smaller pieces leave a BatchNorm layer with one value per channel'
                else:
                    raise
            else:
                if self.plan is not None:
                    self._backoff.succeeded(self.plan, count)
                return result
            # Out here, since the frames of the failed attempt live as long as the except block.
            self._reset()
            if verdict is not None:
                raise CannotRecoverError(verdict)
            if step.stage in (Stage.FINISHING, Stage.UPDATING):
                raise CannotRecoverError('it was the optimizer step that failed')
            step.check_retry()
            count = step.count()
            self.plan = self._smaller_plan(count)

    def _note(self, error: Exception) -> None:
        self.failures += 1
        self.trace = traceback.TracebackException.from_exception(error, lookup_lines=False)
        self.error = error
        if str(error) == _ONEDNN_GOT_NO_MEMORY:
            _stop_using_onednn()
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
        _drain_autograd()
        gc.collect()
        if self._step.stage is not Stage.UPDATING:
            try:
                self._step.undo()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise CannotRecoverError('there was no memory left to undo the attempt') from None
            self.weights_intact = True
        self._release()

    def _smaller_plan(self, count: int) -> StepPlan:
        step = self._step
        plan = self.plan or WHOLE
        largest = len(plan.pieces(count)[0])
        if largest > 1:
            split_first = plan.split_first or step.stage is Stage.PREPARING
            return StepPlan(piece_size=math.ceil(largest / 2), split_first=split_first)
        position = 0 if count == 1 else step.samples.start if step.samples else None
        self._lone_failures.append(position)
        if self._lone_failures[-TRIES_PER_SAMPLE:] == [position] * TRIES_PER_SAMPLE:
            self.culprit = position
            if position is None:
                raise CannotRecoverError('there is no room even before the first sample')
            raise CannotRecoverError('one sample alone does not fit')
        if self.failures >= MOST_ATTEMPTS:
            self.culprit = position
            raise CannotRecoverError(f'{self.failures} attempts failed, down to one sample alone')
        return StepPlan(piece_size=1, split_first=True)


def _stop_using_onednn() -> None:
    """Once its code generator has been refused memory, it fails for good on this thread."""
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    print_log(
        "oneDNN does not recover from a refused allocation. The run goes on with torch's slower "
        'CPU kernels; resume it from a checkpoint to get the fast ones back.',
        logger='current',
        level=logging.WARNING,
    )


def _drain_autograd() -> None:
    """Drop the tasks that a failed backward pass leaves queued, with the graph that they hold."""
    if not torch.is_inference_mode_enabled():
        with torch.enable_grad():
            torch.zeros((), requires_grad=True).neg().backward()
