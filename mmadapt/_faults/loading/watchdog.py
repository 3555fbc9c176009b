"""Breaking off a wait for workers, or a metric.

A worker that dies in the middle of a message leaves the reader blocked, whatever its timeout. Only
an exception from a signal handler ends that wait, and the iterator is of no use afterwards.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmadapt._faults.loading import torch_workers
from mmadapt._faults.signals import is_main_thread

_TICK_SECONDS = 0.1


class _BrokenOff(BaseException):
    pass


class Watchdog:
    """Calls ``check`` in the main thread, when a child ends and at every tick.

    Attributes:
        check: Set only while the main thread waits for workers. It may raise.
        waited_seconds: Counted in ticks, so that the time of a suspended job is left out.
    """

    def __init__(self) -> None:
        self.check: Callable[[], None] | None = None
        self.waited_seconds = 0.0
        self._is_due: Callable[[], Any] | None = None
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        if is_main_thread() and os.name == 'posix':
            torch_workers.install_child_handler()
            self._earlier = signal.signal(signal.SIGCHLD, self._handle)
            self._thread = threading.Thread(target=self._tick, name='mmadapt-watchdog', daemon=True)
            self._thread.start()

    @contextmanager
    def breaking_off(self, is_due: Callable[[], Any]) -> Iterator[None]:
        """Leave the block as soon as ``is_due``. Until then it is not disturbed by ticks."""

        def check() -> None:
            if is_due():
                raise _BrokenOff

        with suppress(_BrokenOff):
            try:
                self._is_due, self.check = is_due, check
                yield
            finally:
                self._is_due = self.check = None

    def _handle(self, number: int, frame: Any) -> None:
        # torch's handler raises for a dead worker, which could be in the middle of an update.
        with suppress(RuntimeError):
            if callable(self._earlier):
                self._earlier(number, frame)
        check, self.check = self.check, None
        if check is not None:
            check()
            self.check = check

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            is_due = self._is_due
            if self.check is not None and (is_due is None or is_due()):
                self.waited_seconds += _TICK_SECONDS
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join()
            signal.signal(signal.SIGCHLD, self._earlier or signal.SIG_DFL)
