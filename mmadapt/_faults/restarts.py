"""Letting the ranks that torchrun has started again find each other."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch.distributed as dist

from mmadapt._engine.patch import Patch

_MAKE_STORE = '_create_c10d_store'


def avoid_dead_ranks() -> None:
    """Call it before the process group is made.

    torchrun's store outlives a restart, and newer versions of torch use the same keys in it again.
    A rank that comes early then reads a dead rank's address, and the restart fails.
    """
    restarts = os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')
    # Each machine counts its own restarts, so several might not agree on a name.
    is_one_machine = os.environ.get('LOCAL_WORLD_SIZE') == os.environ.get('WORLD_SIZE')
    if restarts == '0' or not is_one_machine:
        return
    module = importlib.import_module('torch.distributed.rendezvous')
    make = getattr(module, _MAKE_STORE)

    def make_apart(*args: Any, **kwargs: Any) -> Any:
        return dist.PrefixStore(f'mmadapt/restart/{restarts}', make(*args, **kwargs))

    Patch(module, _MAKE_STORE, make_apart)
