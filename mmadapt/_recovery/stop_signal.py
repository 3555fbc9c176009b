"""Stopping every rank when one of them cannot go on."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mmengine.dist import get_rank, get_world_size

from mmadapt._resume.mailbox import new_store

POLL_SECONDS = 1.0
GRACE_SECONDS = 10.0
SAVE_SECONDS = 600.0


class StopSignal:
    """Lets one rank stop all of them, even those that wait for it inside a collective.

    It goes through the process group's key-value store, which a thread on each rank polls.
    """

    def __init__(self, logger: Any) -> None:
        self._store = new_store()
        self._logger = logger
        self._world_size = get_world_size()
        self._rank = get_rank()
        self._closed = threading.Event()
        self.reason: str | None = None
        """Why another rank stopped, once it has."""
        self._thread = threading.Thread(target=self._listen, name='mmadapt-oom-stop', daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * POLL_SECONDS)
        atexit.unregister(self.close)

    def send(self, explain: Callable[[], str]) -> str | None:
        """Stop every rank. Only the first to call runs ``explain``; the rest get its reason."""
        self.close()
        try:
            first = self._store.add('claims', 1) == 1
        except RuntimeError:  # the store went down with the rank that held it
            return self.reason
        if first:
            self.reason = explain()
        with suppress(RuntimeError):
            if first:
                self._store.set('reason', self.reason)
                self._store.add('sent', 1)
                self._store.add('heard', 1)
            # A launcher kills all ranks when one exits, so none leaves before the checkpoint is
            # written and the others have logged the reason.
            elif self.reason is None and self._wait_for('sent', 1, SAVE_SECONDS):
                self._hear()
            self._wait_for('heard', self._world_size, 5 * POLL_SECONDS)
        return self.reason

    def _wait_for(self, key: str, count: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._store.add(key, 0) < count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def _hear(self) -> None:
        self.reason = self._store.get('reason').decode()
        self._logger.error(f'Rank {self._rank} stops too. {self.reason}')
        self._store.add('heard', 1)

    def _listen(self) -> None:
        with suppress(RuntimeError):
            while self.reason is None and not self._closed.wait(POLL_SECONDS):
                if self._store.add('sent', 0):
                    self._hear()
        # The main thread raises if it can. Inside an NCCL collective it never will.
        if self.reason is not None and not self._closed.wait(GRACE_SECONDS):
            os._exit(1)
