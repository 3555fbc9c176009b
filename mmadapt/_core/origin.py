"""Finding the batch that a recipe was tuned for, from the files that its config inherits.

There are two kinds of clue: ``auto_scale_lr.base_batch_size``, and ``NxbM`` in a file's name. The
one nearest to the config wins, because a shared schedule file's value goes stale in its children.
A clue is void once a user's file, or an option on the command line, sets another LR.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import loader_batch_size, nested_dicts

_NAME = re.compile(r'(?<![a-z0-9])([1-9]\d*)xb([1-9]\d*)(?!\d)', re.IGNORECASE)
DECLARED = 'auto_scale_lr.base_batch_size'


@dataclass(frozen=True)
class Settings:
    """What decides the batch and its LR, as it stands after one file of a config."""

    lrs: tuple[Any, ...]
    batch_size: int | None
    accumulation: int
    base_batch_size: int | None
    scales_lr: bool
    max_iters: int | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Settings:
        wrapper, loader, rule, loop = (
            value if isinstance(value := config.get(key), Mapping) else {}
            for key in ('optim_wrapper', 'train_dataloader', 'auto_scale_lr', 'train_cfg')
        )
        specs = [spec for _, spec in nested_dicts(wrapper)]
        return cls(
            lrs=tuple(_as_number(spec['lr']) for spec in specs if 'lr' in spec),
            batch_size=_whole(loader_batch_size(loader)) if loader else None,
            accumulation=max(spec.get('accumulative_counts', 1) for spec in specs),
            base_batch_size=_whole(rule.get('base_batch_size')),
            scales_lr=bool(rule.get('enable')),
            max_iters=loop.get('max_iters'),
        )


def _as_number(lr: Any) -> Any:
    """PyYAML reads ``1e-2`` as text, and the command line as a number."""
    with suppress(TypeError, ValueError):
        return float(lr)
    return lr


def _whole(value: Any) -> int | None:
    return int(value) if isinstance(value, (int, float)) and value >= 1 and value % 1 == 0 else None


@dataclass(frozen=True)
class ConfigFile:
    """One file of a config.

    Attributes:
        declares_base: Whether the file itself writes ``base_batch_size``.
        published: Whether a toolbox's authors wrote it. They retune the LR for each model, and
            leave the clue that they inherit, since their hardware is the same.
    """

    path: str
    settings: Settings
    bases: tuple[ConfigFile, ...] = ()
    declares_base: bool = False
    published: bool = False


@dataclass(frozen=True)
class RecipeBatch:
    """What a recipe was tuned for.

    Attributes:
        devices: The number of ranks.
        batch_size: The samples of each, in one iteration.
        accumulation: The iterations in one update.
        source: Where this was found; empty if the configured batch stands in for want of a clue.
        note: A clue that disagrees or is void, in words.
    """

    devices: int
    batch_size: int
    accumulation: int = 1
    source: str = ''
    note: str = ''

    @property
    def global_batch_size(self) -> int:
        """The samples of one iteration."""
        return self.devices * self.batch_size

    def __str__(self) -> str:
        size = f'{self.devices} x {self.batch_size} = {self.global_batch_size}'
        return f'{size}, accumulated {self.accumulation} times' if self.accumulation > 1 else size


@dataclass(frozen=True)
class _Clue:
    total: int
    batch_size: int | None  # None unless it is a name
    chain: tuple[ConfigFile, ...]  # from the config itself down to the file with the clue

    @property
    def source(self) -> str:
        name = os.path.basename(self.chain[-1].path)
        if self.batch_size:
            return f'the name {name}'
        return f'{DECLARED} in {name}' if name else DECLARED

    @property
    def tuned(self) -> Settings:
        """The settings of the recipe that the clue belongs to, before any user's changes."""
        published = [file for file in self.chain if file.published]
        # A schedule file has no loader, and the file that joins it to one completes the recipe.
        candidates = [*published[:1], *reversed(self.chain)]
        whole = (each.settings for each in candidates)
        return next((s for s in whole if s.lrs and s.batch_size), self.chain[0].settings)

    def voided_by(self) -> ConfigFile | None:
        published = [at for at, file in enumerate(self.chain) if file.published]
        users = self.chain[: min(published, default=len(self.chain)) + 1]
        files = [file for file in users if file.settings.lrs]
        pairs = zip(files[::-1], files[-2::-1])
        return next((new for old, new in pairs if new.settings.lrs != old.settings.lrs), None)


