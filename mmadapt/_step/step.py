"""One call of a model's training or evaluation step, which can be attempted several times."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper

from mmadapt import _torch
from mmadapt._core.plan import StepPlan
from mmadapt._engine import accumulation
from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.patch import Patch
from mmadapt._engine.rng import RngState
from mmadapt._engine.view import unwrap_model
from mmadapt._step.backup import BatchBackup, GradientBackup, ModuleBackup
from mmadapt._step.collectives import Collectives
from mmadapt._step.ddp import DdpStep
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import (
    UnsplittableError,
    count_samples,
    join_predictions,
    merge_logs,
    stacks_samples,
    take,
)

Limit = Callable[[], AbstractContextManager[Any]]


class Stage(enum.IntEnum):
    """How far an attempt has come."""

    PREPARING = enum.auto()  # taking the backup, or preprocessing the whole batch
    COMPUTING = enum.auto()
    FINISHING = enum.auto()  # averaging, unscaling and clipping: past retrying, weights untouched
    UPDATING = enum.auto()


class SplitFirstError(Exception):
    """The preprocessor's output cannot be split, so its input must be."""


class Step:
    """What training and evaluation steps share.

    Args:
        model: The runner's model, wrapped or not.
        call: Its step method, with every argument bound but the batch.
        batch: The collated batch.
        loader: The loader that made it.
        limit: Gives the context in which ``memory_limit`` holds.
        copy_large: See ``BatchBackup``.
    """

    def __init__(
        self, model: Any, call: Any, batch: Any, loader: Any, limit: Limit, copy_large: bool
    ) -> None:
        self.model = model
        self.module = unwrap_model(model)
        self.batch = batch
        self.stage = Stage.PREPARING
        self.samples: range | None = None
        """The micro-batch in progress."""
        self.batch_backup: BatchBackup | None = None
        self._call = call
        self._loader = loader
        self._limit = limit
        self._copy_large = copy_large
        self._collectives = Collectives()
        self._backups: list[Any] = []

    def count(self) -> int:
        return count_samples(self.batch, stacks_samples(self._loader))

    def attempt(self, plan: StepPlan | None) -> Any:
        self.stage, self.samples = Stage.PREPARING, None
        self._backups = []  # first, so that two sets of copies are never alive
        self._back_up(on_host=plan is not None and plan.split_first)
        if plan is None:
            return self._run_plain()
        with plan.remedies_applied(self.module):
            return self._run_in_pieces(plan)

    def _back_up(self, on_host: bool) -> None:
        self.batch_backup = BatchBackup(self.batch, self._copy_large)
        self._backups += [RngState(), self.batch_backup]

    def undo(self) -> None:
        for backup in self._backups:
            backup.restore()

    def check_retry(self) -> None:
        """Raise unless another attempt is sound."""
        self._collectives.check_retry()
        if self.batch_backup is not None and self.batch_backup.lost_a_tensor():
            raise CannotRecoverError('the failed attempt overwrote a large tensor of the batch')

    def _run_plain(self) -> Any:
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
            if len(ranges) > 1 and not plan.split_first and self._starts_with_preprocessor():
                # Padding, Mixup and random sizes then come out as they would for the whole batch.
                with self._collectives.excused_once():
                    prepared = self._preprocess()
                try:
                    pieces = [take(prepared, samples, count, None) for samples in ranges]
                except UnsplittableError as error:
                    raise SplitFirstError from error
                stack.enter_context(Patch(preprocessor, 'forward', _unchanged))
            elif isinstance(preprocessor, torch.nn.Module):
                preprocessor_backup = ModuleBackup(preprocessor, on_host=True)
            self.stage = Stage.COMPUTING
            for self.samples in ranges:
                if results and preprocessor_backup is not None:
                    preprocessor_backup.restore()  # YOLOX draws the next step's size at each call
                # Popped, since a preprocessor may leave its output in the piece.
                results.append(run(pieces.pop(0), len(self.samples) / count))
                self._collectives.check()
        self.samples = None
        return results, [len(samples) for samples in ranges]


def _unchanged(data: Any, training: bool = False) -> Any:
    return data


class EvalStep(Step):
    """A call of ``val_step`` or ``test_step``."""

    def _run_plain(self) -> Any:
        self.stage = Stage.COMPUTING
        with self._limit():
            return self._call(self.batch)

    def _preprocess(self) -> Any:
        return self.module.data_preprocessor(self.batch, False)

    def _run_in_pieces(self, plan: StepPlan) -> Any:
        with self._limit():
            return join_predictions(*self._each_piece(plan, lambda piece, _: self._call(piece)))


