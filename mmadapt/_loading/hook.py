"""The hook that puts faster transforms into a run's training pipelines."""

from __future__ import annotations

import sys
import weakref
from typing import Any, ClassVar

from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from mmadapt._engine.datasets import walk_datasets
from mmadapt._engine.view import RunnerView
from mmadapt._loading.early import join_loops_with
from mmadapt._loading.transfer import share_batches
from mmadapt._recovery.report import warn
from mmadapt._resume.hook import Resumable


@HOOKS.register_module()
class FastPipelineHook(Resumable):
    """Makes the same training samples, bit for bit, for less CPU.

    It runs faster versions of the costly stock transforms of mmcv, mmdet, mmsegmentation and
    mmpretrain, and sends each batch through shared memory that is used again. A transform that it
    does not know runs as it is. Before a pipeline is first used, some of its samples are compared
    with stock's, and it is left alone if they differ.

    Examples:
        >>> custom_hooks = [dict(type='mmadapt.FastPipelineHook')]
    """

    # After the hooks that switch the pipeline at the start of an epoch.
    priority = 'LOWEST'
    batch_size_rules: ClassVar[dict[str, str]] = {}

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_sped_up = False
        join_loops_with(FastPipelineHook)

    def before_loop_starts(self, runner: Runner, loader: DataLoader) -> None:
        self._runner = runner
        self.before_loader_starts(loader)

    def try_on(self, runner: Runner) -> bool:
        """Take over what it can in a run that has begun without it. Returns whether it has."""
        self._runner = runner
        self._speed_up(runner, RunnerView(runner).loader())
        return self._has_sped_up

    def before_run(self, runner: Runner) -> None:
        super().before_run(runner)
        # Runner.val and Runner.test call this too, and build no training loop.
        if isinstance(runner._train_loop, BaseLoop):
            for loader in RunnerView(runner).train_loaders:
                self.before_loop_starts(runner, loader)
            if not self._seen:
                runner.logger.info('FastPipelineHook finds no image pipeline to make faster.')

    def before_loader_starts(self, loader: DataLoader) -> None:
        if self._runner is not None and isinstance(loader, DataLoader):
            self._speed_up(self._runner, loader)
            if self._has_sped_up:
                share_batches(loader)

    def before_train_epoch(self, runner: Runner) -> None:
        for loader in RunnerView(runner).train_loaders:
            if isinstance(loader, DataLoader):
                self._speed_up(runner, loader)

    def _speed_up(self, runner: Runner, loader: DataLoader) -> None:
        """Check and change the pipelines that are new since the last call."""
        if 'mmcv.transforms' not in sys.modules:  # Then no pipeline holds a stock transform.
            return
        from mmadapt._loading import check
        from mmadapt._loading.fast import known, pipeline

        layers = [
            layer
            for layer in walk_datasets(loader.dataset)
            if (holder := pipeline.holder_of(layer)) is not None and holder not in self._seen
        ]
        holders = [*map(pipeline.holder_of, layers)]
        self._seen.update(holders)
        if not holders:
            return
        faster, stock = pipeline.sort_transforms(holders)
        if not faster:
            runner.logger.info(f'FastPipelineHook has no faster version of {_listed(stock)}.')
        elif problem := known.unknown_library() or check.mismatch(layers, loader, runner.logger):
            warn(runner, f'FastPipelineHook leaves the pipeline unchanged: {problem}')
        else:
            for holder in holders:
                pipeline.speed_up(holder)
            self._has_sped_up = True
            rest = f' These run as they are: {_listed(stock)}.' if stock else ''
            runner.logger.info(f'FastPipelineHook takes over {_listed(faster)}.{rest}')


def _listed(names: list[str]) -> str:
    return ', '.join(names) or 'nothing'
