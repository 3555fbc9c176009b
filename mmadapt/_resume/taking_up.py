"""Taking a run up where its checkpoint left it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._engine.loader import index_sampler
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._resume import mid_epoch, schedule
from mmadapt._resume.draws import spare_worker_seeds, warn_of_workers
from mmadapt._resume.edits import SCHEDULE, Edit, log_edits
from mmadapt._resume.global_batch import check_global_batch
from mmadapt._resume.ranks import take_own_part
from mmadapt._resume.record import Record
from mmadapt._resume.saving import Saver, with_parts
from mmadapt._state.rng import RngState

if TYPE_CHECKING:
    from mmadapt._resume.hook import Resumable


class TakingUp:
    """Brings a resumed run from its ``before_train`` to its first new batch."""

    def __init__(self, runner: Runner, saver: Saver, hooks: Callable[[], list[Resumable]]) -> None:
        self._runner, self._saver, self._hooks = runner, saver, hooks
        self._first_sampler: Any = None
        # Kept until the epoch begins, if the run was saved inside it.
        self._pending: Record | None = None
        self._is_passing_over = False

    @property
    def is_behind(self) -> bool:
        """Whether the loop's count has yet to catch up with the weights."""
        return self._is_passing_over or self._pending is not None

    def begin(self, loaded: Record, edits: list[Edit]) -> None:
        runner, saver = self._runner, self._saver
        run, present = RunnerView(runner), with_parts(runner, saver.run, self._hooks())
        loaded = _fit_to_config(run, take_own_part(runner, loaded), present, edits)
        saver.run.ema_iter, saver.validated_iter = loaded.ema_iter, runner.iter
        self._first_sampler = _sampler(runner)
        # Where a script has built the Runner, there is no config to show its edits.
        may_be_edited = bool(edits) or not loaded.config.get('train_cfg')
        saver.changes.take_up(loaded.changes, may_be_edited)
        self._seed_new_sampler(loaded)
        spare_worker_seeds(runner, loaded.generators or {})
        warn_of_workers(runner, bool(loaded.batches_done))
        if run.counts_iterations or loaded.batches_done is not None:
            self._pending = loaded
        else:
            saver.changes.restore()
            _go_on(runner, loaded)

    def enter_epoch(self) -> None:
        runner, loaded, self._pending = self._runner, self._pending, None
        if loaded is None:
            return
        self._seed_new_sampler(loaded)
        self._saver.changes.restore()  # Only now, as the hooks have begun this epoch a second time.
        _go_on(runner, loaded)
        # The loop loads the batches that it passes over, and those draw random numbers.
        restore = RngState().restore if loaded.generators else lambda: None

        def after_each() -> None:
            for hook in self._hooks():
                hook.after_passed_batch(runner)

        def afterwards() -> None:
            self._is_passing_over = False
            restore()
            self._saver.changes.restore()
            mid_epoch.set_group_values(runner, loaded.group_values)

        if RunnerView(runner).counts_iterations:
            _before_first_batch(runner, restore)
        elif loaded.batches_done:
            self._saver.epoch_start = start = loaded.epoch_start
            self._is_passing_over = True
            runner.logger.info(
                f'Skipping the {loaded.batches_done} batches already trained in this epoch.'
            )
            mid_epoch.skip_first_batches(runner, start, loaded.batches_done, after_each, afterwards)

    def _seed_new_sampler(self, loaded: Record) -> None:
        """A mode switch that builds a loader draws a seed for it."""
        sampler = _sampler(self._runner)
        is_new = sampler is not self._first_sampler and hasattr(sampler, 'seed')
        if is_new and loaded.last_sampler_seed is not None:
            sampler.seed = loaded.last_sampler_seed


def _fit_to_config(run: RunnerView, loaded: Record, present: Record, edits: list[Edit]) -> Record:
    runner = run.runner
    resized = any(edit.is_of_batch and edit.is_by_user for edit in edits)
    check_global_batch(runner, loaded, present, resized)
    length = present.epoch_length
    known = loaded.epoch_length is not None
    recounts = length is not None and (loaded.epoch_length != length if known else resized)
    if length is not None and recounts:
        mid_epoch.set_iteration(runner, runner.epoch * length)
        loaded = replace(loaded, batches_done=None, ema_iter=0, gradients={})
        run.logger.warning(
            f'An epoch now has {length} iterations, so the run goes on from the start of '
            f'epoch {runner.epoch + 1}, as iteration {runner.iter + 1}.'
        )
    note = schedule.follow_edits(runner, edits, loaded, recounts)
    log_edits(runner, edits)
    if note:
        run.logger.warning(note)
    if not loaded.has_optimizer:
        run.logger.warning('The checkpoint has no optimizer, so its momentum starts afresh.')
    if runner.iter >= runner.max_iters:
        run.logger.warning('The checkpoint is at the end of its run: nothing is left to train.')
    elif loaded.gradients and loaded.accumulation == present.accumulation:
        mid_epoch.set_gradients(run.bare_model, loaded.gradients)
        run.logger.info('The checkpoint holds the accumulated gradients, so none is lost.')
    if loaded.ema_iter > runner.iter:
        mid_epoch.hold_ema(runner, loaded.ema_iter)
    if any(edit.path[0] in (*SCHEDULE, 'default_hooks', 'custom_hooks') for edit in edits):
        return replace(loaded, group_values=[])
    if loaded.has_stopped_early:
        runner.train_loop.stop_training = True
        run.logger.warning('The run has stopped early already: nothing is left to train.')
    return loaded


def _sampler(runner: Runner) -> Any:
    loader = runner.train_dataloader
    return index_sampler(loader) if isinstance(loader, DataLoader) else None


def _go_on(runner: Runner, loaded: Record) -> None:
    """Put the generators back, and run the validation that was next when the run was saved."""
    if loaded.generators:
        RngState.from_plain(loaded.generators).restore()
    if not loaded.validated and mid_epoch.is_validation_due(runner):
        runner.logger.info('The checkpoint was saved before its validation, which runs now.')
        runner.val_loop.run()


def _before_first_batch(runner: Runner, call: Callable[[], None]) -> None:
    """Between passing over the past batches and loading the next, the loop only calls this."""

    def train(*args: Any, **kwargs: Any) -> Any:
        patch.undo()
        call()
        return runner.model.train(*args, **kwargs)

    if runner.iter < runner.max_iters:
        patch = Patch(runner.model, 'train', train)
