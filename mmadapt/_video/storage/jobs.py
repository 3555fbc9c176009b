"""What a run tells the others that use its folder."""

from __future__ import annotations

import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from mmadapt._video.storage.layout import holds_proxies

# A job on another machine that has been silent for this long is taken to have died.
_SILENCE_SECONDS = 600


@cache
def _this_host() -> str:
    namespace = ''
    with suppress(OSError):
        # Containers can share a host name without seeing each other's processes.
        namespace = os.readlink('/proc/self/ns/pid')
    return f'{socket.gethostname()} {namespace}'.strip()


@dataclass
class Job:
    """A training run, with all of its ranks, or a filler that waits for none."""

    max_size: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    is_filler: bool = False
    work_dir: str = ''
    seed: int = 0
    sampler_seed: int = 0  # the same as seed, except after resuming a run that had no fixed one
    family: str = ''
    namespace: str = ''
    val_namespace: str = ''
    first_epoch: int = 0
    end_epoch: int = 0
    progress: float = 0.0  # in epochs, as far as the model has got
    epoch_bytes: int = 0  # what one epoch's records, or all proxies, take; 0 until one is made
    val_bytes: int = 0
    totals: dict[str, float] = field(default_factory=dict)
    host: str = field(default_factory=_this_host)
    pid: int = field(default_factory=os.getpid)
    heartbeat: float = 0.0
    finished: bool = False
    # Set only if the run's other ranks have folders of their own.
    ranks: list[int] = field(default_factory=list)
    world_size: int = 0
    # What a later version has written, to be written back as it is.
    unknown: dict[str, Any] = field(default_factory=dict)

    @property
    def share(self) -> float:
        """The part of each epoch that is read from this folder."""
        return len(self.ranks) / self.world_size if self.world_size else 1.0

    @property
    def reads_proxies(self) -> bool:
        return holds_proxies(self.namespace)

    @property
    def epoch(self) -> int:
        return int(self.progress)

    def use(self, namespace: str, family: str) -> None:
        if namespace.startswith('val'):
            self.val_namespace = namespace
        else:
            self.namespace, self.family = namespace, family

    def is_alive(self) -> bool:
        if self.finished or time.time() - self.heartbeat > _SILENCE_SECONDS:
            return False
        if self.host == _this_host():
            try:
                os.kill(self.pid, 0)
            except ProcessLookupError:
                return False
            except PermissionError:
                pass  # Another user's.
        return True
