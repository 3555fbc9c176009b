"""Working on a data set without changing it, however it is wrapped and whatever it holds.

The work is done in a forked child, so nothing has to be copied and no decoder opens in the process
that later forks the workers.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import random
import stat
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging import Logger
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._core.errors import AdaptError
from mmadapt._engine.datasets import describe_sample
from mmadapt._state.snapshot import snapshot_of

T = TypeVar('T')
# The work calls this with an index before it reads that sample, and with None after.
Reading = Callable[[Any], None]

# A child has none of its parent's threads, and may wait for one of them for ever.
PATIENCE_SECONDS = 30


class _Failure(Exception):
    """Why the work stopped, and the sample that it was reading, if any."""

    def __init__(self, reason: str, index: Any, details: str = '') -> None:
        super().__init__(details or reason)
        self.reason, self.index = reason, index


def isolated(
    work: Callable[[Reading], T], loader: DataLoader, logger: Logger, patience: float | None = None
) -> T:
    """Call ``work``, which may do anything to the loader's data set, and return its result.

    Args:
        patience: The most seconds for one sample, where the run's own workers would wait for ever.

    Raises:
        AdaptError: It failed. The message names the file of the sample that was being read.
    """
    context = loader.multiprocessing_context or multiprocessing
    run_forks = loader.num_workers > 0 and context.get_start_method() == 'fork'
    can_fork = 'fork' in multiprocessing.get_all_start_methods()
    try:
        if can_fork and not multiprocessing.current_process().daemon:
            try:
                return _in_child(work, loader, patience if run_forks else PATIENCE_SECONDS)
            except _Failure as failure:
                if run_forks:
                    raise
                # The run never forks this data set, which may need CUDA or threads.
                logger.info(f'{_explain(failure, loader)}. Trying again without a child process.')
        return _in_this_process(work, loader, logger)
    except _Failure as failure:
        raise AdaptError(f'{_explain(failure, loader)}.') from failure.__cause__ or failure


def _explain(failure: _Failure, loader: DataLoader) -> str:
    index = failure.index
    what = 'the data set' if index is None else describe_sample(loader.dataset, index)
    return f'mmadapt could not read {what}: {failure.reason.rstrip(".")}'


def _summary(error: Exception) -> str:
    return f'{type(error).__name__}: {error}'


def _in_this_process(work: Callable[[Reading], T], loader: DataLoader, logger: Logger) -> T:
    indices = [None]
    with snapshot_of(dataset=loader.dataset, logger=logger):
        try:
            return work(indices.append)
        except Exception as error:
            raise _Failure(_summary(error), indices[-1]) from error


def _in_child(work: Callable[[Reading], T], loader: DataLoader, patience: float | None) -> T:
    context = multiprocessing.get_context('fork')
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, loader, sender, random.getstate()))
    index = None
    with receiver:
        with sender:
            child.start()
        try:
            while receiver.poll(None if index is None else patience):
                kind, value = receiver.recv()
                if kind == 'result':
                    return value
                if kind == 'error':
                    raise _Failure(value[0], index, value[1])
                index = value
            raise _Failure(f'it took over {patience} seconds', index)
        except EOFError:
            child.join()
            raise _Failure(f'the process ended with exit code {child.exitcode}', index) from None
        finally:
            child.kill()
            child.join()


def _serve(
    work: Callable[[Reading], Any], loader: DataLoader, parent: Connection, rng: Any
) -> None:
    gc.freeze()  # The parent's garbage may have finalisers that delete files or stop its workers.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    random.setstate(rng)  # A fork reseeds it.
    try:
        _own_file_positions()
        if loader.num_workers:
            _torch.act_as_only_worker(loader.dataset)
            if loader.worker_init_fn:
                loader.worker_init_fn(0)
        parent.send(('result', work(lambda index: parent.send(('reading', index)))))
    except Exception as error:
        parent.send(('error', (_summary(error), traceback.format_exc())))


def _own_file_positions() -> None:
    """A child shares the position in each open file, so its reads would move the parent's."""
    import fcntl

    folder = '/proc/self/fd'
    for descriptor in map(int, os.listdir(folder) if os.path.isdir(folder) else ()):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            readable = descriptor > 2 and flags & os.O_ACCMODE != os.O_WRONLY
            if readable and stat.S_ISREG(os.fstat(descriptor).st_mode):
                own = os.open(f'{folder}/{descriptor}', flags)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)
