"""The checkpoint of a run that stops for want of memory, and resuming from it."""

from __future__ import annotations

from mmengine.dist import get_world_size
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner

from mmadapt._engine import mid_epoch
from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import release_cached_memory

_PROGRESS_KEY = 'mmadapt_oom'


class CheckpointOnStop(Hook):
    """Follows a run, so that it can be saved at any step and taken up at the same batch."""

    def __init__(self) -> None:
        self._resumed_progress: dict | None = None
        self._training = False

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._resumed_progress = checkpoint.get('meta', {}).get(_PROGRESS_KEY)

    def before_train(self, runner: Runner) -> None:
        self._training = True

    def after_train(self, runner: Runner) -> None:
        self._training = False

    def before_train_epoch(self, runner: Runner) -> None:
        self._epoch_start = mid_epoch.SchedulePosition(runner)
        progress, self._resumed_progress = self._resumed_progress, None
        if not progress or not RunnerView(runner).is_resumed or not progress['batches_done']:
            return
        if (progress['epoch_start'], progress['epoch_length']) == (
            runner.iter,
            len(runner.train_dataloader),
        ):
            runner.logger.info(
                f'Passing over the {progress["batches_done"]} batches of this epoch that were '
                'trained before memory ran out.'
            )
            mid_epoch.skip_first_batches(runner, progress['batches_done'])

    def save_on_stop(self, runner: Runner, loop: str, weights_intact: bool) -> str:
        """Write a checkpoint if that is sound, and say what was done."""
        if not self._training:
            return ''
        if not weights_intact:
            return 'No checkpoint was saved, because the weights may be half updated.'
        if _is_sharded(runner):
            return 'No checkpoint was saved, because one rank does not hold all of the state.'
        position, meta = mid_epoch.SchedulePosition(runner), {}
        if loop == 'train' and not RunnerView(runner).counts_iterations:
            # mmengine can only resume an epoch from its start, so the schedule must stand there.
            position = self._epoch_start
            only_in_gradients = runner.iter % RunnerView(runner).accumulation
            meta[_PROGRESS_KEY] = dict(
                epoch_start=position.iter,
                epoch_length=len(runner.train_dataloader),
                batches_done=max(0, runner.iter - only_in_gradients - position.iter),
            )
        try:
            runner.model.zero_grad()
            release_cached_memory(RunnerView(runner).device)
            if loop == 'val':
                mid_epoch.leave_validation(runner)
            path = mid_epoch.save_from_this_rank(
                runner, position, f'oom_iter_{runner.iter}.pth', meta
            )
        except Exception as error:  # the OOM is the news, so this must not replace it
            return f'Saving a checkpoint failed too ({type(error).__name__}: {error}).'
        return f'Saved {path}; continue from it with --resume.'


def _is_sharded(runner: Runner) -> bool:
    if get_world_size() == 1:
        return False
    optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
    return not isinstance(runner.model, MMDistributedDataParallel) or any(
        hasattr(optimizer, 'consolidate_state_dict') for optimizer in optimizers
    )
