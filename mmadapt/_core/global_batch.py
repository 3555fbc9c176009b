"""When a run leaves its recipe's global batch, and what it trains at instead.

The choice never depends on the run's length, so more epochs always make more updates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from mmadapt._core.origin import Origin
from mmadapt._core.recipe_batch import CONFIGURED, RecipeBatch, find_recipe_batch

FEWEST_UPDATES = 100
# With these in each epoch, a short fine-tuning of 12 epochs comes to about FEWEST_UPDATES.
_FEWEST_IN_AN_EPOCH = 8
# With these in each epoch, a data set is as large as those that the recipes were made for.
_PLENTY_IN_AN_EPOCH = 256
# BatchNorm gets noisy below this, unless the recipe was made for less.
_SMALLEST_BATCH = 16


@dataclass(frozen=True)
class Target:
    """The batch that a run trains at: so many of its devices' batches in each iteration.

    Attributes:
        reason: ``'recipe'`` if it is the recipe's, else ``'updates'``, ``'ranks'``, ``'pieces'``
            or ``'configured'``.
        explanation: Why it is not the recipe's.
    """

    devices: int
    batch_size: int
    reason: str = 'recipe'
    explanation: str = ''

    @property
    def global_batch_size(self) -> int:
        return self.devices * self.batch_size


def choose_target(batch: RecipeBatch, samples: int | None, world_size: int) -> Target:
    """Keep the recipe's batch if the run can use it.

    Args:
        batch: What the recipe was tuned for.
        samples: The samples in an epoch; ``None`` if the run's length does not depend on them.
        world_size: The ranks that must share each batch.
    """

    def is_small_enough(total: int) -> bool:
        return math.ceil((samples or 0) / total) >= _FEWEST_IN_AN_EPOCH * batch.accumulation

    if not batch.source or not samples:  # With no source, the batch is the user's own choice.
        return _kept(batch, world_size)
    return _shrunk(batch, samples, world_size, is_small_enough) or _kept(batch, world_size)


def fine_tuning_target(
    batch: RecipeBatch, origin: Origin, samples: int | None, world_size: int
) -> tuple[RecipeBatch, Target]:
    """The user's own batch, or one that suits the data set; and the batch that the LR is for."""
    if origin.own_batch or not (batch.source or origin.recipe):
        own = find_recipe_batch(origin, world_size, CONFIGURED)
        if own.global_batch_size * own.accumulation == batch.global_batch_size * batch.accumulation:
            return replace(own, source=batch.source, note=batch.note), _kept(own, world_size)
        # Counted in the iterations of this run, whose accumulation stays as it is written.
        total = batch.global_batch_size * batch.accumulation / own.accumulation
        if own.accumulation != batch.accumulation:
            batch = replace(batch, accumulation=own.accumulation, uneven=total)
        return batch, Target(own.devices, own.batch_size, 'configured', 'you have set the batch')
    largest = max(math.sqrt(samples or 0), (samples or 0) / _PLENTY_IN_AN_EPOCH)

    def is_small_enough(total: int) -> bool:
        return total * batch.accumulation <= largest

    target = samples and _shrunk(batch, samples, world_size, is_small_enough)
    if target and not batch.source:  # The LR is the user's own, and stays.
        batch = replace(batch, devices=target.devices, batch_size=target.batch_size)
    return batch, target or _kept(batch, world_size)


def _kept(batch: RecipeBatch, world_size: int) -> Target:
    if batch.devices * batch.batch_size % world_size:
        devices = max(round(batch.devices / world_size), 1) * world_size
        return Target(devices, batch.batch_size, 'ranks', f'{world_size} ranks cannot share it')
    if batch.uneven:
        why = f'no equal batches of about {batch.batch_size} add up to that'
        return Target(batch.devices, batch.batch_size, 'pieces', why)
    return Target(batch.devices, batch.batch_size)


def _shrunk(
    batch: RecipeBatch, samples: int | None, world_size: int, is_small_enough: Callable[[int], bool]
) -> Target | None:
    """Ever fewer of the recipe's devices, and then ever smaller batches on each rank."""
    total, found = batch.global_batch_size, None
    turns, size = max(batch.devices // world_size, 1), batch.batch_size
    while size >= min(batch.batch_size, _SMALLEST_BATCH) and not is_small_enough(total):
        if turns * world_size * size < total:
            found = Target(
                turns * world_size, size, 'updates', f'the data set has only {samples} samples'
            )
            total = found.global_batch_size
        turns, size = (turns // 2, size) if turns > 1 else (1, size // 2)
    return found
