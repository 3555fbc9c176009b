"""Writing a run's progress into its checkpoints, and saving it between any two steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mmengine.dist import get_rank, get_world_size
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.runner import Runner, get_priority

from mmadapt._engine.accumulation import iteration_counts
from mmadapt._engine.loader import batch_size_of
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import release_cached_memory
from mmadapt._resume import mid_epoch
from mmadapt._resume.changes.tracker import Tracker
from mmadapt._resume.draws import Draws
from mmadapt._resume.ranks import gather_ranks
from mmadapt._resume.record import Record
from mmadapt._resume.stop_points import StopPoints, is_sharded
from mmadapt._resume.writing import CheckpointWriter

if TYPE_CHECKING:
    from mmadapt._resume.hook import Resumable

NOTHING_NEW = 'It has made no update since its checkpoint; continue from that with --resume.'


class Saver:
    """Follows one call of ``Runner.train``.

    Attributes:
        run: What stays the same throughout the run.
        epoch_start: The iterations before the epoch that is under way, if one is.
        validated_iter: Where the latest validation began.
    """

    def __init__(
        self,
        runner: Runner,
        run: Record,
        writer: CheckpointWriter,
        hooks: Callable[[], list[Resumable]],
    ) -> None:
        self.run = run
        self.epoch_start: int | None = None
        self.validated_iter: int | None = None
        is_followed = any(hook.saves_at_any_step for hook in hooks())
        self.stop_points = StopPoints(runner) if is_followed else None
        self._runner, self._writer, self._hooks = runner, writer, hooks
        self._saved_fields: dict[str, Any] = {}
        self.changes = Tracker(runner)
        self._changes_before_validation: dict[str, Any] | None = None

    def close(self) -> None:
        self.changes.close()
        if self.stop_points:
            self.stop_points.close()

    def note_validation(self) -> None:
        self.validated_iter = self._runner.iter
        self.note_draws()
        # A validation that is broken off runs again, and must find the hooks as this one did.
        if self.stop_points and self._changes_before_validation is None:
            self._changes_before_validation = self.changes.capture()

    def note_epoch(self) -> None:
        if self.stop_points:
            self.stop_points.note_epoch()

    def note_step(self) -> None:
        self._changes_before_validation = None
        if self.stop_points:
            self.stop_points.note_step(self.epoch_start)

    def note_draws(self) -> None:
        if self.stop_points:
            self.stop_points.note_draws()

    def write_record(self, checkpoint: dict) -> None:
        runner = self._runner
        run, meta = RunnerView(runner), checkpoint['meta']
        record = replace(
            self.run,
            validated=self.validated_iter == meta['iter'],
            last_sampler_seed=mid_epoch.sampler_seed(run.loader()),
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
        if 'changes' not in self._saved_fields:
            record.changes = self.changes.capture()
        record = replace(record, **self._saved_fields)
        if 'optimizer' not in checkpoint:
            record.gradients = {}
            record.ranks = [{**each, 'gradients': {}} for each in record.ranks]
        for hook in self._hooks():
            hook.check_record(runner, record)
        with_parts(runner, record, self._hooks()).write_into(checkpoint)
        if runner._randomness_cfg.get('diff_rank_seed'):
            meta['seed'] -= get_rank()  # mmengine takes it for that of rank 0.

    def save_now(self, filename: str, loop: str, *, together: bool) -> str:
        """See ``ResumeHook.save_now``."""
        runner, points = self._runner, self.stop_points
        assert points is not None
        if is_sharded(runner):
            return 'No checkpoint was saved, because one rank does not hold all of the state.'
        if not together and points.is_window_from_checkpoint:
            return NOTHING_NEW
        others = points.bystanders
        if together and others:
            others.close()  # Its thread would outlive the store, and torch would complain.
        if together or others is None:
            return self._save(points, filename, loop, together)
        is_inside = mid_epoch.is_inside_window(runner)
        if not others.claim(others.window_start if is_inside else others.latest):
            return others.wait_until_saved() or 'Another rank has failed too, and saves the run.'
        others.report_saved(text := self._save(points, filename, loop, together))
        return text

    def _save(self, points: StopPoints, filename: str, loop: str, together: bool) -> str:
        runner = self._runner
        run = RunnerView(runner)
        try:
            if (run.is_wrapped and not together) or not mid_epoch.is_inside_window(runner):
                runner.model.zero_grad()  # DDP's may hold a part of a failed batch.
            release_cached_memory(run.device)
            ranks: dict[str, Any] = {}
            if points.bystanders and not together:  # First, as its own thread reads the model.
                ranks = dict(ranks=points.bystanders.collect())
            points.leave_validation()
            # An iteration-based loop validates after the step, if that is due.
            is_pending = run.counts_iterations and self.validated_iter != runner.iter
            point = (None if together else points.rewound()) or points.present(
                self.epoch_start if loop == 'train' else None,
                validated=loop == 'train' and not is_pending,
            )
            changes = (loop == 'val' and self._changes_before_validation) or self.changes.capture()
            if together:
                ranks = self._gather(points.draws, changes, runner.iter)
                if get_rank():
                    return ''
            fields = {**point.progress, 'changes': changes, **ranks}
            # The window may be a repeated one, which has yet to reach the average.
            fields['ema_iter'] = max(fields.get('ema_iter', 0), self.run.ema_iter)
            with Patch(self, '_saved_fields', fields), point.position.applied(runner):
                path = self._writer.save_from_this_rank(filename)
        except Exception as error:  # Why the run stops is the news, so this must not replace it.
            return f'Saving a checkpoint failed too ({type(error).__name__}: {error}).'
        return f'Saved {path}; continue from it with --resume.'

    def with_ranks(self) -> Patch:
        """For the checkpoints of a CheckpointHook, while every rank is there."""
        runner, fields = self._runner, {}
        if get_world_size() > 1:
            # The loop counts an iteration after its hooks, and the optimizer's wrapper before.
            steps = max(iteration_counts(runner.optim_wrapper))
            fields = self._gather(Draws(runner), self.changes.capture(), steps)
        return Patch(self, '_saved_fields', fields)

    def _gather(self, draws: Draws, changes: dict[str, Any], iteration: int) -> dict[str, Any]:
        parts = {k: v for hook in self._hooks() for k, v in hook.gather_parts(self._runner).items()}
        return {**gather_ranks(self._runner, draws, changes, iteration), 'parts': parts}


def count_before_saving(runner: Runner, caller: Hook) -> None:
    """``save_best`` saves as validation ends, so early stopping must have seen it by then.

    Only hooks before ``caller`` move, since the Runner is going through its list.
    """
    run = RunnerView(runner)
    savers = [hook for hook in run.hooks(CheckpointHook) if hook.save_best]
    for hook in run.hooks(EarlyStoppingHook) if savers else ():
        hooks = runner.hooks
        if hooks.index(savers[0]) < hooks.index(hook) < hooks.index(caller):
            hooks.remove(hook)
            hooks.insert(hooks.index(savers[0]), hook)
            hook.priority = get_priority(savers[0].priority)


def describe_run(runner: Runner, command_line: dict[str, str] | None) -> Record:
    """What stays the same throughout a run."""
    run = RunnerView(runner)
    loader = run.loader()
    size = batch_size_of(loader)
    ranks = get_world_size()
    return Record(
        world_size=ranks,
        global_batch_size=size * ranks * run.accumulation if isinstance(size, int) else None,
        accumulation=run.accumulation,
        epoch_length=None if run.counts_iterations else len(loader),
        sampler_seed=mid_epoch.sampler_seed(loader),
        command_line=command_line or {},
    )


def with_parts(runner: Runner, record: Record, hooks: Iterable[Resumable]) -> Record:
    record = replace(record, parts={**record.parts})
    for hook in hooks:
        hook.add_to_record(runner, record)
    return record
