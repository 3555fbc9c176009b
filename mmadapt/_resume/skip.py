"""Resuming an iteration-based run at its next batch, without loading the batches before it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import mmengine
import torch
from mmengine.runner import IterBasedTrainLoop, Runner
from mmengine.utils import digit_version
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._engine.loader import index_sampler, is_indexed
from mmadapt._engine.patch import Patch
from mmadapt._resume.mid_epoch import restore_order
from mmadapt._resume.record import Record

_END = object()


def skip_trained_batches(runner: Runner) -> None:
    """Make a resumed loop pass over the indices of its past batches, where it would load them.

    Call it after the checkpoint is loaded and before a hook replaces the loader: first thing in
    ``before_train``. The skip itself happens when the loop asks for it, on whichever loader is in
    place by then. A second call does nothing, nor does one in any other kind of run.
    """
    loop = runner.train_loop
    cycle = getattr(loop, 'dataloader_iterator', None)
    if cycle is None or loop.iter == 0 or isinstance(cycle, _Skipping):
        return
    restore_order(runner, Record(meta=dict(seed=runner.seed)))
    stock = type(cycle)
    reloads = os.environ.get('MMADAPT_RELOAD_ON_RESUME', '0') not in ('', '0')
    # Only in a known loop can a plain ``next`` be taken for one whose batch is dropped.
    if not hasattr(stock, 'skip_iter') and (reloads or not advances_on_resume(type(loop))):
        return
    fast_forwards = getattr(loop, 'fast_forward_on_resume', False)
    if fast_forwards and not reloads and is_indexed(loop.dataloader):
        # OneDL's option starts the samples over, to save time that this skip does not take.
        loop.fast_forward_on_resume = False
        runner.logger.info('fast_forward_on_resume is not needed: the run keeps its sample order.')
    # The class carries the skip, because install_train_loader makes another iterator of it.
    members = dict(loop=loop, stock=stock, reloads=reloads)
    loop.dataloader_iterator.__class__ = type(stock.__name__, (_Skipping, stock), members)


def advances_on_resume(loop_class: Any) -> bool:
    """Whether ``run`` is mmengine's own, in a version known to pass over ``iter`` batches."""
    is_own = inspect.unwrap(loop_class.run).__module__ == IterBasedTrainLoop.__module__
    return is_own and digit_version(mmengine.__version__) >= digit_version('0.10.7')


class _Skipping:
    """Mixed into the loop's endless iterator until the past batches are behind it."""

    loop: Any
    stock: type
    reloads: bool
    _epoch: int
    _calls = 0

    def __init__(self, dataloader: Any) -> None:
        # The workers start at the skip, or they would prefetch past batches.
        self.stock.__init__(self, ())  # type: ignore[misc]
        self._dataloader = dataloader
        self._iterator: Any = None if is_indexed(dataloader) else iter(dataloader)

    def __next__(self: Any) -> Any:
        """mmengine's loop calls this once for each past batch, and drops the result."""
        # A hook has sent the run back to its start, or a loop that could ask to skip has not.
        if self.loop.iter == 0 or hasattr(self.stock, 'skip_iter'):
            self.skip_iter(0)
            return next(self)
        self._calls += 1
        if self._calls == self.loop.iter:
            self.skip_iter(self._calls)
        return None

    def skip_iter(self, count: int) -> None:
        """Pass over the first ``count`` batches. OneDL's loop calls this by name."""
        loader, reloads = self._dataloader, self.reloads
        self.__class__ = self.stock
        if reloads or not is_indexed(loader):
            return _discard(self, count)
        batches = _torch.index_batches(loader)
        # A sampler may keep its position in itself, so a pass that has begun is carried on.
        rest, drawn = (
            (iter(batches), 0)
            if self._iterator is None
            else _torch.remaining_index_batches(self._iterator)
        )
        if count < drawn:  # The workers have these in hand already.
            return _discard(self, count)
        _torch.stop_workers(self._iterator)
        _torch.forget_persistent_workers(loader)
        for _ in range(count - drawn + 1):
            if (batch := next(rest, _END)) is _END:
                self._epoch += 1
                _set_epoch(loader, self._epoch)
                rest = iter(batches)
                batch = next(rest)
        resumed = _ResumedBatches(chain([batch], rest), batches)
        # Starting an iterator draws a seed, which a plain resume has no cause to draw again.
        with Patch(loader, _index_source(loader), resumed), torch.random.fork_rng(devices=[]):
            self._iterator = iter(loader)
        return None


class _ResumedBatches:
    """The rest of one pass, and then whole passes: persistent workers keep their first source."""

    def __init__(self, rest: Iterator[Any], batches: Any) -> None:
        self._rest: Iterator[Any] | None = rest
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        # A generator, because torch calls iter() once more than it makes passes.
        rest, self._rest = self._rest, None
        yield from self._batches if rest is None else rest


def _index_source(loader: DataLoader) -> str:
    if isinstance(loader, _torch.ReindexedLoader):
        return 'indices'
    return 'sampler' if loader.batch_sampler is None else 'batch_sampler'


def _set_epoch(loader: DataLoader, epoch: int) -> None:
    for sampler in (loader.sampler, index_sampler(loader)):
        if hasattr(sampler, 'set_epoch'):
            sampler.set_epoch(epoch)
            return


def _discard(cycle: Any, count: int) -> None:
    for _ in range(count):
        next(cycle)
