"""Noting the signals that ask a run to stop."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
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
        for_threads: Whether another thread reads ``number``. It then learns of a signal while the
            main thread is still inside a long call, such as a backward pass.
    """

    def __init__(self, *, for_threads: bool = False) -> None:
        self._number = 0
        self._pid = os.getpid()
        self._first_seen: dict[int, float] = {}
        self._earlier: dict[int, Any] = {}
        for number in _NUMBERS if is_main_thread() else ():
            # None stands for a handler in C, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._earlier[number] = signal.signal(number, self._handle)
        self._wakeup = _Wakeup.take() if for_threads and self._earlier else None
        _listening.append(self)

    @property
    def number(self) -> int:
        """The first signal that came, or 0."""
        if not self._number and self._wakeup is not None and not is_main_thread():
            # A handler that was installed after ours has taken its signal over.
            numbers = (n for n in self._wakeup.read() if signal.getsignal(n) == self._handle)
            self._number = next(numbers, 0) or self._number
        return self._number

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:
            return  # A worker goes on until its rank has saved.
        since = time.monotonic() - self._first_seen.setdefault(number, time.monotonic())
        if number == signal.SIGINT and since > _SAME_PRESS_SECONDS:
            raise KeyboardInterrupt
        self._number = self._number or number

    def close(self) -> None:
        """Put the earlier handlers back. A user's own runs only now, since it may well exit."""
        _listening.remove(self)
        self.stop_waking()
        for number in self._earlier:
            self.give_back(number)
        for number in self._first_seen:
            handler = self._earlier[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)

    def stop_waking(self) -> None:
        if self._wakeup is not None:
            self._wakeup.close()

    def give_back(self, number: int) -> None:
        if number in self._earlier and signal.getsignal(number) == self._handle:
            signal.signal(number, self._earlier[number])


class _Wakeup:
    """A socket to which the interpreter writes each signal's number as soon as it comes."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        for end in (self._reader, self._writer):
            end.setblocking(False)

    @classmethod
    def take(cls) -> _Wakeup | None:
        """None if the process's one such socket is in use, as by asyncio."""
        wakeup = cls()
        earlier = signal.set_wakeup_fd(wakeup._writer.fileno(), warn_on_full_buffer=False)
        if earlier == -1:
            return wakeup
        wakeup.close()
        signal.set_wakeup_fd(earlier)
        return None

    def read(self) -> bytes:
        try:
            return self._reader.recv(4096)
        except OSError:  # It is empty, or has just been closed.
            return b''

    def close(self) -> None:
        if (present := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(present)
        self._reader.close()
        self._writer.close()


def _in_child() -> None:
    """A pool of processes ends its members with SIGTERM, and waits for them."""
    while _listening:
        signals = _listening.pop()
        signals.stop_waking()
        signals.give_back(signal.SIGTERM)


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_in_child)
