"""The checkpoint of a run that stops for want of memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmengine.dist import get_world_size
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner

from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import release_cached_memory
from mmadapt._resume import mid_epoch
from mmadapt._resume.hook import Resumable, ResumeHook
from mmadapt._resume.record import Record
from mmadapt._state.rng import RngState
from mmadapt._state.tensors import TensorCopies


class CheckpointOnStop(Resumable):
    """Follows a run, so that it can be saved at any step and taken up at the same batch."""

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        # A hook of its own, which comes after all others whatever this one's priority is.
        if isinstance(runner, Runner) and not RunnerView(runner).hooks(_StopPointHook):
            runner.register_hook(_StopPointHook())

    def save_on_stop(self, runner: Runner, loop: str, weights_intact: bool) -> str:
        """Write a checkpoint if that is sound, and say what was done."""
        run = RunnerView(runner)
        follower = next((hook for hook in run.hooks(_StopPointHook) if hook.is_training), None)
        if follower is None:
            return ''
        if not weights_intact:
            return 'No checkpoint was saved, because the weights may be half updated.'
        if _is_sharded(runner):
            return 'No checkpoint was saved, because one rank does not hold all of the state.'
        try:
            if run.is_wrapped or not _is_inside_window(runner):
                runner.model.zero_grad()  # DDP's may hold a part of the failed batch.
            release_cached_memory(run.device)
            if loop == 'val':
                mid_epoch.leave_validation(runner)
            follower.stop = point = follower.stop_point(runner, loop)
            name = f'oom_iter_{runner.iter}.pth'
            writer = ResumeHook.of(runner).writer
            assert writer is not None
            with point.position.applied(runner):
                path = writer.save_from_this_rank(name)
        except Exception as error:  # the OOM is the news, so this must not replace it
            return f'Saving a checkpoint failed too ({type(error).__name__}: {error}).'
        finally:
            follower.stop = None
        return f'Saved {path}; continue from it with --resume.'


@dataclass
class _Point:
    """A moment between two iterations: the schedule to save, and the progress beside it."""

    position: mid_epoch.SchedulePosition
    progress: dict[str, Any]
    buffers: TensorCopies | None = None


class _StopPointHook(Resumable):
    """Remembers the moment from which a run that stopped now would go on."""

    priority = 'LOWEST'

    def __init__(self) -> None:
        self.is_training = False
        self.stop: _Point | None = None
        self._rng: RngState | None = None
        self._window_start: _Point | None = None

    def before_train(self, runner: Runner) -> None:
        self.is_training = True

    def after_train(self, runner: Runner) -> None:
        self.is_training, self._window_start = False, None

    def before_train_epoch(self, runner: Runner) -> None:
        self._epoch_position = mid_epoch.SchedulePosition(runner)
        self._note_generators(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        run = RunnerView(runner)
        # Each rank accumulates gradients of its own, so there the window has to be repeated.
        if not run.is_wrapped or run.accumulation == 1:
            return
        if self._window_start is None or not _is_inside_window(runner):
            self._window_start = self._present(runner, is_training=True)
            self._window_start.buffers = TensorCopies(run.bare_model.buffers(), on_host=False)

    def _note_generators(self, runner: Runner, **_: Any) -> None:
        """Before the next batch is loaded, which draws from them."""
        if get_world_size() == 1:
            self._rng = RngState()

    after_train_iter = before_val = after_val = _note_generators

    def add_to_record(self, runner: Runner, record: Record) -> None:
        if self.stop is not None:
            vars(record).update(self.stop.progress)

    def stop_point(self, runner: Runner, loop: str) -> _Point:
        """Where to save the run. The model's buffers go back to there too."""
        point = self._window_start
        if point is not None and point.buffers and _is_inside_window(runner):
            point.buffers.restore()
            return _Point(point.position, {**point.progress, 'ema_iter': runner.iter})
        return self._present(runner, is_training=loop == 'train')

    def _present(self, runner: Runner, *, is_training: bool) -> _Point:
        generators = self._rng.to_plain() if self._rng else None
        progress: dict[str, Any] = dict(validated=is_training, generators=generators)
        start = ResumeHook.of(runner).epoch_start
        if not is_training or RunnerView(runner).counts_iterations or start is None:
            return _Point(mid_epoch.SchedulePosition(runner), progress)
        # mmengine alone resumes an epoch from its start, so the schedule must stand there.
        progress.update(epoch_start=start, batches_done=runner.iter - start)
        return _Point(self._epoch_position, progress)


def _is_inside_window(runner: Runner) -> bool:
    """Whether some iterations have gone into the gradients only, and not into the weights yet."""
    return runner.iter % RunnerView(runner).accumulation != 0 and runner.iter < runner.max_iters


def _is_sharded(runner: Runner) -> bool:
    if get_world_size() == 1:
        return False
    optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
    return not isinstance(runner.model, MMDistributedDataParallel) or any(
        hasattr(optimizer, 'consolidate_state_dict') for optimizer in optimizers
    )
