"""Finding a step that has left non-finite values, and stopping, skipping or rolling back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch
from mmengine.dist import all_reduce, broadcast_object_list, is_main_process
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import CheckpointLoader, Runner

from mmadapt._core.errors import AdaptError
from mmadapt._engine.optim import group_settings, groups_of, wrappers_of
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._faults.errors import FaultError
from mmadapt._faults.report import place
from mmadapt._recovery.report import warn
from mmadapt._resume.newest import folders_of, newest_checkpoint, resumed_from
from mmadapt._resume.record import Record
from mmadapt._resume.stop_points import is_sharded
from mmadapt._state.tensors import TensorCopies

MOST_ROLLBACKS = 3
MOST_IN_A_ROW = 100
_KEPT = 'No checkpoint was saved, so the last one still holds finite weights.'


class NanGuard(Hook):
    """Reads the losses that mmengine has brought to the host, and the weights only after a bad one.

    Args:
        describe_batch: Names the files of the step that has just run.
    """

    # After RuntimeInfoHook, and before the EMA and the checkpoint take the weights.
    priority = 'HIGH'
    batch_size_rules: ClassVar[dict[str, str]] = {}

    def __init__(self, model: Any, action: str, describe_batch: Callable[[Any, int], str]) -> None:
        self._action, self._describe_batch = action, describe_batch
        self.rollbacks = 0
        # Masks and the ranges of quantizers may be infinite by design.
        self._exempt = set(_non_finite(model.named_buffers()))
        self._buffers: TensorCopies | None = None
        self._has_saved = self._has_warned = self._has_skipped = False
        self._bad_losses = self._skipped = 0

    def start(self, runner: Runner, stack: ExitStack) -> None:
        if self._action != 'stop' and is_sharded(runner):
            raise AdaptError(
                f'on_nan={self._action!r} needs each rank to hold the whole model and optimizer. '
                "Give on_nan='stop'."
            )
        for wrapper in wrappers_of(runner.optim_wrapper) if self._action == 'skip' else ():
            if not _scales_loss(wrapper):
                stack.enter_context(
                    Patch(wrapper, 'step', partial(self._step, wrapper, wrapper.step))
                )

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._action == 'skip':
            self._buffers = TensorCopies(runner.model.buffers(), on_host=False)

    def _step(self, wrapper: Any, step: Callable[..., None], **options: Any) -> None:
        """DDP has averaged the gradients, so all ranks decide alike."""
        parameters = (each for group in wrapper.optimizer.param_groups for each in group['params'])
        if _non_finite(('', each.grad) for each in parameters):
            self._has_skipped = True
        else:
            self._skipped = 0
            step(**options)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        terms = _bad_terms(runner, outputs)
        self._bad_losses = self._bad_losses + 1 if terms else 0
        if not (terms or self._has_skipped or self._action == 'rollback'):
            return

        def news() -> str:
            what = ', '.join(terms) or 'A gradient is not finite'
            return f'{what} at {place(runner)}. {self._describe_batch(data_batch, batch_idx)}'

        if self._action == 'skip':
            self._finish_skipping(runner, news)
        spoilt = self._spoilt(runner)
        if self._action == 'rollback' and _on_any_rank(bool(spoilt)):
            self._roll_back(
                runner, news() if spoilt else f'Another rank failed at {place(runner)}.'
            )
        elif spoilt:
            raise FaultError(
                f'{news()} It has reached {spoilt[0]}. {_KEPT} Lower the LR, clip the gradients or '
                "mend the data, or give FaultToleranceHook on_nan='skip' or 'rollback'."
            )
        elif self._bad_losses >= MOST_IN_A_ROW or self._skipped >= MOST_IN_A_ROW:
            raise FaultError(f'{news()} That is {MOST_IN_A_ROW} in a row, so the run is stuck.')
        elif terms and self._action != 'skip' and not self._has_warned:
            self._has_warned = True
            warn(runner, f'{news()} The weights are still finite, so the run goes on.')

    def _finish_skipping(self, runner: Runner, news: Callable[[], str]) -> None:
        has_skipped, self._has_skipped = self._has_skipped, False
        if self._buffers and (has_skipped or self._spoilt(runner)):
            self._buffers.restore()
        self._skipped += has_skipped
        warn(runner, f'{news()} The update is dropped.' if has_skipped else news())

    def _spoilt(self, runner: Runner) -> list[str]:
        model = RunnerView(runner).bare_model
        named = [*model.named_parameters(), *model.named_buffers()]
        saved = model.state_dict().keys() - self._exempt
        found = [(name, value) for name, value in named if name in saved]
        if self._applies_bad_gradients(runner):
            found += [(f'the gradient of {n}', each.grad) for n, each in model.named_parameters()]
        return _non_finite(found)

    def _applies_bad_gradients(self, runner: Runner) -> bool:
        wrappers = wrappers_of(runner.optim_wrapper)
        return self._action != 'skip' and not any(map(_scales_loss, wrappers))

    def check_checkpoint(self, runner: Runner, record: Record) -> None:
        """Raise before a checkpoint with non-finite values is written."""
        spoilt = self._spoilt(runner)
        for rank in record.ranks:
            buffers = rank['buffers'].items()
            spoilt += _non_finite(b for b in buffers if not b[0].endswith(tuple(self._exempt)))
        if self._applies_bad_gradients(runner):
            for gradients in (record.gradients, *(r.get('gradients', {}) for r in record.ranks)):
                spoilt += _non_finite((f'the gradient of {n}', g) for n, g in gradients.items())
        if spoilt:
            raise FaultError(f'By {place(runner)}, {spoilt[0]} is not finite. {_KEPT}')

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._has_saved = True

    def _roll_back(self, runner: Runner, news: str) -> None:
        """The weights and the optimizer go back. The data and the schedule go on."""
        # Until this run has saved, the folder may hold the checkpoints of an earlier one.
        paths = [resumed_from(runner)]
        if is_main_process() and self._has_saved:
            paths = [newest_checkpoint(folders_of(runner), runner.logger.warning)]
        broadcast_object_list(paths)
        if self.rollbacks >= MOST_ROLLBACKS:
            raise FaultError(f'{news} The run has rolled back {self.rollbacks} times. {_KEPT}')
        checkpoint = CheckpointLoader.load_checkpoint(paths[0], 'cpu') if paths[0] else {}
        if 'optimizer' not in checkpoint:
            raise FaultError(f'{news} There is no checkpoint with an optimizer to roll back to.')
        run, settings = RunnerView(runner), group_settings(runner.optim_wrapper)
        with Patch(runner, '_resume', True):
            for hook in run.hooks(EMAHook):
                hook.after_load_checkpoint(runner, checkpoint)
        run.bare_model.load_state_dict(checkpoint['state_dict'])
        run.bare_model.zero_grad()
        runner.optim_wrapper.load_state_dict(checkpoint['optimizer'])
        for group, values in zip(groups_of(runner.optim_wrapper), settings):
            group.update(values)
        self.rollbacks += 1
        warn(
            runner,
            f'{news} The weights go back to {paths[0]}, and the run goes on with the next batch '
            f'(rollback {self.rollbacks} of at most {MOST_ROLLBACKS}).',
        )


def _on_any_rank(is_true: bool) -> bool:
    count = torch.tensor([int(is_true)])
    all_reduce(count)
    return bool(count)


def _bad_terms(runner: Runner, outputs: Mapping[str, Any] | None) -> list[str]:
    logged, terms = runner.message_hub.log_scalars, []
    for name, output in (outputs or {}).items():
        if 'loss' in name:
            history = logged.get(f'train/{name}')
            value = float(output) if history is None else history.current()
            if not math.isfinite(value):
                terms.append(f'{name} is {value}')
    return terms


def _scales_loss(wrapper: Any) -> bool:
    """Whether a GradScaler leaves out the updates whose gradients are not finite."""
    scaler = getattr(wrapper, 'loss_scaler', None)
    return scaler is not None and scaler.is_enabled()


def _non_finite(named: Iterable[tuple[str, Any]]) -> list[str]:
    """Their names, for one synchronisation with the device."""
    found = [
        (name, (value.coalesce().values() if value.is_sparse else value).isfinite().all())
        for name, value in named
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    ]
    if not found:
        return []
    flags = torch.stack([flag.to(found[0][1].device) for _, flag in found]).tolist()
    return [name for (name, _), is_finite in zip(found, flags) if not is_finite]
