"""The folder of records, and the promise that it stays within its budget.

Space is charged before a file appears and refunded after it is gone, both under the ledger's
lock. A process killed at any point therefore leaves the count too high, never too low, and the
next recount corrects it.
"""

from __future__ import annotations

import itertools
import math
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from mmadapt._video.storage import layout, version
from mmadapt._video.storage.jobs import Job
from mmadapt._video.storage.layout import BLOCK_BYTES, Address, footprint
from mmadapt._video.storage.ledger import MAX_LEDGER_BYTES, Ledger, locked_ledger, take_lock

# The ledger at its largest, the lock file, the version file, and the two folders above them.
OVERHEAD_BYTES = MAX_LEDGER_BYTES + 5 * BLOCK_BYTES
_DISK_RESERVE_BYTES = 2**30
_ABANDONED_SECONDS = 600
_DECODE_SECONDS = 60.0
_FILES_PER_LOCK = 64
# Recounts are spaced to take at most this share of the time.
_RECOUNT_SHARE = 0.002


class FolderStore:
    """The records under ``cache_dir``, shared between jobs. A refused write raises OSError."""

    def __init__(self, cache_dir: str) -> None:
        self.root = os.path.join(cache_dir, layout.ROOT_NAME)
        self.ledger_path = f'{self.root}/ledger'
        self._locks_path = f'{self.root}/locks'

    def path(self, address: Address) -> str:
        return self._stem(address) + layout.RECORD_SUFFIX

    def _stem(self, address: Address) -> str:
        return f'{self.root}/{address.namespace}/{address.epoch}/{address.sample}'

    def _marks(self, address: Address, job_ids: Sequence[str]) -> list[str]:
        """The empty files that say that a job has read a record which others still need."""
        return [f'{self._stem(address)}.{job_id}.read' for job_id in job_ids]

    def has(self, address: Address) -> bool:
        return os.path.exists(self.path(address))

    def epochs(self) -> list[tuple[str, int]]:
        """Each namespace and epoch that has records."""
        names = layout.list_namespaces(self.root)
        return [(name, epoch) for name in names for epoch in layout.list_epochs(self.root, name)]

    def discard(self, address: Address, *, damaged: bool) -> None:
        # A damaged record's size is not what was charged for it.
        self.remove([self.path(address)], refund=not damaged)
        if damaged:
            self.recount_soon()

    def was_read(self, address: Address, job_ids: Sequence[str]) -> bool:
        """Whether all of these jobs have released the record."""
        return all(map(os.path.exists, self._marks(address, job_ids)))

    def release(self, address: Address, job_id: str, other_ids: Sequence[str]) -> None:
        """Note that a job has read a record, and delete it if the others have too."""
        marks = self._marks(address, other_ids)
        if marks and self.has(address):
            # Mark first and look second, so that of two readers at once, one sees the other.
            marks += self._marks(address, [job_id])
            try:
                open(marks[-1], 'ab').close()
            except FileNotFoundError:
                return
            if not all(map(os.path.exists, marks)):
                return
        self.remove([self.path(address), *marks])

    def read(self, address: Address) -> np.ndarray | None:
        try:
            with open(self.path(address), 'rb', buffering=0) as file:
                buffer = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
                return buffer[: file.readinto(buffer.data)]
        except OSError:
            return None

    def write(self, address: Address, buffer: np.ndarray, limit: int) -> bool:
        """Add a record, all at once, unless that would take the folder above ``limit``."""
        path, stem = self.path(address), self._stem(address)
        folder = os.path.dirname(path)
        temporary = f'{stem}.{os.urandom(6).hex()}{layout.TEMPORARY_SUFFIX}'
        try:
            with ExitStack() as stack:
                with self._ledger() as (ledger, used):
                    missing = [at for at in (os.path.dirname(folder), folder) if not _is_folder(at)]
                    used += footprint(buffer.size) + BLOCK_BYTES * len(missing)
                    if used > limit:
                        return False
                    ledger.set_used(used)
                    for name in missing:
                        os.mkdir(name)
                    file = stack.enter_context(open(temporary, 'xb'))
                    # At its final size from the start, so that a recount charges it in full.
                    file.truncate(buffer.size)
                file.write(buffer.data)
            with self._ledger() as (ledger, used):
                with suppress(FileNotFoundError):
                    used -= footprint(os.lstat(path).st_size)  # of the record that it replaces
                os.replace(temporary, path)
                ledger.set_used(used)
        except FileNotFoundError:
            return False  # Evicted or cleared while it was being written.
        except OSError:
            with suppress(OSError):
                self.remove([temporary])
                self.recount_soon()
            raise
        return True

    def remove(self, paths: Iterable[str], *, refund: bool = True) -> int:
        """Delete files, and return the bytes refunded."""
        freed = 0
        with self._ledger() as (ledger, used):
            for path in paths:
                with suppress(FileNotFoundError):
                    size = os.lstat(path).st_size
                    os.unlink(path)
                    freed += footprint(size) if refund else 0
            ledger.set_used(used - freed)
        return freed

    def evict(self, namespace: str, epoch: int, wanted: float = math.inf) -> int:
        """Delete an epoch's files until ``wanted`` bytes are free, and its folders once empty."""
        freed = 0
        files = layout.list_files(self.root, namespace, epoch)
        step = _FILES_PER_LOCK if wanted == math.inf else 1
        while paths := [entry.path for entry in itertools.islice(files, step)]:
            freed += self.remove(paths)
            if freed >= wanted:
                return freed
        with self._ledger() as (ledger, used):
            for folder in (f'{self.root}/{namespace}/{epoch}', f'{self.root}/{namespace}'):
                with suppress(OSError):
                    os.rmdir(folder)
                    used -= BLOCK_BYTES
                    freed += BLOCK_BYTES
            ledger.set_used(used)
        return freed

    def status(self) -> tuple[int, list[Job]]:
        """The bytes in use, and the jobs that have used the folder."""
        with self._ledger() as (ledger, used):
            return used, ledger.jobs()

    def name(self) -> str:
        """The same for all processes that share the folder, on any machine, and for no others."""
        with self._ledger():
            return version.claim(self.root)

    def peek_jobs(self) -> list[Job]:
        """The jobs, for a reader that may not write to the folder."""
        with suppress(OSError), open(self.ledger_path, 'rb') as file:
            return Ledger(file.fileno()).jobs()
        return []

    def disk_room(self) -> int:
        """What the disk can give, short of the space that checkpoints and logs will need."""
        disk = shutil.disk_usage(self.root)
        return disk.free - min(_DISK_RESERVE_BYTES, disk.total // 20)

    def announce(self, job: Job, *, may_recount: bool = False) -> None:
        """Add or update a job. The first live job recounts, since the machine may have crashed."""
        job.heartbeat = time.time()
        with self._ledger() as (ledger, _):
            jobs = ledger.jobs()
            ledger.set_jobs([other for other in jobs if other.id != job.id] + [job])
            alone = not any(other.is_alive() for other in jobs)
            if may_recount and (alone or time.time() >= ledger.recount_at):
                self._recount(ledger, 0 if alone else _ABANDONED_SECONDS)

    def recount_soon(self) -> None:
        with self._ledger() as (ledger, used):
            ledger.recount_at = 0
            ledger.set_used(used)

    @contextmanager
    def decoding(self, namespace: str, sample: int) -> Iterator[None]:
        """Wait for any other process that is making this sample, and keep the others waiting."""
        with ExitStack() as stack:
            with suppress(OSError):
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                descriptor = os.open(self._locks_path, flags, 0o666)
                stack.callback(os.close, descriptor)
                take_lock(descriptor, zlib.crc32(namespace.encode()) // 4 + sample, _DECODE_SECONDS)
            yield

    def clear(self) -> int:
        """Delete every record, and the bookkeeping too if no job is using it."""
        freed = 0
        version.folder_name(self.root)
        for namespace in layout.list_namespaces(self.root):
            for epoch in layout.list_epochs(self.root, namespace) or [0]:
                freed += self.evict(namespace, epoch)
        with self._ledger() as (ledger, _):
            self._recount(ledger, _ABANDONED_SECONDS)
            if not any(job.is_alive() for job in ledger.jobs()):
                for path in (self._locks_path, f'{self.root}/version', self.ledger_path):
                    with suppress(FileNotFoundError):
                        os.unlink(path)
        with suppress(OSError):
            os.rmdir(self.root)
        return freed

    @contextmanager
    def _ledger(self) -> Iterator[tuple[Ledger, int]]:
        if not os.path.isdir(self.root):
            os.makedirs(self.root, exist_ok=True)
        with locked_ledger(self.ledger_path) as ledger:
            version.claim(self.root)
            used = ledger.used
            if used is None or used < OVERHEAD_BYTES:
                used = self._recount(ledger, _ABANDONED_SECONDS)
            yield ledger, used

    def _recount(self, ledger: Ledger, abandoned_seconds: float) -> int:
        start = time.time()
        used = OVERHEAD_BYTES + BLOCK_BYTES * len(layout.list_namespaces(self.root))
        for namespace, epoch in self.epochs():
            used += BLOCK_BYTES
            for entry in layout.list_files(self.root, namespace, epoch):
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    unfinished = entry.name.endswith(layout.TEMPORARY_SUFFIX)
                    if unfinished and start - stat.st_mtime >= abandoned_seconds:
                        os.unlink(entry.path)
                    else:
                        used += footprint(stat.st_size)
        ledger.recount_at = int(start + (time.time() - start) / _RECOUNT_SHARE)
        ledger.set_used(used)
        return used


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
