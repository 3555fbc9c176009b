"""Leaving a run in the middle of an epoch, and coming back to the same batch."""

from __future__ import annotations

import copy
import inspect
from itertools import islice
from pathlib import Path
from typing import Any

from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from torch.utils.data import BatchSampler

from mmadapt._engine.accumulation import iteration_counts, set_iteration_counts
from mmadapt._engine.optim import flat_schedulers, group_settings, groups_of
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView


class SchedulePosition:
    """Where the schedule stands: the iteration, the schedulers, and the values that they set."""

    def __init__(self, runner: Runner) -> None:
        self.iter = runner.iter
        self._states = [
            copy.deepcopy(scheduler.state_dict())
            for scheduler in flat_schedulers(runner.param_schedulers)
        ]
        self._settings = [
            {key: copy.copy(value) for key, value in settings.items()}
            for settings in group_settings(runner.optim_wrapper)
        ]

    def apply(self, runner: Runner) -> None:
        runner.train_loop._iter = self.iter
        for scheduler, state in zip(flat_schedulers(runner.param_schedulers), self._states):
            scheduler.load_state_dict(copy.deepcopy(state))
        for group, settings in zip(groups_of(runner.optim_wrapper), self._settings):
            group.update(settings)


def save_from_this_rank(
    runner: Runner, position: SchedulePosition, filename: str, meta: dict
) -> Path:
    """Write the present weights with the schedule at ``position``, as the run's last checkpoint."""
    present = SchedulePosition(runner)
    # Rank 0 may be waiting for this rank inside a collective, so look past @master_only.
    save = inspect.unwrap(type(runner).save_checkpoint)
    position.apply(runner)
    try:
        save(
            runner, runner.work_dir, filename, meta=dict(meta, epoch=runner.epoch, iter=runner.iter)
        )
    finally:
        present.apply(runner)
    path = Path(runner.work_dir, filename)
    Path(runner.work_dir, 'last_checkpoint').write_text(str(path))
    return path


def leave_validation(runner: Runner) -> None:
    """Give the model its own weights back: during validation it holds their moving average."""
    for hook in RunnerView(runner).hooks(EMAHook):
        hook.after_val_epoch(runner)


def skip_first_batches(runner: Runner, count: int) -> None:
    """Make an epoch-based loop pass over its next ``count`` batches while the schedule advances."""
    loop = runner.train_loop

    def skip(batch_idx: int, data_batch: Any) -> None:
        loop._iter += 1
        counts = iteration_counts(runner.optim_wrapper)
        set_iteration_counts(runner.optim_wrapper, [done + 1 for done in counts])
        for scheduler in flat_schedulers(runner.param_schedulers):
            if not scheduler.by_epoch:
                scheduler.step()
        if batch_idx + 1 == count:
            patch.undo()

    patch = Patch(loop, 'run_iter', skip)


def replay_batch_indices(loader: Any, batch_idx: int) -> list[int]:
    """The data set indices of a batch, or none where the sampler cannot repeat its order."""
    batches = getattr(loader, 'batch_sampler', None)
    if batches is None or type(batches) is not BatchSampler:
        return []
    sampler: Any = batches.sampler
    if type(sampler) is InfiniteSampler:
        order = sampler._indices_of_rank()
    elif type(sampler) is DefaultSampler:
        order = iter(sampler)
        batch_idx %= len(batches)
    else:
        return []
    start = batch_idx * batches.batch_size
    return list(islice(order, start, start + batches.batch_size))
