"""Cutting a loader's queue down to what ``/dev/shm`` holds."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from mmadapt._core.sizes import format_bytes
from mmadapt._engine.loader import batch_size_of
from mmadapt._faults.loading import torch_workers
from mmadapt._faults.loading.reader import Indices, Patience, WorkerLost, reindexed, start_again
from mmadapt._memory import host

_SHARE = 0.8
_IN_USE = 2  # the batch of this step, and that of the last


def fit_queue(loader: DataLoader, patience: Patience) -> str:
    """Go by the first samples, which one worker reads for this. Returns what was changed."""
    size = batch_size_of(loader)
    if sys.platform != 'linux' or not loader.num_workers or not size:
        return ''
    batch_bytes = _measure(loader, size, patience)
    room = _SHARE * host.free_shared_bytes() / host.ranks_on_host()
    needed = (loader.num_workers * (loader.prefetch_factor or 0) + _IN_USE) * batch_bytes
    if needed <= room:
        return ''
    # One stays, since a loader without workers would draw from the run's own generators.
    workers = max(1, min(loader.num_workers, int(room / batch_bytes) - _IN_USE))
    loader.num_workers, loader.prefetch_factor = workers, 1
    text = (
        f"Validation's queue would take {format_bytes(needed)} of /dev/shm, which has room for "
        f'{format_bytes(room)}. It runs with num_workers={workers} and prefetch_factor=1.'
    )
    is_enough = (workers + _IN_USE) * batch_bytes <= room
    return text if is_enough else f'{text} If that fails, set val_dataloader.num_workers=0.'


def _measure(loader: DataLoader, size: int, patience: Patience) -> int:
    first = list(range(min(size, len(loader.dataset))))  # type: ignore[arg-type]
    options = dict(num_workers=1, pin_memory=False)
    weigh = partial(_tensor_bytes, loader.collate_fn)
    indices = Indices([first], patience.watchdog)
    iterator = start_again(reindexed(loader, indices, collate_fn=weigh, **options))
    try:
        return patience.wait(iterator, partial(next, iterator))
    except (Exception, WorkerLost):  # Validation itself will meet this, and name the sample.
        return 0
    finally:
        torch_workers.kill_workers(iterator)


def _tensor_bytes(collate: Callable[[list], Any], samples: list) -> int:
    """Each tensor that pickling meets goes through shared memory, with its whole storage."""
    sizes = {}

    class Scales(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, torch.Tensor):
                return None
            storage = value.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            return 0

    Scales(io.BytesIO()).dump(collate(samples))
    return sum(sizes.values())