class TrainStep(Step):
    """A call of ``train_step``."""

    def __init__(self, *args: Any, optim_wrapper: Any) -> None:
        super().__init__(*args)
        self._optim_wrapper = optim_wrapper
        self._counts = accumulation.iteration_counts(optim_wrapper)
        self._ddp: DdpStep | None = None

    def _back_up(self, on_host: bool) -> None:
        super()._back_up(on_host)
        if self._is_sharded():
            return
        self._module_backup = ModuleBackup(self.module, on_host)
        self._backups.append(self._module_backup)
        parameters = self._module_backup.parameters
        if not isinstance(self.model, MMDistributedDataParallel):
            self._backups.append(GradientBackup(parameters, on_host))
        elif self._ddp is None:
            self._ddp = DdpStep(self.model, parameters, self._collectives)

    def _is_sharded(self) -> bool:
        """Whether something other than plain DDP spreads the model or its gradients over ranks."""
        if not isinstance(self._optim_wrapper, OptimWrapper):
            return True
        return get_world_size() > 1 and not isinstance(self.model, MMDistributedDataParallel)

    def undo(self) -> None:
        super().undo()
        accumulation.set_iteration_counts(self._optim_wrapper, self._counts)

    def check_retry(self) -> None:
        super().check_retry()
        if self._is_sharded():
            raise CannotRecoverError(f'a step of {type(self.model).__name__} cannot be retried')
        if not accumulation.has_stock_update(self._optim_wrapper):
            name = type(self._optim_wrapper).__name__
            raise CannotRecoverError(f'{name} has its own way to update, which cannot be split')
        if self._ddp is not None:
            self._ddp.check_retry()

    def _run_plain(self) -> Any:
        self.stage = Stage.COMPUTING
        with ExitStack() as limit, self._ddp.watch() if self._ddp else nullcontext():
            limit.enter_context(self._limit())

            def reached(stage: Stage) -> None:
                self._advance(stage)
                limit.close()  # our own limit must never be what leaves the weights half updated

            with self._watch_update(reached):
                return self._call(self.batch)

    @_torch.disable_dynamo  # compiled code would put the assignment off until after the update
    def _advance(self, stage: Stage) -> None:
        self.stage = max(self.stage, stage)
        if stage is Stage.UPDATING:
            self._backups = []  # there is no way back now, and the optimizer may need the room

    @contextmanager
    def _watch_update(self, reached: Callable[[Stage], None]) -> Iterator[None]:
        """Call ``reached`` before a wrapper's ``step``, and again before its optimizer's."""

        def watched(step: Callable[..., Any], stage: Stage) -> Callable[..., Any]:
            def watched_step(*args: Any, **kwargs: Any) -> Any:
                reached(stage)
                return step(*args, **kwargs)

            return watched_step

        with ExitStack() as stack:
            for wrapper in wrappers_of(self._optim_wrapper):
                stage = Stage.UPDATING
                if _torch.runs_step_hooks(wrapper.optimizer):
                    stage = Stage.FINISHING
                    stack.enter_context(
                        wrapper.optimizer.register_step_pre_hook(lambda *_: reached(Stage.UPDATING))
                    )
                stack.enter_context(Patch(wrapper, 'step', watched(wrapper.step, stage)))
            yield

    def _preprocess(self) -> Any:
        with self._optim_wrapper.optim_context(self.model):
            return self.module.data_preprocessor(self.batch, True)

    def _run_in_pieces(self, plan: StepPlan) -> Any:
        with (
            self._limit(),
            self._watch_update(_refuse_own_update),
            self._ddp.unwatched() if self._ddp else nullcontext(),
        ):
            logs, sizes = self._each_piece(plan, self._accumulate)
            merged = merge_logs(logs, sizes)
        self.stage = Stage.FINISHING
        if self._ddp is not None:
            self._ddp.hand_over(self._optim_wrapper.should_sync())
        with self._watch_update(self._advance):
            args, kwargs = self._update_options
            accumulation.finish_iteration(self._optim_wrapper, *args, **kwargs)
        return merged

    def _accumulate(self, piece: Any, share: float) -> dict:
        """Run the model's own step on one piece, with its update cut down to a backward pass."""
        calls = []

        def update_params(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            self._collectives.check()
            calls.append((args, kwargs))
            accumulation.accumulate(self._optim_wrapper, loss * share)

        if self.samples and self.samples.start:
            self._module_backup.restore_averages()
        with Patch(self._optim_wrapper, 'update_params', update_params):
            log = self._call(piece)
        if len(calls) != 1 or accumulation.iteration_counts(self._optim_wrapper) != self._counts:
            _refuse_own_update()
        self._update_options = calls[0]
        return {
            key: value.detach() if isinstance(value, torch.Tensor) else value
            for key, value in (log or {}).items()
        }


def _refuse_own_update(*_: Stage) -> None:
    raise CannotRecoverError(
        "the model's train_step cannot be split, because it does not leave the update to one "
        'call of optim_wrapper.update_params'
    )
