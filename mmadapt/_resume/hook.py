"""The hook that writes a run's progress into its checkpoints, and takes the run up from there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmadapt._core.rescale import Rescaled
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._resume import mid_epoch, schedule
from mmadapt._resume.edits import Edit, check_optimizer_kinds, log_edits, review_edits
from mmadapt._resume.global_batch import check_against_plan, check_global_batch
from mmadapt._resume.newest import choose_checkpoint, folders_of
from mmadapt._resume.record import Record, read_record
from mmadapt._resume.skip import skip_trained_batches
from mmadapt._resume.writing import CheckpointWriter, remove_drafts
from mmadapt._state.rng import RngState


class Resumable(Hook):
    """A hook under which a run resumes as itself. Overrides call ``super()`` first."""

    def before_run(self, runner: Runner) -> None:
        ResumeHook.of(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        ResumeHook.of(runner)

    def before_train(self, runner: Runner) -> None:
        skip_trained_batches(runner)
        ResumeHook.of(runner)

    def add_to_record(self, runner: Runner, record: Record) -> None:
        """Called at each save, and on resuming. Own state goes into ``record.parts``."""


def resumed_record(runner: Runner) -> Record | None:
    """In ``before_train``, the record that the run goes on from. ``load_from`` is a new run."""
    run = RunnerView(runner)
    return next((hook.loaded for hook in run.hooks(ResumeHook) if run.is_resumed), None)


def review(runner: Runner, rescaled: Rescaled, changes_then: Sequence[Mapping[str, Any]]) -> None:
    """Check the edits to a resumed run's config, before it is adapted to ``rescaled``."""
    if loaded := resumed_record(runner):
        hook = ResumeHook.of(runner)
        hook.edits = review_edits(runner, loaded, hook.command_line, rescaled, changes_then)


def check_plan(runner: Runner) -> None:
    """Check a resumed run's global batch now, before other hooks meet a plan's new loader."""
    if loaded := resumed_record(runner):
        check_against_plan(loaded, _with_parts(runner, _describe(RunnerView(runner), None)))


class ResumeHook(Hook):
    """``mmadapt train`` and each :class:`Resumable` attach it. It is never part of a config.

    Attributes:
        command_line: The option behind each setting that ``mmadapt train`` has overridden.
        epoch_start: The iterations before the epoch that is under way, if one is.
    """

    # It must see the run as all other hooks have left it.
    priority = 'LOWEST'

    def __init__(self) -> None:
        self.command_line: dict[str, str] | None = None
        self.loaded: Record | None = None
        self.edits: list[Edit] | None = None
        self.epoch_start: int | None = None
        self.writer: CheckpointWriter | None = None
        self._run: Record | None = None
        self._validated_iter: int | None = None

    @classmethod
    def of(cls, runner: Runner) -> ResumeHook:
        """The Runner's own. One attached during a call of the hooks still gets that call."""
        if hooks := RunnerView(runner).hooks(cls):
            return hooks[0]
        hook = cls()
        if isinstance(runner, Runner):  # FlexibleRunner leaves checkpoints to its strategy.
            runner.register_hook(hook)
        return hook

    def before_run(self, runner: Runner) -> None:
        choose_checkpoint(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.loaded, self.edits = read_record(runner, checkpoint), None
        if runner._resume and _has_known_loop(runner):
            check_optimizer_kinds(runner, self.loaded)
            mid_epoch.restore_order(runner, self.loaded)  # before any hook builds on the loader

    def before_train(self, runner: Runner) -> None:
        run, loaded = RunnerView(runner), resumed_record(runner)
        self.loaded = None
        self.writer = self.writer or CheckpointWriter(runner)
        if get_rank() == 0:
            remove_drafts(folders_of(runner))
        if not _has_known_loop(runner):
            return
        if loaded and not runner._resume:  # Runner.resume was called by hand.
            mid_epoch.restore_sampler_seed(runner, loaded)
        self._run = _describe(run, self.command_line)
        if loaded is None:
            return
        loaded = self._take_up(run, loaded, _with_parts(runner, self._run))
        self._run.ema_iter = loaded.ema_iter
        self._validated_iter = runner.iter
        if run.counts_iterations or loaded.batches_done is not None:
            self.loaded = loaded
        else:
            _go_on(runner, loaded)

    def before_train_epoch(self, runner: Runner) -> None:
        loaded, self.loaded = self.loaded, None
        self.epoch_start = runner.iter
        if loaded is None or self._run is None:
            return
        _go_on(runner, loaded)
        # The loop loads the batches that it passes over, and those draw random numbers.
        restore = RngState().restore if loaded.generators else lambda: None
        if RunnerView(runner).counts_iterations:
            _before_first_batch(runner, restore)
        elif loaded.batches_done:
            self.epoch_start = loaded.epoch_start
            runner.logger.info(
                f'Passing over the {loaded.batches_done} batches of this epoch that are trained.'
            )
            mid_epoch.skip_first_batches(runner, loaded.epoch_start, loaded.batches_done, restore)

    def after_train_epoch(self, runner: Runner) -> None:
        self.epoch_start = None

    def before_val(self, runner: Runner) -> None:
        self._validated_iter = runner.iter

    def after_train(self, runner: Runner) -> None:
        self._run = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._run is None:
            record = _with_parts(runner, Record(world_size=get_world_size()))
            if record.is_planned:  # Saved after training. A plan still wants proof of its batch.
                record.write_into(checkpoint)
            return
        run, meta = RunnerView(runner), checkpoint['meta']
        record = replace(self._run, validated=self._validated_iter == meta['iter'])
        by_epoch = not run.counts_iterations
        if by_epoch and self.epoch_start is not None and meta['epoch'] == runner.epoch:
            record.epoch_start, record.validated = self.epoch_start, True
            record.batches_done = meta['iter'] - self.epoch_start
        if get_world_size() == 1:  # The other ranks have their own of both, and take no part here.
            record.generators = RngState().to_plain()
            if 'optimizer' in checkpoint and run.accumulation > 1:
                record.gradients = mid_epoch.gradients_of(run.bare_model)
        _with_parts(runner, record).write_into(checkpoint)
        if runner._randomness_cfg.get('diff_rank_seed'):
            meta['seed'] -= get_rank()  # mmengine takes it for that of rank 0.

    def _take_up(self, run: RunnerView, loaded: Record, present: Record) -> Record:
        runner, edits = run.runner, self.edits
        if edits is None:  # No hook has adapted the config.
            edits = review_edits(runner, loaded, self.command_line)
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
        return loaded if get_world_size() == 1 else replace(loaded, generators=None)


def _has_known_loop(runner: Runner) -> bool:
    return isinstance(runner._train_loop, (EpochBasedTrainLoop, IterBasedTrainLoop))


def _describe(run: RunnerView, command_line: dict[str, str] | None) -> Record:
    """What stays the same throughout a run."""
    loader = run.loader()
    size = getattr(getattr(loader, 'batch_sampler', None), 'batch_size', None)
    ranks = get_world_size()
    return Record(
        world_size=ranks,
        global_batch_size=size * ranks * run.accumulation if isinstance(size, int) else None,
        accumulation=run.accumulation,
        epoch_length=None if run.counts_iterations else len(loader),
        sampler_seed=mid_epoch.sampler_seed(loader),
        command_line=command_line or {},
    )


def _with_parts(runner: Runner, record: Record) -> Record:
    record = replace(record, parts={})
    for hook in RunnerView(runner).hooks(Resumable):
        hook.add_to_record(runner, record)
    return record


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
