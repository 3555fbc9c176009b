"""The hook that writes a run's progress into its checkpoints, and takes the run up from there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmadapt._core.edits import Edit
from mmadapt._core.errors import AdaptError
from mmadapt._core.rescale import Rescaled
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._resume import mid_epoch, schedule
from mmadapt._resume.edits import NEW_RUN, check_optimizer_kinds, log_edits, review_edits
from mmadapt._resume.record import PROGRESS_KEY, Progress, read_progress
from mmadapt._state.rng import RngState


class ResumeHook(Hook):
    """``mmadapt train`` and mmadapt's hooks attach this one. It is never part of a config.

    Attributes:
        command_line: The option behind each setting that ``mmadapt train`` has overridden.
        epoch_start: The iterations before the epoch that is under way, if one is.
        stop: What differs from the present in the next checkpoint, if a failure writes it.
    """

    # It must see the run as all other hooks have left it.
    priority = 'LOWEST'
    batch_size_rules: Mapping[str, str] = {}

    def __init__(self) -> None:
        self.command_line: dict[str, str] | None = None
        self.stop: dict[str, Any] = {}
        self._loaded: Progress | None = None
        self._edits: list[Edit] | None = None
        self._run: Progress | None = None
        self.epoch_start: int | None = None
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

    def review(
        self, runner: Runner, rescaled: Rescaled, changes_then: Sequence[Mapping[str, Any]]
    ) -> None:
        """Check the edits to a resumed run's config, before it is adapted to ``rescaled``."""
        if self._loaded is not None:
            arguments = (self._loaded, self.command_line, rescaled, changes_then)
            self._edits = review_edits(runner, *arguments)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._loaded, self._edits = read_progress(runner, checkpoint), None
        if runner._resume and _has_known_loop(runner):
            check_optimizer_kinds(runner, self._loaded)
            mid_epoch.restore_order(runner, self._loaded)  # before any hook builds on the loader

    def before_train(self, runner: Runner) -> None:
        run, loaded = RunnerView(runner), self._loaded
        self._loaded = None
        if not _has_known_loop(runner):
            return
        self._run = _describe(run, self.command_line)
        if loaded is None or not run.is_resumed:
            return
        if not runner._resume:  # Runner.resume was called by hand.
            mid_epoch.restore_sampler_seed(runner, loaded)
            self._run = _describe(run, self.command_line)
        self._loaded = loaded = self._take_up(run, loaded, self._run)
        self._run.ema_iter = loaded.ema_iter
        self._validated_iter = runner.iter
        if not run.counts_iterations and loaded.batches_done is None:
            self._loaded = None
            _go_on(runner, loaded)

    def before_train_epoch(self, runner: Runner) -> None:
        loaded, self._loaded = self._loaded, None
        self.epoch_start = runner.iter
        if loaded is None or self._run is None:
            return
        _go_on(runner, loaded)
        # The loop loads the batches that it passes over, and those draw random numbers.
        restore = RngState().restore if _has_generators(loaded) else lambda: None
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
        if self._run is not None:
            self._validated_iter = runner.iter

    def after_train(self, runner: Runner) -> None:
        self._run = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._run is None:
            return
        run, meta = RunnerView(runner), checkpoint['meta']
        progress = replace(self._run, validated=self._validated_iter == meta['iter'])
        by_epoch = not run.counts_iterations
        if by_epoch and self.epoch_start is not None and meta['epoch'] == runner.epoch:
            progress.epoch_start, progress.validated = self.epoch_start, True
            progress.batches_done = meta['iter'] - self.epoch_start
        if get_world_size() == 1:  # The other ranks have their own of both, and take no part here.
            progress.generators = RngState().to_plain()
            if 'optimizer' in checkpoint and run.accumulation > 1:
                progress.gradients = mid_epoch.gradients_of(run.bare_model)
        checkpoint[PROGRESS_KEY] = replace(progress, **self.stop).to_plain()
        if runner._randomness_cfg.get('diff_rank_seed'):
            meta['seed'] -= get_rank()  # mmengine takes it for that of rank 0.

    def _take_up(self, run: RunnerView, loaded: Progress, present: Progress) -> Progress:
        runner, edits = run.runner, self._edits
        if edits is None:
            edits = review_edits(runner, loaded, self.command_line)
        resized = any(edit.is_of_batch and edit.is_by_user for edit in edits)
        _check_global_batch(run, loaded, present, resized)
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
        return loaded


def _has_known_loop(runner: Runner) -> bool:
    return isinstance(runner._train_loop, (EpochBasedTrainLoop, IterBasedTrainLoop))


def _describe(run: RunnerView, command_line: dict[str, str] | None) -> Progress:
    """What stays the same throughout a run."""
    loader = run.loader()
    size = getattr(getattr(loader, 'batch_sampler', None), 'batch_size', None)
    ranks = get_world_size()
    return Progress(
        world_size=ranks,
        global_batch_size=size * ranks * run.accumulation if isinstance(size, int) else None,
        accumulation=run.accumulation,
        epoch_length=None if run.counts_iterations else len(loader),
        sampler_seed=mid_epoch.sampler_seed(loader),
        command_line=command_line or {},
    )


def _check_global_batch(
    run: RunnerView, loaded: Progress, present: Progress, resized: bool
) -> None:
    then, now = loaded.global_batch_size, present.global_batch_size
    if then is None or now is None or then == now:
        return
    if resized:
        run.logger.warning(
            f'The global batch goes from {then} to {now}. LRs and lengths in iterations are not '
            'rescaled for that.'
        )
        return
    share, rest = divmod(then, get_world_size() * run.accumulation)
    way = f'Resume on {loaded.world_size} ranks' if rest else f'Set the batch size to {share}'
    raise AdaptError(
        f'The checkpoint trained on a global batch of {then} with {loaded.world_size} ranks, and '
        f'this run would take {now} with {present.world_size}. {way}, or {NEW_RUN}.'
    )


def _has_generators(loaded: Progress) -> bool:
    return loaded.generators is not None and get_world_size() == 1


def _go_on(runner: Runner, loaded: Progress) -> None:
    """Put the generators back, and run the validation that was next when the run was saved."""
    if loaded.generators is not None and _has_generators(loaded):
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
