"""Messages between the ranks that reach one which is waiting inside a collective."""

from __future__ import annotations

import atexit
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from mmengine.dist import broadcast_object_list, get_rank, get_world_size

from mmadapt import _torch

POLL_SECONDS = 0.1
_WAIT_SECONDS = 0.005


def new_store() -> Any:
    """An unused part of the process group's store. Every rank calls this at the same point."""
    # torchrun's store outlives a restart, and still holds the keys of the ranks before.
    names = [uuid.uuid4().hex]
    broadcast_object_list(names)
    return dist.PrefixStore(f'mmadapt/{names[0]}', _torch.default_store())


class Mailbox:
    """A part of the process group's key-value store, and a thread that keeps looking into it.

    Every rank constructs one at the same point. No method blocks in the store, since the threads
    share one connection. They raise RuntimeError once the store's host has gone.
    """

    def __init__(self) -> None:
        self._store = new_store()
        # Read now, since a step may pose as other ranks while the thread runs.
        self.rank, self.ranks = get_rank(), get_world_size()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def listen(self, look: Callable[[], None]) -> None:
        """Call ``look`` in a thread, again and again until ``close``."""

        def keep_looking() -> None:
            with suppress(RuntimeError):
                while not self._closed.wait(POLL_SECONDS):
                    look()

        self._thread = threading.Thread(target=keep_looking, name='mmadapt-mailbox', daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        self._closed.set()
        atexit.unregister(self.close)
        if self._thread is not None:
            self._thread.join(1)

    def count(self, key: str, more: int = 0) -> int:
        return self._store.add(key, more)

    def put(self, key: str, value: bytes) -> bytes:
        self._store.set(key, value)
        self.count(f'{key}/is_set', 1)
        return value

    def get(self, key: str) -> bytes | None:
        # The store's own get would wait for the key, and its compare_set crashes torch 2.1.
        return self._store.get(key) if self.count(f'{key}/is_set') else None

    def wait_for(self, found: Callable[[], Any], seconds: float) -> Any:
        """The first result of ``found`` that is true, or its last."""
        deadline = time.monotonic() + seconds
        while not (result := found()) and time.monotonic() < deadline:
            if self._closed.wait(_WAIT_SECONDS):
                break
        return result
