"""One call of ``train_step``, which can be attempted several times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from mmengine.dist import get_world_size
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper

from mmadapt import _torch
from mmadapt._core.plan import StepPlan
from mmadapt._engine import accumulation
from mmadapt._engine.optim import accumulation_of, wrappers_of
from mmadapt._engine.patch import Patch
from mmadapt._recovery.steps.base import Stage, Step
from mmadapt._recovery.steps.ddp import DdpStep
from mmadapt._recovery.steps.gradients import GradientProgress
from mmadapt._state.backup import GradientBackup, ModuleBackup
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import merge_logs


class TrainStep(Step):
    """A call of ``train_step``.

    Args:
        only_splits: Whether no retry will be exact, so that a failed pass is of no use.
        cache: See ``ModuleBackup``.
    """

    def __init__(self, *args: Any, optim_wrapper: Any, only_splits: bool, cache: dict) -> None:
        super().__init__(*args)
        self._cache = cache
        self._optim_wrapper = optim_wrapper
        self._only_splits = only_splits
        self._counts = accumulation.iteration_counts(optim_wrapper)
        self._is_retry = False
        is_ddp = isinstance(self.model, MMDistributedDataParallel)
        self._gradients = GradientProgress(self.model if is_ddp else None)
        self._ddp = DdpStep(self.model, self._gradients, self._transcript) if is_ddp else None

    @property
    def has_activations(self) -> bool:
        return torch.is_grad_enabled()

    def _back_up(self, on_host: bool, in_pieces: bool) -> None:
        super()._back_up(on_host, in_pieces)
        if self._is_sharded():
            return
        self._module_backup = ModuleBackup(self.module, on_host, self._cache)
        self._backups.append(self._module_backup)
        parameters = self._module_backup.parameters
        self._gradients.begin(parameters)
        if self._ddp is None and (in_pieces or self._needs_copy_of_gradients()):
            self._backups.append(GradientBackup(parameters, on_host))
        else:
            self._backups.append(self._gradients)

    def _needs_copy_of_gradients(self) -> bool:
        if not self._gradients.had_gradients() or not torch.is_grad_enabled():
            return False
        return (
            self._only_splits
            # Those of earlier iterations must be whole even if this one is given up.
            or accumulation_of(self._optim_wrapper) > 1
            # Only of the stock step is it known that it does nothing but add to them.
            or not (self._starts_with_preprocessor() and self._gradients.are_dense())
            or not accumulation.has_stock_update(self._optim_wrapper)
        )

    def _is_sharded(self) -> bool:
        """Whether something other than plain DDP spreads the model or its gradients over ranks."""
        if not isinstance(self._optim_wrapper, OptimWrapper):
            return True
        return get_world_size() > 1 and not isinstance(self.model, MMDistributedDataParallel)

    def undo(self) -> None:
        self._is_retry = True
        super().undo()
        accumulation.set_iteration_counts(self._optim_wrapper, self._counts)

    def check_retry(self) -> None:
        super().check_retry()
        if self._is_sharded():
            raise CannotRecoverError(f'a step of {type(self.model).__name__} cannot be retried')
        self._gradients.check_untouched(())
        if self._ddp is not None:
            self._ddp.check_retry()
            if self._only_splits:
                self._ddp.check_plain_options()

    def _run_whole(self) -> Any:
        self.stage = Stage.COMPUTING
        with ExitStack() as computing, self._ddp.watch() if self._ddp else nullcontext():
            # These end before the update: our own limit must never leave the weights half updated.
            computing.enter_context(self._limit())
            if self._ddp is not None:
                computing.enter_context(self._transcript.following())
                computing.enter_context(self._gradients.counting())
            if self._gradients.delivered:
                computing.enter_context(self._gradients.skipping(self.module, is_exact=True))
            with self._watch_update(partial(self._finish_computing, computing)):
                logs = self._call(self.batch)
            self._finish_computing(computing, self.stage)
        return logs

    @_torch.disable_dynamo
    def _finish_computing(self, computing: ExitStack, stage: Stage) -> None:
        computing.close()
        if self._is_retry and self.stage is Stage.COMPUTING:
            self._transcript.check_caught_up()
            self._gradients.check_untouched(self._gradients.delivered)
            if self._ddp is not None:
                self._ddp.check_averaged()
        self._advance(stage)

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
                    optimizer = wrapper.optimizer
                    stack.enter_context(
                        optimizer.register_step_pre_hook(lambda *_: reached(Stage.UPDATING))
                        if _torch.KEEPS_STEP_HOOKS
                        else Patch(optimizer, 'step', watched(optimizer.step, Stage.UPDATING))
                    )
                stack.enter_context(Patch(wrapper, 'step', watched(wrapper.step, stage)))
            yield

    def _preprocess(self) -> Any:
        with self._optim_wrapper.optim_context(self.model):
            return self.module.data_preprocessor(self.batch, True)

    def _run_in_pieces(self, plan: StepPlan) -> Any:
        if not accumulation.has_stock_update(self._optim_wrapper):
            name = type(self._optim_wrapper).__name__
            raise CannotRecoverError(f'{name} has its own way to update, which cannot be split')
        with (
            self._limit(),
            self._transcript.following(),
            self._watch_update(_refuse_own_update),
            self._ddp.unwatched() if self._ddp else nullcontext(),
        ):
            logs, sizes = self._each_piece(plan, self._accumulate)
            merged = merge_logs(logs, sizes)
        self.stage = Stage.FINISHING
        if self._ddp is not None:
            self._ddp.hand_over(self._optim_wrapper.should_sync())
        else:
            self._gradients.check_untouched(self._gradients.delivered)
        with self._watch_update(self._advance):
            args, kwargs = self._update_options
            accumulation.finish_iteration(self._optim_wrapper, *args, **kwargs)
        return merged

    def _accumulate(self, piece: Any, share: float) -> dict:
        """Run the model's own step on one piece, with its update cut down to a backward pass."""
        wrapper, calls = self._optim_wrapper, []

        def update_params(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            self._transcript.check_silence()
            calls.append((args, kwargs))
            OptimWrapper.update_params(wrapper, loss)

        if self.samples and self.samples.start:
            self._module_backup.restore_frozen()
        with (
            Patch(wrapper, 'update_params', update_params),
            accumulation.weighted(wrapper, share),
            accumulation.without_update(wrapper, _refuse_own_update),
            self._gradients.skipping(self.module, is_exact=False)
            if self._ddp is None and self._gradients.delivered
            else nullcontext(),
        ):
            log = self._call(piece)
            if len(calls) != 1 or accumulation.iteration_counts(wrapper) != [self._counts[0] + 1]:
                _refuse_own_update()
        self._update_options = calls[0]
        return {
            key: value.detach() if isinstance(value, torch.Tensor) else value
            for key, value in (log or {}).items()
        }


def _refuse_own_update(*_: Any, **__: Any) -> NoReturn:
    raise CannotRecoverError(
        "the model's train_step cannot be split, because it does not leave the update to one "
        'call of optim_wrapper.update_params'
    )
