"""How many batches each worker may have ready.

With the cache, most samples cost almost nothing and a few cost a whole decode. Batches arrive in
order, so a short queue makes the model wait whenever a few of those decodes fall together.
"""

from __future__ import annotations

import math
import os
import shutil
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.dist import get_world_size
from torch.utils.data import DataLoader

from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._engine.loader import task_size
from mmadapt._state.rng import preserve_rng
from mmadapt._video.namespace import Namespace

_TORCH_DEFAULT = 2
_SAMPLES_PER_WORKER = 48
_BYTES_PER_WORKER = 256 * 2**20
_SHARE_OF_SHARED_MEMORY = 0.25
_TYPICAL_VIDEO: Any = SimpleNamespace(total_frames=300, avg_fps=30.0, shape=(720, 1280, 3))


def spare_shared_memory() -> float:
    """The bytes of ``/dev/shm`` that one rank's queues may take."""
    if not os.path.isdir('/dev/shm'):
        return 0
    # No collective: the probe asks too, and not on every rank at once.
    devices = min(get_world_size(), torch.cuda.device_count() or get_world_size())
    ranks_here = int(os.environ.get('LOCAL_WORLD_SIZE', devices))
    return shutil.disk_usage('/dev/shm').free * _SHARE_OF_SHARED_MEMORY / ranks_here


def prefetch_factor(loader: DataLoader, namespace: Namespace, spare: float) -> int | None:
    """A deeper queue for small batches, unless the user has chosen one or memory is short."""
    size = task_size(loader)
    if loader.prefetch_factor != _TORCH_DEFAULT or not loader.num_workers or not size:
        return loader.prefetch_factor
    try:
        with preserve_rng():
            sample_bytes = max(_sample_bytes(namespace, at) for at in (0, namespace.size - 1))
    except Exception:
        return loader.prefetch_factor  # The pipeline may not suit a typical video.
    room = min(_BYTES_PER_WORKER, spare / loader.num_workers)
    wanted = math.ceil(_SAMPLES_PER_WORKER / size)
    return max(_TORCH_DEFAULT, min(wanted, int(room / sample_bytes / size)))


def _sample_bytes(namespace: Namespace, sample: int) -> float:
    """An estimate that opens no video."""
    builder = namespace.builder(SampleKey(sample, 0))
    if builder is None:
        return math.inf
    return builder.plain_bytes(_TYPICAL_VIDEO, SampleKey(sample, 0), finished=True)
