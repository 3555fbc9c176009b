"""The host memory that a loader's prefetched batches take, and the bounds that follow."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mmadapt._core.bounds import Cap, lowest
from mmadapt._memory import host

# Other processes use the host too, and its memory fails without a catchable error.
_HOST_SHARE = 0.8


@dataclass(frozen=True)
class Queue:
    """The batches of one loader, at one size.

    Attributes:
        tensor_bytes: What one batch has in tensors, which travel through shared memory.
        total_bytes: What it has in all.
    """

    workers: int
    prefetch_factor: int
    pinned: bool
    tensor_bytes: float
    total_bytes: float

    @property
    def batches(self) -> int:
        """Those that wait in shared memory: prefetched, in use, and just used."""
        return self.workers * self.prefetch_factor + 2 if self.workers else 0

    @property
    def host_bytes(self) -> float:
        """What the loader holds, beside the step's own batch."""
        return (self.batches * (2 if self.pinned else 1) + self.workers) * self.total_bytes

    def shortened(self, room: float) -> tuple[dict[str, Any], float]:
        """The options that keep a share ``room`` of the batches, and the share that they keep."""
        if room >= 1 or not self.batches:
            return {}, 1.0
        workers = min(self.workers, math.floor(room * self.batches) - 2)
        if workers < 1:
            return dict(num_workers=0, persistent_workers=False, prefetch_factor=None), 0.0
        return dict(num_workers=workers, prefetch_factor=1), (workers + 2) / self.batches


def host_caps(queues: Sequence[Queue], size: int) -> list[Cap]:
    """Bounds on the batch size with queues as long as these, which hold batches of ``size``."""
    if sys.platform != 'linux':
        return []
    shared = sum(queue.batches * queue.tensor_bytes for queue in queues) / size
    total = sum(queue.host_bytes + 2 * queue.total_bytes for queue in queues) / size
    share = _HOST_SHARE / host.ranks_on_host()
    caps = [Cap('host_memory', int(share * host.free_bytes() / total))] if total else []
    if shared:
        caps.append(Cap('shared_memory', int(share * host.free_shared_bytes() / shared)))
    return caps


def largest_host_caps(queues_at: Callable[[int], Sequence[Queue]], start: int) -> list[Cap]:
    """The same where a hook gives smaller batches a longer queue, so that the bounds move."""
    caps = host_caps(queues_at(start), start)
    rising = True
    while caps and (size := lowest(caps).size) > 0:
        if queues_at(size)[0].batches == queues_at(start)[0].batches:
            break
        own = host_caps(queues_at(size), size)
        rising = rising and lowest(own).size > size
        if not rising and lowest(own).size >= size:
            break
        start, caps = size, own
    return caps
