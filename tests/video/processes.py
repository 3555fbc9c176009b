"""Runs in processes of their own. A fork server spares each of them the imports."""

import multiprocessing
import os
import pickle
import re
import signal
from pathlib import Path

import torch
from mmengine.hooks import Hook

from tests.video.harness import counts, leave_out_slow_logging, log_of, seen, train

CONTEXT = multiprocessing.get_context('forkserver')
CONTEXT.set_forkserver_preload(
    [__name__, 'mmaction.datasets', 'mmaction.visualization', 'mmaction.engine', 'torch._dynamo']
)
TIMEOUT = 300


class Run:
    """``train(work_dir, ...)`` in another process, after ``prepare()``."""

    def __init__(self, work_dir, *args, prepare=None, **options):
        Path(work_dir).mkdir(exist_ok=True)
        self._result = Path(work_dir) / f'{os.urandom(4).hex()}.pickle'
        self._arguments = self._result, prepare, (work_dir, *args), options
        self.process = CONTEXT.Process(target=_train, args=self._arguments)
        self.process.start()

    def wait(self):
        self.process.join(TIMEOUT)
        self.process.kill()
        return self.process.exitcode

    def result(self):
        assert self.wait() == 0
        return pickle.loads(self._result.read_bytes())


def _train(result, prepare, args, options):
    torch.set_num_threads(1)
    leave_out_slow_logging(setattr)
    if prepare:
        prepare()
    runner = train(*args, **options)
    result.write_bytes(pickle.dumps(dict(seen=seen(runner), log=log_of(runner), **counts(runner))))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def die_at(function, call):
    """Take a real SIGKILL on entering the n-th call of an ``os`` function on a record."""
    original, calls = getattr(os, function), iter(range(1, 10**6))

    def fatal(*args, **options):
        if (function == 'pwrite' or re.search('train-|proxy-', str(args[0]))) and next(
            calls
        ) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **options)

    setattr(os, function, fatal)


def join_group(rendezvous, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE='2', CUDA_VISIBLE_DEVICES='')
    torch.distributed.init_process_group('gloo', f'file://{rendezvous}', rank=rank, world_size=2)


class InStep(Hook):
    """Keeps jobs within an epoch of each other, as equal machines would."""

    priority = 100  # After the cache has announced its job, if listed after it.

    def __init__(self, barrier):
        self.barrier = barrier

    def before_train_epoch(self, runner):
        self.barrier.wait(TIMEOUT)
