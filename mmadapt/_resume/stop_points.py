"""The moment from which a run that stopped now would go on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.hooks import EMAHook
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner

from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._resume import mid_epoch
from mmadapt._resume.bystanders import BatchNorms, Bystanders
from mmadapt._resume.draws import Draws
from mmadapt._state.tensors import TensorCopies


@dataclass
class Point:
    """A moment between two iterations: the schedule to save, and the progress beside it."""

    position: mid_epoch.SchedulePosition
    progress: dict[str, Any]
    buffers: TensorCopies | None = None


class StopPoints:
    """Follows a run, so that it can be saved at any step and taken up at the same batch."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._window_start: Point | None = None
        # Counted, since mmpretrain's hook can validate a second time with the weights put back.
        self._swapped: set[Callable[[], None]] = set()
        self._patches = [
            Patch(hook, '_swap_ema_parameters', partial(self._swap, hook._swap_ema_parameters))
            for hook in RunnerView(runner).hooks(EMAHook)
        ]
        self._unswapped_averages: list[Callable[[], dict[str, torch.Tensor]]] = []
        self.bystanders: Bystanders | None = None
        if get_world_size() > 1 and not is_sharded(runner):
            self.bystanders = Bystanders(runner, self._average_statistics)
        self.note_epoch()

    def close(self) -> None:
        if self.bystanders:
            self.bystanders.close()
        for patch in self._patches:
            patch.undo()

    def _swap(self, swap: Callable[[], None]) -> None:
        if self.bystanders and not self._swapped:
            self._unswapped_averages = self._copy_averages()
        swap()
        self._swapped ^= {swap}
        if not self._swapped:
            self._unswapped_averages = []

    def _copy_averages(self) -> list[Callable[[], dict[str, torch.Tensor]]]:
        run = RunnerView(self._runner)
        averages = enumerate((hook.ema_model for hook in run.hooks(EMAHook)), start=1)
        return [BatchNorms(model, str(at), run.device).copy() for at, model in averages]

    def _average_statistics(self) -> dict[str, torch.Tensor]:
        copies = self._unswapped_averages or self._copy_averages()
        return {name: value for fetch in copies for name, value in fetch().items()}

    def leave_validation(self) -> None:
        """Give the model its own weights back, if it holds their moving average."""
        for swap in list(self._swapped):
            self._swap(swap)

    def note_epoch(self) -> None:
        self._epoch_position = mid_epoch.SchedulePosition(self._runner)
        self.note_draws()

    def note_draws(self) -> None:
        """Before the next batch is loaded, which draws from the generators."""
        self.draws = Draws(self._runner)
        if self.bystanders:
            self.bystanders.mark(self.draws)

    def note_step(self, epoch_start: int | None) -> None:
        run = RunnerView(self._runner)
        # Each rank accumulates gradients of its own, so one that saves alone repeats the window.
        if not run.is_wrapped or run.accumulation == 1:
            return
        if not mid_epoch.is_inside_window(self._runner):
            if self.bystanders:
                self.bystanders.window_start = self.bystanders.latest
            self._window_start = self.present(epoch_start, validated=True)
            self._window_start.buffers = TensorCopies(run.bare_model.buffers(), on_host=False)

    @property
    def is_window_from_checkpoint(self) -> bool:
        """Whether DDP's unfinished window began before the run was resumed."""
        is_inside = RunnerView(self._runner).is_wrapped and mid_epoch.is_inside_window(self._runner)
        return is_inside and self._window_start is None

    def rewound(self) -> Point | None:
        """The start of DDP's unfinished window, if there is one. The buffers go back there too."""
        point = self._window_start
        if point is None or not point.buffers or not mid_epoch.is_inside_window(self._runner):
            return None
        point.buffers.restore()
        return Point(point.position, {**point.progress, 'ema_iter': self._runner.iter})

    def present(self, epoch_start: int | None, *, validated: bool) -> Point:
        runner = self._runner
        generators = self.draws.to_plain() if get_world_size() == 1 else None
        progress: dict[str, Any] = dict(validated=validated, generators=generators)
        if RunnerView(runner).counts_iterations or epoch_start is None:
            return Point(mid_epoch.SchedulePosition(runner), progress)
        # mmengine alone resumes an epoch from its start, so the schedule must stand there.
        progress.update(
            epoch_start=epoch_start,
            batches_done=runner.iter - epoch_start,
            group_values=mid_epoch.group_values(runner),
        )
        return Point(self._epoch_position, progress)


def is_sharded(runner: Runner) -> bool:
    """Whether no one rank holds all of the weights and the optimizer."""
    if get_world_size() == 1:
        return False
    optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
    return not isinstance(runner.model, MMDistributedDataParallel) or any(
        hasattr(optimizer, 'consolidate_state_dict') for optimizer in optimizers
    )
