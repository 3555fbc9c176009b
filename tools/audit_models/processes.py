"""Running each training in a forked child, so that the toolboxes are imported once."""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from mmadapt._core.index import load_index
from mmadapt._memory.limit import c_library

_SECONDS = 240
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ChildError(Exception):
    """What a child raised, as its name and message. ``details`` has the traceback."""

    def __init__(self, message: str, details: str = '') -> None:
        super().__init__(message)
        self.details = details


def import_toolboxes(toolboxes: Iterable[str]) -> None:
    """Do once, in the parent, what every child would spend seconds on."""
    warnings.simplefilter('ignore')
    torch.set_num_threads(1)
    for toolbox in toolboxes:
        for part in ('models', 'datasets', 'engine'):
            importlib.import_module(f'{toolbox}.{part}')
    importlib.import_module('torch._dynamo')
    importlib.import_module('mmengine.runner.runner').collect_env = dict
    torch.hub.download_url_to_file = _refuse_download
    # RevViT seeds its dropout from the system's entropy, so that no two of its runs are alike.
    torch.seed = lambda: int(torch.randint(2**62, ()))
    load_index()
    # Its kernels are compiled anew in every child, which takes longer than the small steps.
    torch.backends.mkldnn.enabled = False
    # The probe then reads its samples itself, and spares a fork.
    multiprocessing.current_process().daemon = True
    _keep_freed_memory()


def _refuse_download(url: str, *_: Any, **__: Any) -> NoReturn:
    raise ConnectionRefusedError(f'It needs a download: {url.rpartition("/")[2]}')


def _keep_freed_memory() -> None:
    """Memory is not under audit, and faulting it in again would take longer than the steps."""
    libc = c_library()
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        libc.mallopt(option, 2**25 if option == _M_MMAP_THRESHOLD else 2**30)
    libc.malloc_trim = lambda _: 0
    gc.disable()
    gc.collect, gc.get_freeze_count = lambda *_: 0, lambda: 1


def in_children(*works: Callable[[], Any], seconds: int = _SECONDS) -> list[Any]:
    """Run the functions at the same time, and give their results."""
    children = [_start(work, seconds) for work in works]
    outcomes = []
    for pid, file in children:
        _, status = os.waitpid(pid, 0)
        with file:
            file.seek(0)
            died = ChildError(f'The process ended with {os.waitstatus_to_exitcode(status)}')
            outcomes.append((None, died) if status else pickle.load(file))
    errors = [error for _, error in outcomes if error]
    if errors:  # A rank that lost its peer says less than the peer.
        error = min(errors, key=lambda each: 'Connection closed' in str(each))
        raise error if isinstance(error, ChildError) else ChildError(*error)
    return [result for result, _ in outcomes]


def in_child(work: Callable[[], Any], seconds: int = _SECONDS) -> Any:
    return in_children(work, seconds=seconds)[0]


def _start(work: Callable[[], Any], seconds: int) -> tuple[int, Any]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    sys.stdout.flush()
    if pid := os.fork():
        return pid, file
    status = 1
    try:
        signal.alarm(seconds)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            outcome = work(), None
        except ChildError as error:
            outcome = None, (str(error), error.details)
        except Exception as error:
            outcome = None, (f'{type(error).__name__}: {error}', traceback.format_exc())
        pickle.dump(outcome, file)
        file.flush()
        status = 0
    finally:
        os._exit(status)
