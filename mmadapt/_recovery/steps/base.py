"""One call of a model's step, which can be attempted several times."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.model import BaseModel, MMDistributedDataParallel

from mmadapt._core.plan import StepPlan
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import unwrap_model
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._recovery.steps import on_cpu
from mmadapt._state.backup import BatchBackup, ModuleBackup
from mmadapt._state.rng import RngState
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import (
    UnsplittableError,
    count_samples,
    join_predictions,
    stacks_samples,
    take,
)
from mmadapt._step.transcript import Transcript

Limit = Callable[[], AbstractContextManager[Any]]


class Stage(enum.IntEnum):
    """How far an attempt has come."""

    PREPARING = enum.auto()  # taking the backup, or preprocessing the whole batch
    COMPUTING = enum.auto()
    FINISHING = enum.auto()  # averaging, unscaling and clipping: past retrying, weights untouched
    UPDATING = enum.auto()


class SplitFirstError(Exception):
    """The preprocessor's output cannot be split, so its input must be."""


class FailedOnCpuError(CannotRecoverError):
    """What did not fit the device does not run on the CPU either."""


class Step:
    """What training and evaluation steps share.

    Args:
        model: The runner's model, wrapped or not.
        call: Its step method, with every argument bound but the batch.
        batch: The collated batch.
        loader: The loader that made it.
        limit: Gives the context in which ``memory_limit`` holds.
        back_up_batch: Makes a ``BatchBackup``.
    """

    def __init__(
        self,
        model: Any,
        call: Any,
        batch: Any,
        loader: Any,
        limit: Limit,
        back_up_batch: Callable[[Any], BatchBackup],
    ) -> None:
        self.model = model
        self.module = unwrap_model(model)
        self.batch = batch
        self.stage = Stage.PREPARING
        self.samples: range | None = None
        """The micro-batch in progress."""
        self.on_cpu: list[int | None] = []
        """The positions of the samples that run on the CPU. None stands for the whole batch."""
        self.batch_backup: BatchBackup | None = None
        self._call = call
        self._loader = loader
        self._limit = limit
        self._back_up_batch = back_up_batch
        self._transcript = Transcript(keeps_results=isinstance(model, MMDistributedDataParallel))
        self._backups: list[Any] = []

    def count(self) -> int:
        return count_samples(self.batch, stacks_samples(self._loader))

    @property
    def has_activations(self) -> bool:
        """Whether there is anything for an exact remedy to act on."""
        return False

    def fall_back_to_cpu(self, position: int | None) -> bool:
        """Have later attempts run this sample on the CPU. Returns whether that is a change."""
        return False

    def attempt(self, plan: StepPlan, in_pieces: bool) -> Any:
        """Run the model's own step on the batch, or ``in_pieces``, even if there is only one."""
        self.stage, self.samples = Stage.PREPARING, None
        self._backups = []  # first, so that two sets of copies are never alive
        self._back_up(plan.split_first or plan.backups_on_host, in_pieces)
        with plan.remedies_applied(self.module):
            return self._run_in_pieces(plan) if in_pieces else self._run_whole()

    def _back_up(self, on_host: bool, in_pieces: bool) -> None:
        self.batch_backup = self._back_up_batch(self.batch)
        self._backups += [RngState(), self.batch_backup]

    def undo(self) -> None:
        for backup in self._backups:
            backup.restore()

    def check_retry(self) -> None:
        """Raise unless another attempt is sound."""
        if problem := self._transcript.problem:
            raise CannotRecoverError(problem)
        if self.batch_backup is not None and self.batch_backup.lost_a_tensor():
            raise CannotRecoverError('the failed attempt overwrote a large tensor of the batch')

    def _run_whole(self) -> Any:
        raise NotImplementedError

    def _run_in_pieces(self, plan: StepPlan) -> Any:
        raise NotImplementedError

    def _preprocess(self) -> Any:
        raise NotImplementedError

    def _starts_with_preprocessor(self) -> bool:
        function = getattr(inspect.unwrap(self._call), '__func__', None)
        if function in (MMDistributedDataParallel.val_step, MMDistributedDataParallel.test_step):
            function = getattr(getattr(self.module, function.__name__), '__func__', None)
        return function in (
            MMDistributedDataParallel.train_step,
            BaseModel.train_step,
            BaseModel.val_step,
            BaseModel.test_step,
        )

    def _each_piece(
        self, plan: StepPlan, run: Callable[[Any, float], Any]
    ) -> tuple[list, list[int]]:
        """Call ``run(micro_batch, share)`` on each piece. Returns the results and the sizes."""
        count, stacked = self.count(), stacks_samples(self._loader)
        ranges = plan.pieces(count)
        pieces = [take(self.batch, samples, count, stacked) for samples in ranges]
        preprocessor = getattr(self.module, 'data_preprocessor', None)
        preprocessor_backup = None
        results: list[Any] = []
        with ExitStack() as stack:
            # On several ranks it may talk, as YOLOX's does, which only the whole batch may.
            is_separate = len(ranges) > 1 or get_world_size() > 1
            if is_separate and not plan.split_first and self._starts_with_preprocessor():
                # Padding, Mixup and random sizes then come out as they would for the whole batch.
                prepared = self._preprocess()
                try:
                    pieces = [take(prepared, samples, count, None) for samples in ranges]
                except UnsplittableError as error:
                    raise SplitFirstError from error
                stack.enter_context(Patch(preprocessor, 'forward', _unchanged))
            elif isinstance(preprocessor, torch.nn.Module):
                preprocessor_backup = ModuleBackup(preprocessor, on_host=True)
            self.stage = Stage.COMPUTING
            stack.enter_context(self._transcript.silence())
            for self.samples in ranges:
                if results and preprocessor_backup is not None:
                    preprocessor_backup.restore()  # YOLOX draws the next step's size at each call
                # Popped, since a preprocessor may leave its output in the piece.
                results.append(run(pieces.pop(0), len(self.samples) / count))
                self._transcript.check_silence()
        self.samples = None
        return results, [len(samples) for samples in ranges]


