"""Noting the signals that ask a run to stop."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

_NUMBERS = [getattr(signal, n) for n in ('SIGTERM', 'SIGUSR1', 'SIGINT') if hasattr(signal, n)]
# A launcher forwards the Ctrl-C that the terminal has sent to its ranks already.
_SAME_PRESS_SECONDS = 1.0
_listening: list[StopSignals] = []


def is_main_thread() -> bool:
    """Only there can Python handle signals."""
    return threading.current_thread() is threading.main_thread()


class StopSignals:
    """Handles them from construction until ``close``.

    Args:
        on_signal: Called in the handler, and so anywhere in the main thread.

    Attributes:
        number: The first signal that came, or 0.
    """

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self.number = 0
        self._on_signal, self._pid = on_signal, os.getpid()
        self._first_seen: dict[int, float] = {}
        self._earlier: dict[int, Any] = {}
        for number in _NUMBERS if is_main_thread() else ():
            # None stands for a handler in C, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._earlier[number] = signal.signal(number, self._handle)
        _listening.append(self)

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:
            return  # A worker goes on until its rank has saved.
        since = time.monotonic() - self._first_seen.setdefault(number, time.monotonic())
        if number == signal.SIGINT and since > _SAME_PRESS_SECONDS:
            raise KeyboardInterrupt
        self.number = self.number or number
        self._on_signal()

    def close(self) -> None:
        """Put the earlier handlers back. A user's own runs only now, since it may well exit."""
        _listening.remove(self)
        for number in self._earlier:
            self.give_back(number)
        for number in self._first_seen:
            handler = self._earlier[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)

    def give_back(self, number: int) -> None:
        if number in self._earlier and signal.getsignal(number) == self._handle:
            signal.signal(number, self._earlier[number])


def _in_child() -> None:
    """A pool of processes ends its members with SIGTERM, and waits for them."""
    while _listening:
        _listening.pop().give_back(signal.SIGTERM)


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_in_child)
