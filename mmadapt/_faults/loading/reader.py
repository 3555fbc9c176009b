"""One set of workers, and the batches of indices that they have in hand."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._faults.loading import torch_workers
from mmadapt._faults.loading.watchdog import Watchdog

# For worker_timeout='auto'. It stays below the 10 minutes after which NCCL gives up on a rank.
_LEAST_TIMEOUT_SECONDS, _FIRST_TIMEOUT_SECONDS, _TIMES_THE_LONGEST = 300.0, 1800.0, 10


class WorkerLost(BaseException):
    """No ``Exception``, which torch would catch."""


@dataclass
class Patience:
    """How long to wait for the workers of one loader.

    Attributes:
        interrupt: Called during a wait, which it may end by raising.
    """

    watchdog: Watchdog
    timeout_seconds: float | None
    interrupt: Callable[[], None]
    longest_seconds: float | None = None

    @property
    def limit_seconds(self) -> float:
        if self.timeout_seconds is not None:
            return self.timeout_seconds
        if self.longest_seconds is None:
            return _FIRST_TIMEOUT_SECONDS
        return max(_LEAST_TIMEOUT_SECONDS, _TIMES_THE_LONGEST * self.longest_seconds)

    def wait(self, iterator: Any, call: Callable[[], Any]) -> Any:
        """Call something that waits for the iterator's workers. Raises WorkerLost."""
        if not (workers := torch_workers.workers_of(iterator)):
            return call()
        watchdog = self.watchdog

        def check() -> None:
            self.interrupt()
            _check_alive(iterator)
            if watchdog.waited_seconds > self.limit_seconds:
                raise WorkerLost(f'gave no batch for {self.limit_seconds:g} s')

        _check_alive(iterator)
        watchdog.waited_seconds = 0.0
        try:
            try:
                watchdog.check = check
                result = call()
            finally:
                watchdog.check = None
        except StopIteration:
            raise
        except Exception:
            workers[0].join(0.2)  # A broken connection can come before the death that caused it.
            _check_alive(iterator)
            raise
        self.longest_seconds = max(self.longest_seconds or 0, watchdog.waited_seconds)
        return result


def _check_alive(iterator: Any) -> None:
    for worker in torch_workers.workers_of(iterator):
        if (code := worker.exitcode) is not None:
            how = signal.strsignal(-code) if code < 0 else f'exit status {code}'
            raise WorkerLost(f'died ({how})')


class Indices:
    """Stands in for a batch sampler, and keeps each batch until it has been delivered.

    Attributes:
        pending: Oldest first. None for a batch that was drawn before this object came.
        repeats: Whether the next iterator takes up the present pass, pending batches first.
    """

    def __init__(
        self, batches: Iterable[Any], watchdog: Watchdog, amend: Callable[[Any], Any] = lambda b: b
    ) -> None:
        self.pending: deque[Any] = deque()
        self.amend, self.repeats, self.passes = amend, False, 0
        self._batches, self._watchdog = batches, watchdog
        self._rest: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if not self.repeats:
            self.begin_pass()
        return self._with_pending()

    def begin_pass(self) -> None:
        check, self._watchdog.check = self._watchdog.check, None
        self._rest, self.passes = iter(self._batches), self.passes + 1
        self.pending.clear()
        self._watchdog.check = check

    def take_over(self, rest: Iterator[Any]) -> Iterator[Any]:
        self._rest = rest
        return self._fresh()

    def _with_pending(self) -> Iterator[Any]:
        yield from map(self.amend, list(self.pending))
        yield from self._fresh()

    def _fresh(self) -> Iterator[Any]:
        while True:
            # An exception from the watchdog would close the sampler, and cut the epoch short.
            check, self._watchdog.check = self._watchdog.check, None
            if (batch := next(self._rest, None)) is not None:
                self.pending.append(batch)
            self._watchdog.check = check
            if batch is None:
                return
            yield self.amend(batch)


def reindexed(loader: DataLoader, indices: Indices, **options: Any) -> DataLoader:
    """A loader that makes a new iterator each time, and does not keep ``loader`` alive."""
    copy = _torch.ReindexedLoader(loader, loader.dataset)
    vars(copy).update(options, indices=indices)
    return copy


def start_again(loader: DataLoader) -> Any:
    """New workers, for which the run's own generator is not drawn from."""
    with torch.random.fork_rng(devices=[]):
        return _torch.new_iterator(loader)