def _unchanged(data: Any, training: bool = False) -> Any:
    return data


class EvalStep(Step):
    """A call of ``val_step`` or ``test_step``."""

    def fall_back_to_cpu(self, position: int | None) -> bool:
        is_new = position not in self.on_cpu and None not in self.on_cpu
        if is_new and on_cpu.tensor_on_device(self._to_move(self.batch)) is not None:
            self.on_cpu.append(position)
            return True
        return False

    def _to_move(self, batch: Any) -> Any:
        """The model's preprocessor then leaves the batch on the CPU."""
        return self.module

    def _call_where_it_fits(self, batch: Any) -> Any:
        position = self.samples.start if self.samples else None
        if position not in self.on_cpu:
            return self._call(batch)
        try:
            with on_cpu.on_cpu(self._to_move(batch)):
                outputs = self._call(batch)
        except CannotRecoverError:
            raise
        except Exception as error:
            problem = 'the host has no room' if is_out_of_memory(error) else f'it fails: {error}'
            raise FailedOnCpuError(
                f'it does not fit the device, and on the CPU {problem}'
            ) from error
        # Predictions stay, since they may be what was too large. Tensors are joined, though.
        like = on_cpu.tensor_on_device(self.module) if torch.is_tensor(outputs) else None
        return outputs if like is None else on_cpu.to_device(outputs, like)

    def _run_whole(self) -> Any:
        self.stage = Stage.COMPUTING
        with self._limit(), self._transcript.following():
            outputs = self._call_where_it_fits(self.batch)
        self._transcript.check_caught_up()
        return outputs

    def _preprocess(self) -> Any:
        return self.module.data_preprocessor(self.batch, False)

    def _run_in_pieces(self, plan: StepPlan) -> Any:
        with self._limit(), self._transcript.following():
            pieces = self._each_piece(plan, lambda piece, _: self._call_where_it_fits(piece))
            return join_predictions(*pieces)
