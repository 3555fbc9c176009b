"""When ``auto`` has to leave a recipe's global batch, and what it trains at instead."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmadapt._core.origin import RecipeBatch
from mmadapt._core.recipe import scheduler_specs, type_name

FEWEST_UPDATES = 100
# BatchNorm gets noisy below this, unless the recipe was made for less.
_SMALLEST_BATCH = 16


@dataclass(frozen=True)
class Target:
    """The batch that a run trains at: so many of its devices' batches in each iteration.

    Attributes:
        reason: ``'recipe'`` if it is the recipe's, else ``'updates'`` or ``'ranks'``.
        explanation: Why it is not the recipe's.
    """

    devices: int
    batch_size: int
    reason: str = 'recipe'
    explanation: str = ''

    @property
    def global_batch_size(self) -> int:
        return self.devices * self.batch_size


def choose_target(
    batch: RecipeBatch, config: Mapping[str, Any], samples: int | None, world_size: int
) -> Target:
    """Keep the recipe's batch if the run can use it.

    Args:
        batch: What the recipe was tuned for.
        config: The recipe.
        samples: The samples in an epoch; ``None`` if the run's length does not depend on them.
        world_size: The ranks that must share each batch.
    """
    total = batch.global_batch_size
    # With no clue, the batch is the user's own choice.
    if batch.source and samples and (problem := _too_few_updates(total, batch, config, samples)):
        floor = min(batch.batch_size, _SMALLEST_BATCH)
        smaller = [t for t in _smaller_targets(batch, world_size) if t.batch_size >= floor]
        enough = (
            each
            for each in smaller
            if not _too_few_updates(each.global_batch_size, batch, config, samples)
        )
        if smaller:
            target = next(enough, smaller[-1])
            return Target(target.devices, target.batch_size, 'updates', problem)
    if total % world_size:
        devices = max(round(batch.devices / world_size), 1) * world_size
        return Target(devices, batch.batch_size, 'ranks', f'{world_size} ranks cannot share it')
    return Target(batch.devices, batch.batch_size)


def _smaller_targets(batch: RecipeBatch, world_size: int) -> list[Target]:
    """Ever fewer of the recipe's devices, and then ever smaller batches on each rank."""
    targets, turns, size = [], max(batch.devices // world_size, 1), batch.batch_size
    while size:
        if turns * world_size * size < batch.global_batch_size:
            targets.append(Target(turns * world_size, size))
        turns, size = (turns // 2, size) if turns > 1 else (1, size // 2)
    return targets


def _too_few_updates(
    total: int, batch: RecipeBatch, config: Mapping[str, Any], samples: int
) -> str:
    if total > samples:
        return f'the data set has only {samples} samples'
    iterations = config['train_cfg']['max_epochs'] * math.ceil(samples / total)
    if (updates := iterations // batch.accumulation) < FEWEST_UPDATES:
        return f'the run would make only {updates:.0f} updates'
    if (warmup := warmup_iterations(config)) > iterations / 2:
        return f'the warmup would take {warmup} iterations of a run of {iterations:.0f}'
    return ''


def warmup_iterations(config: Mapping[str, Any]) -> int:
    """The length of a warmup that is written in iterations, and so ignores the data's size."""
    lengths = [0]
    for _, spec in scheduler_specs(config):
        name = type_name(spec)
        if spec.get('by_epoch', True) or spec.get('begin', 0):
            continue
        if name.startswith('Warmup'):
            lengths.append(spec.get('warmup') or 0)
        elif name.startswith(('Linear', 'Constant', 'QuadraticWarmup')):
            rises = spec.get('start_factor', 0) < spec.get('end_factor', 1)
            lengths.append(spec.get('end', 0) if rises else 0)
    return int(max(lengths))
