"""The hook that writes a run's progress into its checkpoints, and takes the run up from there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from mmadapt._core.rescale import Rescaled
from mmadapt._engine.accumulation import iteration_counts
from mmadapt._engine.loader import index_sampler
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import release_cached_memory
from mmadapt._resume import mid_epoch, other_hooks, schedule
from mmadapt._resume.draws import Draws, spare_worker_seeds, warn_of_workers
from mmadapt._resume.edits import SCHEDULE, Edit, check_optimizer_kinds, log_edits, review_edits
from mmadapt._resume.global_batch import check_against_plan, check_global_batch
from mmadapt._resume.newest import choose_checkpoint, folders_of
from mmadapt._resume.ranks import gather_ranks, take_own_part
from mmadapt._resume.record import Record, read_record
from mmadapt._resume.skip import skip_trained_batches
from mmadapt._resume.stop_points import StopPoints, is_sharded
from mmadapt._resume.writing import CheckpointWriter, remove_drafts
from mmadapt._state.rng import RngState


class Resumable(Hook):
    """A hook under which a run resumes as itself. Overrides call ``super()`` first."""

    # Whether the hook may call ResumeHook.save_now, for which each step has to be followed.
    saves_at_any_step = False

    def before_run(self, runner: Runner) -> None:
        ResumeHook.of(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        ResumeHook.of(runner)

    def before_train(self, runner: Runner) -> None:
        skip_trained_batches(runner)
        ResumeHook.of(runner)

    def add_to_record(self, runner: Runner, record: Record) -> None:
        """Called at each save, and on resuming. Own state goes into ``record.parts``."""

    def check_record(self, runner: Runner, record: Record) -> None:
        """Called at each save during training, which it may prevent by raising."""

    def after_passed_batch(self, runner: Runner) -> None:
        """Called for each trained batch that a resumed epoch passes over."""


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
        resumed_parts: What hooks had put into the record that the run went on from, if it did.
    """

    # It must see the run as all other hooks have left it.
    priority = 'LOWEST'

    def __init__(self) -> None:
        self.command_line: dict[str, str] | None = None
        self.loaded: Record | None = None
        self.edits: list[Edit] | None = None
        self.epoch_start: int | None = None
        self.resumed_parts: dict[str, Any] | None = None
        self.writer: CheckpointWriter | None = None
        self._run: Record | None = None
        self._validated_iter: int | None = None
        self._stop_points: StopPoints | None = None
        self._saved_fields: dict[str, Any] = {}
        self._first_sampler: Any = None
        self._is_passing_over = False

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
        self.resumed_parts = self.loaded.parts if runner._resume else None
        if runner._resume and has_known_loop(runner):
            check_optimizer_kinds(runner, self.loaded)
            mid_epoch.restore_order(runner, self.loaded)  # before any hook builds on the loader

    def before_train(self, runner: Runner) -> None:
        run, loaded = RunnerView(runner), resumed_record(runner)
        self.loaded = None
        self.writer = self.writer or CheckpointWriter(runner, partial(self._with_ranks, runner))
        if get_rank() == 0:
            remove_drafts(folders_of(runner))
        if not has_known_loop(runner):
            return
        other_hooks.count_before_saving(runner, self)
        if loaded and not runner._resume:  # Runner.resume was called by hand.
            mid_epoch.restore_sampler_seed(runner, loaded)
        self._run = _describe(run, self.command_line)
        if any(hook.saves_at_any_step for hook in run.hooks(Resumable)):
            self._stop_points = StopPoints(runner)
        if loaded is None:
            return
        loaded = self._take_up(run, take_own_part(runner, loaded), _with_parts(runner, self._run))
        self._run.ema_iter = loaded.ema_iter
        self._validated_iter = runner.iter
        self._first_sampler = _sampler(runner)
        other_hooks.restore_hook_states(runner, loaded.hooks)
        other_hooks.repeat_switches(runner)
        self._seed_new_sampler(runner, loaded)
        spare_worker_seeds(runner, loaded.generators or {})
        warn_of_workers(runner, bool(loaded.batches_done))
        if run.counts_iterations or loaded.batches_done is not None:
            self.loaded = loaded
        else:
            _go_on(runner, loaded)

    def before_train_epoch(self, runner: Runner) -> None:
        loaded, self.loaded = self.loaded, None
        self.epoch_start = runner.iter
        if loaded is not None and self._run is not None:
            self._go_on_inside_epoch(runner, loaded)
        if self._stop_points:
            self._stop_points.note_epoch()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._stop_points:
            self._stop_points.note_step(self.epoch_start)

    def _note_draws(self, runner: Runner, **_: Any) -> None:
        if self._stop_points:
            self._stop_points.note_draws()

    after_train_iter = after_val = _note_draws

    def after_train_epoch(self, runner: Runner) -> None:
        self.epoch_start, self._is_passing_over = None, False

    def before_val(self, runner: Runner) -> None:
        self._validated_iter = runner.iter
        self._note_draws(runner)

    def after_train(self, runner: Runner) -> None:
        if self._stop_points:
            self._stop_points.close()
        self._run = self._stop_points = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._run is None:
            record = _with_parts(runner, Record(world_size=get_world_size()))
            if record.is_planned:  # Saved after training. A plan still wants proof of its batch.
                record.write_into(checkpoint)
            return
        run, meta = RunnerView(runner), checkpoint['meta']
        record = replace(
            self._run,
            validated=self._validated_iter == meta['iter'],
            last_sampler_seed=mid_epoch.sampler_seed(run.loader()),
            hooks=other_hooks.hook_states(runner),
            has_stopped_early=bool(runner.train_loop.stop_training),
        )
        by_epoch = not run.counts_iterations
        if by_epoch and self.epoch_start is not None and meta['epoch'] == runner.epoch:
            record.epoch_start, record.validated = self.epoch_start, True
            record.batches_done = meta['iter'] - self.epoch_start
        if get_world_size() == 1:  # Several ranks have their own of both.
            record.generators = Draws(runner).to_plain()
            if run.accumulation > 1:
                record.gradients = mid_epoch.gradients_of(run.bare_model)
        record = replace(record, **self._saved_fields)
        if 'optimizer' not in checkpoint:
            record.gradients = {}
            record.ranks = [{**each, 'gradients': {}} for each in record.ranks]
        for hook in run.hooks(Resumable):
            hook.check_record(runner, record)
        _with_parts(runner, record).write_into(checkpoint)
        if runner._randomness_cfg.get('diff_rank_seed'):
            meta['seed'] -= get_rank()  # mmengine takes it for that of rank 0.

    @property
    def can_save_now(self) -> bool:
        """Whether training is under way, with a hook that ``saves_at_any_step``."""
        return self._stop_points is not None

    def save_now(self, runner: Runner, filename: str, loop: str, *, together: bool = False) -> str:
        """Save a run that is about to stop, if that is sound, and say what was done.

        Args:
            loop: ``'train'`` or ``'val'``. A step that has begun must have been undone.
            together: Whether every rank calls this, between the same two steps. Otherwise this
                rank saves by itself, and the others may be anywhere.
        """
        if self._stop_points is None or self.writer is None:
            return ''
        if self._is_passing_over or self.loaded:  # The loop's count is still behind the weights.
            return 'It has not trained since its checkpoint; continue from that with --resume.'
        if is_sharded(runner):
            return 'No checkpoint was saved, because one rank does not hold all of the state.'
        run, points = RunnerView(runner), self._stop_points
        try:
            if (run.is_wrapped and not together) or not mid_epoch.is_inside_window(runner):
                runner.model.zero_grad()  # DDP's may hold a part of a failed batch.
            release_cached_memory(run.device)
            points.leave_validation()
            # An iteration-based loop validates after the step, if that is due.
            is_pending = run.counts_iterations and self._validated_iter != runner.iter
            point = (None if together else points.rewound()) or points.present(
                self.epoch_start if loop == 'train' else None,
                validated=loop == 'train' and not is_pending,
            )
            ranks = gather_ranks(runner, points.draws, runner.iter) if together else {}
            if together and get_rank():
                return ''
            fields = {**point.progress, **ranks}
            with Patch(self, '_saved_fields', fields), point.position.applied(runner):
                path = self.writer.save_from_this_rank(filename)
        except Exception as error:  # Why the run stops is the news, so this must not replace it.
            return f'Saving a checkpoint failed too ({type(error).__name__}: {error}).'
        return f'Saved {path}; continue from it with --resume.'

    def _with_ranks(self, runner: Runner) -> Patch:
        """For the checkpoints of a CheckpointHook, while every rank is there."""
        fields = {}
        if self._run is not None and get_world_size() > 1:
            # The loop counts an iteration after its hooks, and the optimizer's wrapper before.
            steps = max(iteration_counts(runner.optim_wrapper))
            fields = gather_ranks(runner, Draws(runner), steps)
        return Patch(self, '_saved_fields', fields)

    def _go_on_inside_epoch(self, runner: Runner, loaded: Record) -> None:
        run = RunnerView(runner)
        self._seed_new_sampler(runner, loaded)
        _go_on(runner, loaded)
        # The loop loads the batches that it passes over, and those draw random numbers.
        restore = RngState().restore if loaded.generators else lambda: None

        def after_each() -> None:
            for hook in run.hooks(Resumable):
                hook.after_passed_batch(runner)

        def afterwards() -> None:
            self._is_passing_over = False
            restore()
            mid_epoch.set_group_values(runner, loaded.group_values)

        if run.counts_iterations:
            _before_first_batch(runner, restore)
        elif loaded.batches_done:
            self.epoch_start = start = loaded.epoch_start
            self._is_passing_over = True
            runner.logger.info(
                f'Passing over the {loaded.batches_done} batches of this epoch that are trained.'
            )
            mid_epoch.skip_first_batches(runner, start, loaded.batches_done, after_each, afterwards)

    def _seed_new_sampler(self, runner: Runner, loaded: Record) -> None:
        """A mode switch that builds a loader draws a seed for it."""
        sampler = _sampler(runner)
        is_new = sampler is not self._first_sampler and hasattr(sampler, 'seed')
        if is_new and loaded.last_sampler_seed is not None:
            sampler.seed = loaded.last_sampler_seed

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
        if any(edit.path[0] in (*SCHEDULE, 'default_hooks', 'custom_hooks') for edit in edits):
            return replace(loaded, group_values=[])
        if loaded.has_stopped_early:
            runner.train_loop.stop_training = True
            run.logger.warning('The run has stopped early already: nothing is left to train.')
        return loaded


def has_known_loop(runner: Runner) -> bool:
    return isinstance(runner._train_loop, (EpochBasedTrainLoop, IterBasedTrainLoop))


def _sampler(runner: Runner) -> Any:
    loader = runner.train_dataloader
    return index_sampler(loader) if isinstance(loader, DataLoader) else None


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