def find_recipe_batch(
    config: Mapping[str, Any],
    file: ConfigFile | None,
    world_size: int,
    base_batch_size: int | None = None,
) -> RecipeBatch:
    """Settle what a config was tuned for.

    Args:
        config: The config as the run has it, with the command line's options applied.
        file: The file that it was loaded from, if any.
        world_size: The run's ranks, which stand in when there is no clue.
        base_batch_size: The samples in one update, as the user says. It wins over any clue.
    """
    now = Settings.of(config)
    declares = now.base_batch_size != (file and file.settings.base_batch_size)
    clues = list(_clues((ConfigFile('', now, (file,) if file else (), declares),)))
    holding = [clue for clue in clues if clue.voided_by() is None]
    # A user's file that is named for their hardware, and keeps the recipe's LR, is no new recipe.
    while holding and _only_renames(holding[0], holding[1:]):
        del holding[0]
    found = _from_clue(holding[0], holding[1:]) if holding else None

    if base_batch_size is not None:
        return _from_option(base_batch_size, found, now, holding)
    if found is not None:
        return _on_users_clock(found, holding[0].tuned, now)
    note = ''
    if clues and (retuned := clues[0].voided_by()):
        place = os.path.basename(retuned.path) or 'an option or a script'
        note = f'{clues[0].source} says {clues[0].total}, but {place} sets another LR'
    return RecipeBatch(world_size, now.batch_size or 1, now.accumulation, note=note)


def find_script_batch(
    config: Mapping[str, Any], world_size: int, base_batch_size: int | None
) -> RecipeBatch:
    """The same for a script. Its accumulation stays, since its schedule is built for it."""
    now = Settings.of(config)
    found = RecipeBatch(world_size, now.batch_size or 1, now.accumulation)
    if base_batch_size is not None:
        return _from_option(base_batch_size, found, now, ())
    if now.base_batch_size is not None:
        return replace(_from_option(now.base_batch_size, found, now, ()), source=DECLARED)
    return found


def _clues(top: tuple[ConfigFile, ...]) -> Iterator[_Clue]:
    """Nearest first. Within one file, the more credible one first."""
    chains = [top]
    for chain in chains:
        file = chain[-1]
        chains += [(*chain, base) for base in file.bases]
        named = declared = None
        if match := _NAME.search(os.path.basename(file.path)):
            named = _Clue(int(match[1]) * int(match[2]), int(match[2]), chain)
        if file.declares_base and file.settings.base_batch_size:
            declared = _Clue(file.settings.base_batch_size, None, chain)
        # An enabled value defines the LR. A name that the loader contradicts may be a misprint.
        doubted = named and declared and named.total != declared.total
        doubted = doubted and (file.settings.scales_lr or not _loader_agrees(named))
        yield from filter(None, (declared, named) if doubted else (named, declared))


def _loader_agrees(named: _Clue | None) -> bool:
    return named is not None and named.batch_size == named.tuned.batch_size


def _only_renames(clue: _Clue, further: Sequence[_Clue]) -> bool:
    if not clue.batch_size or any(file.published for file in clue.chain):
        return False
    return any(
        len(other.chain) > len(clue.chain)
        and (other.batch_size or any(file.published for file in other.chain))
        for other in further
    )


def _from_clue(clue: _Clue, further: Sequence[_Clue]) -> RecipeBatch:
    tuned, total = clue.tuned, clue.total
    size = clue.batch_size or tuned.batch_size or 1
    published = any(file.published for file in clue.chain)
    # Beside a user's own base_batch_size, accumulation is there to reach it.
    accumulation = tuned.accumulation if published or clue.batch_size else 1
    other_kind = [other for other in further if bool(other.batch_size) != bool(clue.batch_size)]
    note = ''
    if other_kind and other_kind[0].total != total:
        note = f'{other_kind[0].source} says {other_kind[0].total}'
    size = _largest_divisor(total, size)
    return RecipeBatch(total // size, size, accumulation, clue.source, note)


def _from_option(
    total: int, found: RecipeBatch | None, now: Settings, holding: Sequence[_Clue]
) -> RecipeBatch:
    accumulation = found.accumulation if found else 1
    if total % accumulation:
        raise AdaptError(
            f'base_batch_size={total} counts the samples of one update, so it must be a multiple '
            f"of the recipe's accumulative_counts={accumulation}."
        )
    size = _largest_divisor(total // accumulation, found.batch_size if found else now.batch_size)
    batch = RecipeBatch(total // accumulation // size, size, accumulation, 'base_batch_size')
    return _on_users_clock(batch, holding[0].tuned, now) if holding else batch


def _on_users_clock(batch: RecipeBatch, tuned: Settings, now: Settings) -> RecipeBatch:
    """Keep accumulation that a user added, if they also stretched the run to make up for it."""
    added, rest = divmod(now.accumulation, batch.accumulation)
    stretched = tuned.max_iters and now.max_iters == tuned.max_iters * added
    if added > 1 and not rest and stretched and batch.devices % added == 0:
        return replace(batch, devices=batch.devices // added, accumulation=now.accumulation)
    return batch


def _largest_divisor(total: int, at_most: int | None) -> int:
    return next(size for size in range(min(at_most or 1, total), 0, -1) if total % size == 0)
