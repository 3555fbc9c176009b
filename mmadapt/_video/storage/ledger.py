"""The one small file through which all processes share a folder's budget.

Locks are POSIX record locks: they end with their process, are not inherited by forked workers,
and are the kind that an NFS server shares with its clients.
"""

from __future__ import annotations

import errno
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields

from mmadapt._video.storage.jobs import Job

MAX_LEDGER_BYTES = 32 * 2**10
_HEAD_BYTES = 96
_LOCK_SECONDS = 20.0
# The fields of a job that the file knows by other names.
_STORED_NAMES = {'namespace': 'view', 'val_namespace': 'val_view'}


def take_lock(descriptor: int, byte: int, seconds: float) -> bool:
    """Lock one byte of a file until it is closed. A stopped holder must not stop training."""
    import fcntl

    deadline = time.monotonic() + seconds
    pause = 5e-5
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.01)


class Ledger:
    """The open file: a line with the bytes in use, then the jobs as JSON. Writers hold its lock.

    Attributes:
        used: An upper bound on the bytes in use, or None if the files have to be counted.
        recount_at: When they are next due to be counted.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.used: int | None = None
        self.recount_at = 0
        words = os.pread(descriptor, _HEAD_BYTES, 0).split()
        if len(words) == 3 and words[2] == b'%d' % zlib.crc32(b' '.join(words[:2])):
            self.used, self.recount_at = int(words[0]), int(words[1])

    def set_used(self, used: int) -> None:
        self.used = used
        line = b'%d %d' % (used, self.recount_at)
        line += b' %d' % zlib.crc32(line)
        os.pwrite(self._descriptor, line.ljust(_HEAD_BYTES - 1) + b'\n', 0)

    def jobs(self) -> list[Job]:
        jobs = []
        # Live jobs announce themselves again within seconds.
        with suppress(TypeError, ValueError):
            for entry in json.loads(os.pread(self._descriptor, MAX_LEDGER_BYTES, _HEAD_BYTES)):
                with suppress(AttributeError, TypeError):
                    jobs.append(_from_entry(entry))
        return jobs

    def set_jobs(self, jobs: list[Job]) -> None:
        """Store the jobs, less the longest silent ones if they do not all fit."""
        entries = [_to_entry(job) for job in sorted(jobs, key=lambda job: job.heartbeat)]
        while len(text := json.dumps(entries).encode()) > MAX_LEDGER_BYTES - _HEAD_BYTES:
            del entries[0]
        os.pwrite(self._descriptor, text, _HEAD_BYTES)
        os.ftruncate(self._descriptor, _HEAD_BYTES + len(text))


@contextmanager
def locked_ledger(path: str) -> Iterator[Ledger]:
    """Open and lock the ledger, creating it if need be. Never nest two: one close unlocks both."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if not take_lock(descriptor, 0, _LOCK_SECONDS):
                raise TimeoutError(f'another process has held the lock on {path} for too long')
            if os.fstat(descriptor).st_nlink:  # Or else `cache clear` removed it meanwhile.
                yield Ledger(descriptor)
                return
        finally:
            os.close(descriptor)


def _to_entry(job: Job) -> dict:
    entry = {_STORED_NAMES.get(name, name): value for name, value in asdict(job).items()}
    if not job.world_size:
        # The first release drops every job if one has a field that it does not know.
        del entry['ranks'], entry['world_size']
    return {**entry.pop('unknown'), **entry}


def _from_entry(entry: dict) -> Job:
    names = {_STORED_NAMES.get(each.name, each.name): each.name for each in fields(Job)}
    del names['unknown']
    known = {names[stored]: value for stored, value in entry.items() if stored in names}
    return Job(**known, unknown={name: entry[name] for name in entry.keys() - names.keys()})
