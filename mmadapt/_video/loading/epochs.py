"""Where a train loop is, in passes over its data, whether it counts epochs or iterations."""

from __future__ import annotations

import math
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.dist import get_world_size
from mmengine.runner import Runner

from mmadapt._engine.keyed_loader import samples_like
from mmadapt._engine.view import RunnerView


def iterations_per_epoch(loader: Any) -> float:
    if samples_like(loader, InfiniteSampler):
        return len(loader.dataset) / (loader.batch_size * get_world_size())
    return max(len(loader), 1)


def epoch_range(runner: Runner, loader: Any) -> tuple[float, int]:
    """How many passes the run has behind it, and how many it will have started in the end."""
    if RunnerView(runner).counts_iterations:
        return runner.iter / iterations_per_epoch(loader), epochs_in(runner.max_iters, loader)
    return runner.epoch, runner.max_epochs


def epochs_in(iterations: int, loader: Any) -> int:
    """How many passes a loop of this many iterations starts."""
    return math.ceil(iterations / iterations_per_epoch(loader))
