"""A loader's iterator that outlives its workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._core.errors import AdaptError
from mmadapt._faults.errors import Stop
from mmadapt._faults.loading import torch_workers
from mmadapt._faults.loading.bad_samples import BadSamples, find_culprit
from mmadapt._faults.loading.reader import Indices, Patience, WorkerLost, reindexed, start_again
from mmadapt._faults.report import describe_batch

_MOST_LOSSES_IN_A_ROW = 5


@dataclass
class Care:
    """What the iterators of one loader share.

    Attributes:
        last_batch: The indices of the batch that was delivered last, if they are known.
    """

    patience: Patience
    bad_samples: BadSamples
    warn: Callable[[str], None]
    last_batch: Any = None


class SupervisedIterator:
    """Passes on the batches of torch's own iterator, and replaces that when it fails.

    Args:
        running: An iterator that ``loader`` has started already.
        in_flight: The indices of the batches that it has in hand, each None if unknown.
    """

    def __init__(
        self, loader: DataLoader, care: Care, running: Any = None, in_flight: Sequence[Any] = ()
    ) -> None:
        self._care = care
        batches = _torch.index_batches(loader)
        self._indices = Indices(batches, care.patience.watchdog, care.bad_samples.amend)
        self._loader = reindexed(loader, self._indices)
        if running is None:
            running = _torch.new_iterator(self._loader)
        else:
            self._indices.pending.extend(in_flight)
            torch_workers.reroute_indices(running, self._indices)
        self._inner = running

    def __iter__(self) -> SupervisedIterator:
        return self

    def __len__(self) -> int:
        return len(self._indices)

    def __next__(self) -> Any:
        losses = 0
        while True:
            try:
                batch = self._care.patience.wait(self._inner, partial(next, self._inner))
            except WorkerLost as lost:
                losses += 1
                self._after_loss(str(lost), losses)
            except (StopIteration, AdaptError):
                raise
            except Exception as error:
                try:
                    self._after_error(error)
                except Stop as stop:
                    raise stop from error
            else:
                keys = self._indices.pending.popleft()
                self._care.last_batch = None if keys is None else self._indices.amend(keys)
                return batch

    @property
    def worker_pids(self) -> list[int]:
        return [worker.pid for worker in torch_workers.workers_of(self._inner)]

    @property
    def can_restart(self) -> bool:
        return all(batch is not None for batch in self._indices.pending)

    def kill_workers(self) -> None:
        torch_workers.kill_workers(self._inner)

    def restart(self) -> None:
        """New workers take up the batches that the old ones had in hand."""
        self.kill_workers()
        if not self.can_restart:
            raise Stop("The loader's workers failed on batches whose samples are not known.")
        self._indices.repeats = True
        self._inner = start_again(self._loader)
        self._indices.repeats = False

    def _after_loss(self, how: str, losses: int) -> None:
        self.kill_workers()
        if losses >= _MOST_LOSSES_IN_A_ROW:
            raise Stop(
                f'A loader worker {how}, {losses} times in a row, though each sample can be read '
                'alone. Host memory or /dev/shm may be short: try fewer workers.'
            )
        if losses > 1 and self.can_restart:
            self._replace_culprit(list(self._indices.pending))
        self.restart()
        self._care.warn(
            f'A loader worker {how}, and the workers were replaced. No sample is lost or repeated, '
            'but their random augmentations start afresh.'
        )

    def _after_error(self, error: Exception) -> None:
        self.kill_workers()
        batch = self._indices.pending[0] if self._indices.pending else None
        if batch is None:
            raise Stop(f'Loading a batch failed with {type(error).__name__}.')
        if not self._replace_culprit([batch]):
            raise Stop(
                f'Loading a batch failed with {type(error).__name__}, though each of its samples '
                f'can be read alone. {describe_batch(self._loader.dataset, list(batch))}'
            )
        self.restart()

    def _replace_culprit(self, batches: list[Any]) -> bool:
        keys = [key for batch in batches for key in self._indices.amend(batch)]
        if culprit := find_culprit(self._loader, keys, self._care.patience):
            self._care.bad_samples.add(*culprit)
        return culprit is not None

    # torch and its users call these two on an iterator.

    def _reset(self, loader: DataLoader) -> None:
        passes = self._indices.passes
        try:
            begin = partial(torch_workers.begin_next_pass, self._inner, self._loader)
            if not self.worker_pids:
                raise WorkerLost('was stopped')
            self._care.patience.wait(self._inner, begin)
        except WorkerLost as lost:
            if self._indices.passes == passes:
                self._indices.begin_pass()
            self._after_loss(str(lost), 1)

    def _shutdown_workers(self) -> None:
        _torch.stop_workers(self._inner)
