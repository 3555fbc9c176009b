"""AutoBatchSizeHook."""

from __future__ import annotations

import json
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_gather_object, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmadapt._batch import report, resume
from mmadapt._batch.decision import META_KEY, Choice, Decision
from mmadapt._batch.largest_batch import choose_largest_batch
from mmadapt._batch.options import Options
from mmadapt._batch.plot import plot_trials
from mmadapt._core.errors import AdaptError
from mmadapt._core.rescale import Rescaled
from mmadapt._engine import adapt
from mmadapt._engine.config import publish_config
from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.rng import preserve_rng
from mmadapt._engine.view import RunnerView
from mmadapt._memory import host
from mmadapt._memory.limit import trim_heap
from mmadapt._memory.meters import CpuMeter, meter_for

# On the CPU, malloc keeps freed memory in pieces that a step of another shape cannot use, and a run
# would creep past its limit. The heap is trimmed when it holds this share of the ceiling.
_HEAP_SHARE_OF_VARYING_STEPS = 0.8


@HOOKS.register_module()
class AutoBatchSizeHook(Hook):
    """Measure memory before training, pick the batch size and rescale the recipe to it.

    Training then equals, bit for bit, training the ``adapted_config.py`` that the hook writes into
    the work directory. A resumed run takes the decision from its checkpoint.

    Args:
        mode: ``'full'`` grows or shrinks the batch, ``'safe'`` only shrinks it, and ``'none'`` or
            ``None`` turns the probe off.
        memory_limit: The memory of each rank, in bytes or as in ``'8GiB'``. By default, what the
            process can really get.
        memory_fraction: The share of the limit that a training step may take.
        min_batch_size: The smallest batch size of each rank.
        max_batch_size: The largest batch size of each rank.
        multiple_of: What the batch size of each rank must be a multiple of.
        max_scale: The largest k, the new global batch over the base one. ``None`` lifts it.
        lr_scaling: Multiply learning rates by sqrt(k) (``'sqrt'``), k (``'linear'``) or 1
            (``'none'``).
        base_batch_size: The global batch that the recipe was tuned for, over all ranks and
            accumulation steps. By default, the configured one.
    """

    # Before hooks that read the loader or the length of the run in their own before_train.
    priority = 'VERY_HIGH'

    def __init__(
        self,
        *,
        mode: str | None = 'full',
        memory_limit: float | str | None = None,
        memory_fraction: float = 0.9,
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        multiple_of: int = 1,
        max_scale: float | None = 8,
        lr_scaling: str | None = 'sqrt',
        base_batch_size: int | None = None,
    ) -> None:
        self._options = Options.parse(
            mode=mode,
            memory_limit=memory_limit,
            memory_fraction=memory_fraction,
            min_batch_size=min_batch_size,
            max_batch_size=max_batch_size,
            multiple_of=multiple_of,
            max_scale=max_scale,
            lr_scaling=lr_scaling,
            base_batch_size=base_batch_size,
        )
        self._checkpoint: dict[str, Any] | None = None
        self._decision: Decision | None = None
        self.choice: Choice | None = None
        self._trim_above_bytes: float | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._checkpoint = adapt.resumed_state(checkpoint)

    def before_train(self, runner: Runner) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        # load_from without resume is a new run.
        if checkpoint is not None and not RunnerView(runner).is_resumed:
            checkpoint = None
        decided = checkpoint is not None and META_KEY in checkpoint['meta']
        if self._decision is not None or (self._options.mode == 'none' and not decided):
            return
        if len(RunnerView(runner).hooks(AutoBatchSizeHook)) > 1:
            raise AdaptError('AutoBatchSizeHook is in the config twice. Keep one.')
        adapt.check_runner(runner)
        with preserve_rng():
            self._adapt(runner, checkpoint)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._trim_above_bytes and host.resident_bytes() > self._trim_above_bytes:
            trim_heap()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._decision is not None:
            checkpoint['meta'][META_KEY] = self._decision.to_plain()

    def _adapt(self, runner: Runner, checkpoint: dict[str, Any] | None) -> None:
        if checkpoint is not None and (stored := checkpoint['meta'].get(META_KEY)):
            self._apply(runner, *resume.follow_decision(runner, stored), checkpoint)
        elif checkpoint is not None:
            text, mode = checkpoint['meta'].get('cfg', ''), self._options.mode
            self._apply(runner, *resume.follow_plain_checkpoint(runner, text, mode), checkpoint)
        elif decision := self._probe(runner):
            rescaled = adapt.rescale_run(
                runner, decision.batch_size, decision.scale, decision.lr_factor
            )
            self._apply(runner, decision, rescaled, None)

    def _probe(self, runner: Runner) -> Decision | None:
        if self._options.base_batch_size and (runner.auto_scale_lr or {}).get('enable'):
            raise AdaptError(
                f'base_batch_size={self._options.base_batch_size} and auto_scale_lr would both '
                'scale the LR from a base batch. Remove one of them.'
            )
        device = RunnerView(runner).device
        meter = meter_for(device)
        if not all(all_gather_object(meter is not None)) or meter is None:
            runner.logger.warning(
                f'AutoBatchSizeHook cannot measure memory on {device.type!r} here, and leaves '
                'the run as it is configured. It supports CUDA, and the CPU under Linux.'
            )
            return None
        adapt.check_optimizers(runner)
        with suppress(ImportError):
            import_module('matplotlib.figure')  # now, so that the trials count its memory
        self.choice = choose_largest_batch(RunnerView(runner), meter, self._options)
        return self.choice.decision

    def _apply(
        self,
        runner: Runner,
        decision: Decision,
        rescaled: Rescaled,
        checkpoint: dict[str, Any] | None,
    ) -> None:
        adapt.adapt_runner(runner, rescaled, checkpoint)
        config_text = publish_config(runner, rescaled.config)
        decision.changes = decision.changes or [
            {'setting': change.setting, 'old': change.old, 'new': change.new}
            for change in rescaled.changes
        ]
        self._decision = decision
        if decision.ceiling_bytes and isinstance(meter_for(RunnerView(runner).device), CpuMeter):
            vary = self.choice is None or self.choice.batches_vary
            share = _HEAP_SHARE_OF_VARYING_STEPS if vary else 1
            self._trim_above_bytes = share * decision.ceiling_bytes
        if checkpoint is None:
            optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner.optim_wrapper)]
            uses_sgd = any(isinstance(optimizer, torch.optim.SGD) for optimizer in optimizers)
            report.log_decision(runner.logger, decision, uses_sgd, self._options.lr_scaling)
        for warning in rescaled.warnings:
            runner.logger.warning(warning)
        if is_main_process():
            _write_files(runner, decision, config_text)


def _write_files(runner: Runner, decision: Decision, config_text: str) -> None:
    folder = Path(runner.work_dir)
    (folder / 'adapted_config.py').write_text(config_text, encoding='utf-8')
    (folder / 'auto_batch_size.json').write_text(json.dumps(decision.to_plain(), indent=2) + '\n')
    if decision.trials:
        try:
            plot_trials(decision, folder / 'auto_batch_size.png')
        except ImportError as error:
            runner.logger.warning(f'auto_batch_size.png needs matplotlib: {error}')
