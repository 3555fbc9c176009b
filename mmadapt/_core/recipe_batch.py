"""Settling the batch that a config's LR belongs to, from its origin and the hook's options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmadapt._core import settings as read
from mmadapt._core.errors import AdaptError
from mmadapt._core.origin import Claim, Origin
from mmadapt._core.settings import BASE, ENABLED

CONFIGURED = 'configured'
# Far above any batch that has been trained at. Planning for more would only take time.
LARGEST_BATCH = 2**22


@dataclass(frozen=True)
class RecipeBatch:
    """What a recipe was tuned for.

    Attributes:
        devices: The number of ranks.
        batch_size: The samples of each, in one iteration.
        accumulation: The iterations in one update.
        source: Where this was found; empty if the configured batch stands in for want of a clue.
        note: A clue that was set aside, in words.
        uneven: The samples of one iteration, if no equal batches of about the right size add up
            to them. The devices then make up the nearest number that does.
    """

    devices: int
    batch_size: int
    accumulation: int = 1
    source: str = ''
    note: str = ''
    uneven: float = 0

    @property
    def global_batch_size(self) -> Any:
        """The samples of one iteration."""
        return self.uneven or self.devices * self.batch_size

    def __str__(self) -> str:
        size = f'{self.devices} x {self.batch_size} = {self.global_batch_size}'
        size = f'{self.uneven:g}' if self.uneven else size
        return f'{size}, accumulated {self.accumulation} times' if self.accumulation > 1 else size


def find_recipe_batch(
    origin: Origin, world_size: int, base_batch_size: int | str | None = None
) -> RecipeBatch:
    """Raises an AdaptError that gives each reading, if the evidence supports several.

    Args:
        origin: That of the config as the run has it.
        world_size: The run's ranks, which the configured batch is counted on.
        base_batch_size: The option. It wins over any evidence.
    """
    now = origin.values
    if base_batch_size == CONFIGURED:
        return replace(_batch_of(Claim(), origin, world_size), note=CONFIGURED)
    if base_batch_size is not None:
        return _from_option(int(base_batch_size), origin, world_size)
    claim, base = origin.claim, read.whole(now.get(BASE))
    if now.get(ENABLED) and base:
        if base != claim.total:
            note = f'{claim.source} says {claim.total}' if claim.total else ''
            origin = replace(origin, note=note)
            claim = Claim(base, 0, f'{BASE}, which is enabled', is_users=True)
        return _batch_of(claim, origin, world_size)
    readings: dict[int, RecipeBatch] = {}
    for batch in (_batch_of(each, origin, world_size) for each in (claim, *origin.rivals)):
        readings.setdefault(batch.global_batch_size * batch.accumulation, batch)
    if len(readings) > 1:
        raise AdaptError(_ask(readings, [*read.lrs_of(now).values()]))
    return next(iter(readings.values()))


def find_script_batch(
    config: Mapping[str, Any], world_size: int, base_batch_size: int | str | None
) -> RecipeBatch:
    """The same for a script. Its accumulation stays, since its schedule is built for it."""
    now = read.tracked(read.settings_of(config))
    origin = Origin(values=now)
    if base_batch_size is None and (declared := read.whole(now.get(BASE))):
        return replace(_from_option(declared, origin, world_size), source=BASE)
    return find_recipe_batch(origin, world_size, base_batch_size or CONFIGURED)


def _ask(readings: Mapping[int, RecipeBatch], lrs: Sequence[Any]) -> str:
    lines = [
        f'  - a batch of {batch} at LR {lrs[0]}, '
        + (
            f'by {batch.source}: base_batch_size={total}'
            if batch.source
            else f"as configured, if you set that LR yourself: base_batch_size='{CONFIGURED}'"
        )
        for total, batch in readings.items()
    ]
    return '\n'.join(
        [
            "It is not clear which global batch this config's LR belongs to. It could train at",
            *lines,
            'Give AutoBatchSizeHook one of these options, or mmadapt train --base-batch-size.',
        ]
    )


def _batch_of(claim: Claim, origin: Origin, world_size: int) -> RecipeBatch:
    size, accumulation = read.batch_size_of(origin.values) or 1, read.accumulation_of(origin.values)
    if not claim.total:
        return RecipeBatch(world_size, size, accumulation, note=origin.note)
    size = claim.batch_size or _size_for(
        claim.total, origin, origin.tuned.get('batch_size') or size
    )
    # Beside a user's own base_batch_size, accumulation is there to reach it.
    is_recipes = origin.recipe or not claim.is_users
    accumulation = origin.tuned.get('accumulation', 1) if is_recipes else 1
    batch = _split(claim.total, size, claim.source)
    return _on_users_clock(replace(batch, accumulation=accumulation, note=origin.note), origin)


def _from_option(total: int, origin: Origin, world_size: int) -> RecipeBatch:
    found = _batch_of(origin.claim, origin, world_size)
    accumulation = found.accumulation if found.source or not origin.tuned else 1
    if total % accumulation:
        raise AdaptError(
            f'base_batch_size={total} counts the samples of one update, so it must be a multiple '
            f"of the recipe's accumulative_counts={accumulation}."
        )
    size = _size_for(total // accumulation, origin, found.batch_size)
    batch = _split(total // accumulation, size, 'base_batch_size')
    return _on_users_clock(replace(batch, accumulation=accumulation), origin)


def _size_for(total: int, origin: Origin, recipes_size: int) -> int:
    """A user who gives another base and another batch size describes devices of their own."""
    is_own = origin.own_batch and total not in (origin.tuned.get('total'), _named_total(origin))
    return (is_own and read.batch_size_of(origin.values)) or recipes_size


def _named_total(origin: Origin) -> int:
    return origin.claim.total if origin.claim.batch_size else 0


def _on_users_clock(batch: RecipeBatch, origin: Origin) -> RecipeBatch:
    """Keep accumulation that a user added, if they also stretched the run to make up for it."""
    accumulation = read.accumulation_of(origin.values)
    added, rest = divmod(accumulation, batch.accumulation)
    length, unit = origin.tuned.get('length') or (0, '')
    stretched = unit == 'iterations' and read.length_of(origin.values) == [length * added, unit]
    if added > 1 and not rest and stretched and batch.devices % added == 0 and not batch.uneven:
        return replace(batch, devices=batch.devices // added, accumulation=accumulation)
    return batch


def _split(total: int, size: int, source: str) -> RecipeBatch:
    """Deal ``total`` samples out to devices that take about ``size`` each."""
    if total > LARGEST_BATCH:
        raise AdaptError(
            f'{source} gives a global batch of {total:,} samples. It must be the samples in one '
            f'update, such as 256, and at most {LARGEST_BATCH:,}.'
        )
    size = min(size, total)
    for each in (*range(size, (size - 1) // 2, -1), *range(size + 1, size * 3 // 2 + 1)):
        if total % each == 0:
            return RecipeBatch(total // each, each, source=source)
    return RecipeBatch(round(total / size), size, source=source, uneven=total)
