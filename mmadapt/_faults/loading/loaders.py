"""Putting a run's loaders under supervision."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._engine.loader import is_indexed
from mmadapt._engine.view import RunnerView
from mmadapt._faults.loading import torch_workers
from mmadapt._faults.loading.bad_samples import BadSamples
from mmadapt._faults.loading.iterator import Care, SupervisedIterator
from mmadapt._faults.loading.reader import Patience
from mmadapt._faults.loading.shared_memory import fit_queue
from mmadapt._faults.loading.watchdog import Watchdog
from mmadapt._faults.options import Options
from mmadapt._recovery.report import warn
from mmadapt._resume.mid_epoch import replay_batch_indices


class _Supervised(DataLoader):
    """Mixed into a loader's class. Hooks keep the loader itself, and may drop its workers."""

    care: Care
    iterators: weakref.WeakSet[SupervisedIterator]
    stock: type

    def _get_iterator(self) -> Any:
        self.iterators.add(iterator := SupervisedIterator(self, self.care))
        return iterator


class Loaders:
    """Supervises from construction until ``close``.

    Args:
        interrupt: Called during a wait for workers, which it may end by raising.
    """

    def __init__(self, runner: Runner, options: Options, interrupt: Callable[[], None]) -> None:
        self._runner, self._options, self._interrupt = runner, options, interrupt
        self.watchdog = Watchdog()
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._iterators: weakref.WeakSet[SupervisedIterator] = weakref.WeakSet()

    def supervise(self, loader: Any, *, is_training: bool) -> None:
        """From its next iterator on."""
        if loader is None or isinstance(loader, _Supervised):
            return
        if not _can_supervise(loader):
            self._runner.logger.info(
                f'FaultToleranceHook cannot replace the workers or samples of this '
                f'{type(loader).__name__}, which does not read plain batches of indices.'
            )
            return
        most = self._options.max_bad_samples if is_training else None
        care = Care(
            Patience(self.watchdog, self._options.worker_timeout, self._interrupt),
            BadSamples(self._runner, loader.dataset, most),
            partial(warn, self._runner),
        )
        stock = type(loader)
        members = dict(care=care, iterators=self._iterators, stock=stock)
        loader.__class__ = type(stock.__name__, (_Supervised, stock), members)
        self._loaders.add(loader)
        # AutoBatchSizeHook sizes training's queue, whose workers also decide the augmentations.
        if not is_training and (change := fit_queue(loader, care.patience)):
            care.warn(change)

    def adopt_running(self) -> None:
        """An iteration-based loop has started its iterator before any hook ran."""
        cycle = getattr(self._runner.train_loop, 'dataloader_iterator', None)
        running, loader = getattr(cycle, '_iterator', None), getattr(cycle, '_dataloader', None)
        if not isinstance(loader, _Supervised) or not torch_workers.is_stock_iterator(running):
            return
        # On resuming, the sampler may have got another seed since those were drawn.
        is_known = self._runner.iter == 0
        in_flight = [
            (replay_batch_indices(loader, number) or None) if is_known else None
            for number in torch_workers.batches_in_flight(running)
        ]
        assert cycle is not None
        cycle._iterator = adopted = SupervisedIterator(loader, loader.care, running, in_flight)
        torch_workers.replace_persistent(loader, running, adopted)
        self._iterators.add(adopted)

    @property
    def last_training_batch(self) -> list[Any] | None:
        loader = RunnerView(self._runner).loader()
        keys = loader.care.last_batch if isinstance(loader, _Supervised) else None
        return None if keys is None else list(keys)

    def worker_pids(self) -> list[int]:
        return [pid for iterator in self._iterators for pid in iterator.worker_pids]

    def restart_workers(self) -> bool:
        """Whether there were any that could be."""
        found = [each for each in self._iterators if each.worker_pids and each.can_restart]
        for iterator in found:
            iterator.restart()
        return bool(found)

    def kill_workers(self) -> None:
        for iterator in list(self._iterators):
            iterator.kill_workers()

    def close(self) -> None:
        self.watchdog.close()
        for loader in self._loaders:
            loader.__class__ = loader.stock


def _can_supervise(loader: Any) -> bool:
    is_plain = is_indexed(loader) and loader.batch_sampler is not None
    return is_plain and torch_workers.makes_stock_iterators(loader)
