"""What a hook must do for its run to resume as itself, and the hook that calls on them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmadapt._core.rescale import Rescaled
from mmadapt._engine.view import RunnerView
from mmadapt._resume import mid_epoch
from mmadapt._resume.edits import Edit, check_optimizer_kinds, review_edits
from mmadapt._resume.global_batch import check_against_plan
from mmadapt._resume.newest import choose_checkpoint, folders_of
from mmadapt._resume.record import Record, read_record
from mmadapt._resume.saving import NOTHING_NEW, Saver, count_before_saving, describe_run, with_parts
from mmadapt._resume.skip import skip_trained_batches
from mmadapt._resume.step_counters import move_step_counters_to_host
from mmadapt._resume.taking_up import TakingUp
from mmadapt._resume.writing import CheckpointWriter, remove_drafts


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

    def gather_parts(self, runner: Runner) -> dict[str, Any]:
        """Called on every rank before a save in which all take part. It starts ``record.parts``."""
        return {}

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
        check_against_plan(loaded, with_parts(runner, describe_run(runner, None), _hooks(runner)))


class ResumeHook(Hook):
    """``mmadapt train`` and each :class:`Resumable` attach it. It is never part of a config.

    Attributes:
        command_line: The option behind each setting that ``mmadapt train`` has overridden.
        resumed_parts: What hooks had put into the record that the run went on from, if it did.
    """

    # It must see the run as all other hooks have left it.
    priority = 'LOWEST'

    def __init__(self) -> None:
        self.command_line: dict[str, str] | None = None
        self.loaded: Record | None = None
        self.edits: list[Edit] | None = None
        self.resumed_parts: dict[str, Any] | None = None
        self.writer: CheckpointWriter | None = None
        self._saver: Saver | None = None
        self._taking_up: TakingUp | None = None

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
        move_step_counters_to_host(checkpoint.get('optimizer'))
        if runner._resume and has_known_loop(runner):
            check_optimizer_kinds(runner, self.loaded)
            mid_epoch.restore_order(runner, self.loaded)  # before any hook builds on the loader

    def before_train(self, runner: Runner) -> None:
        loaded, self.loaded = resumed_record(runner), None
        self.writer = self.writer or CheckpointWriter(runner, self._on_all_ranks)
        if get_rank() == 0:
            remove_drafts(folders_of(runner))
        if not has_known_loop(runner):
            return
        count_before_saving(runner, self)
        if loaded and not runner._resume:  # Runner.resume was called by hand.
            mid_epoch.restore_sampler_seed(runner, loaded)
        run, hooks = describe_run(runner, self.command_line), partial(_hooks, runner)
        self._saver = Saver(runner, run, self.writer, hooks)
        if loaded is not None:
            edits = self.edits
            if edits is None:  # No hook has adapted the config.
                edits = review_edits(runner, loaded, self.command_line)
            self._taking_up = TakingUp(runner, self._saver, hooks)
            self._taking_up.begin(loaded, edits)

    def before_train_epoch(self, runner: Runner) -> None:
        if self._saver:
            self._saver.epoch_start = runner.iter
            if self._taking_up:
                self._taking_up.enter_epoch()
            self._saver.note_epoch()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._saver:
            self._saver.note_step()

    def _note_draws(self, runner: Runner, **_: Any) -> None:
        if self._saver:
            self._saver.note_draws()

    after_train_iter = after_val = _note_draws

    def after_train_epoch(self, runner: Runner) -> None:
        self._taking_up = None
        if self._saver:
            self._saver.epoch_start = None

    def before_val(self, runner: Runner) -> None:
        if self._saver:
            self._saver.note_validation()

    def after_train(self, runner: Runner) -> None:
        if self._saver:
            self._saver.close()
        self._saver = self._taking_up = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._saver:
            self._saver.write_record(checkpoint)
            return
        record = with_parts(runner, Record(world_size=get_world_size()), _hooks(runner))
        if record.is_planned:  # Saved after training. A plan still wants proof of its batch.
            record.write_into(checkpoint)

    @property
    def can_save_now(self) -> bool:
        """Whether training is under way, with a hook that ``saves_at_any_step``."""
        return self._saver is not None and self._saver.stop_points is not None

    def save_now(self, runner: Runner, filename: str, loop: str, *, together: bool = False) -> str:
        """Save a run that is about to stop, if that is sound, and say what was done.

        Args:
            loop: ``'train'`` or ``'val'``. A step that has begun must have been undone.
            together: Whether every rank calls this, between the same two steps. Otherwise this
                rank saves by itself, and the others may be anywhere.
        """
        if self._saver is None or not self.can_save_now:
            return ''
        if self._taking_up and self._taking_up.is_behind:
            return NOTHING_NEW
        return self._saver.save_now(filename, loop, together=together)

    def _on_all_ranks(self) -> AbstractContextManager:
        return self._saver.with_ranks() if self._saver else nullcontext()


def has_known_loop(runner: Runner) -> bool:
    return isinstance(runner._train_loop, (EpochBasedTrainLoop, IterBasedTrainLoop))


def _hooks(runner: Runner) -> list[Resumable]:
    return RunnerView(runner).hooks(Resumable)
