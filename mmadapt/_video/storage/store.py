"""What the cache's policy needs of the place that keeps its records."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from mmadapt._video.storage.jobs import Job


class Address(NamedTuple):
    """Names one record."""

    namespace: str
    epoch: int
    sample: int


class Store(Protocol):
    """Records within a budget, shared between jobs. A write that is refused raises OSError."""

    root: str

    def has(self, address: Address) -> bool: ...

    def read(self, address: Address) -> np.ndarray | None: ...

    def write(self, address: Address, buffer: np.ndarray, limit: int) -> bool:
        """Add a record, all at once, unless that would take the store above ``limit``."""

    def discard(self, address: Address, *, damaged: bool) -> None:
        """Delete a record that cannot be used."""

    def was_read(self, address: Address, job_ids: Sequence[str]) -> bool:
        """Whether all of these jobs have released the record."""

    def release(self, address: Address, job_id: str, other_ids: Sequence[str]) -> None:
        """Note that a job has read a record, and delete it if the others have too."""

    def epochs(self) -> list[tuple[str, int]]:
        """Each namespace and epoch that has records."""

    def evict(self, namespace: str, epoch: int, wanted: float = math.inf) -> int:
        """Delete an epoch's records until ``wanted`` bytes are free. Returns the bytes freed."""

    def status(self) -> tuple[int, list[Job]]:
        """The bytes in use, and the jobs that have used the store."""

    def name(self) -> str:
        """The same for all processes that share the store, on any machine, and for no others."""

    def peek_jobs(self) -> list[Job]:
        """The same jobs, for a reader that may not write."""

    def disk_room(self) -> int:
        """The bytes that could still be added, whatever the budget."""

    def announce(self, job: Job, *, may_recount: bool = False) -> None:
        """Add or update a job."""

    def decoding(self, namespace: str, sample: int) -> AbstractContextManager[None]:
        """Wait for any other process that is making this sample, and keep the others waiting."""
