"""Telling what in a config is its recipe's, what is its user's, and which batch its LR belongs to.

An :class:`Origin` is carried from the recipe through each file that inherits it, and last through
the options. A flattened copy is the recipe that it is recognised as, with one such layer on top.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from mmadapt._core import settings as read
from mmadapt._core.errors import AdaptError
from mmadapt._core.index import Published, RecipeIndex, file_name_of
from mmadapt._core.settings import BASE, BATCH_SIZES, ENABLED, WORKERS, Settings

# The key under which the config in a work folder keeps its origin.
ORIGIN_KEY = 'mmadapt_origin'
_VERSION = 1
_NAME = re.compile(r'(?<![a-z0-9])([1-9]\d*)xb([1-9]\d*)(?!\d)', re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    """A config as it stands after one of its files, or after the options if ``path`` is empty.

    Attributes:
        assigned: The settings that it writes, even if with the values that it inherits.
        is_published: Whether it lies where a toolbox keeps its recipes.
        record: What it holds under ``ORIGIN_KEY``.
    """

    path: str
    settings: Settings
    assigned: Set[str] = frozenset()
    is_published: bool = False
    record: str | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path) or 'an option or a script'


class Claim(NamedTuple):
    """That the LR belongs to so many samples in one iteration, or with 0 to the configured batch.

    Attributes:
        batch_size: Those on each device; 0 for as many as the recipe's loader has.
        is_users: Whether the user declared it, so that accumulation is there to reach it.
    """

    total: int = 0
    batch_size: int = 0
    source: str = ''
    is_users: bool = False


@dataclass(frozen=True)
class Origin:
    """What is known of a config's settings.

    Attributes:
        recipe: The name of the published recipe behind it, if there is one.
        tuned: The recipe's ``batch_size``, ``accumulation``, ``length`` and claimed ``total``.
        claim: The batch that the LR belongs to.
        rivals: Other claims that the evidence supports as well.
        note: A clue that was set aside, in words.
        named: The last ``NxbM`` in a file's name.
        values: The tracked settings as they stand.
        written: Those that are not the recipe's, each with the run length that it was written for.
        own_lr: Whether the user has set the LR.
        own: Those of ``written`` that the config's own file and the options have set.
        workers: The loaders' numbers of workers that are still a published recipe's.
    """

    recipe: str = ''
    tuned: Mapping[str, Any] = field(default_factory=dict)
    claim: Claim = Claim()  # noqa: RUF009
    rivals: Sequence[Claim] = ()
    note: str = ''
    named: str = ''
    values: Settings = field(default_factory=dict)
    written: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    own_lr: bool = False
    own: Sequence[str] = ()
    workers: Settings = field(default_factory=dict)

    @property
    def own_batch(self) -> bool:
        return any(name in BATCH_SIZES or 'accumulative_counts' in name for name in self.written)

    def length_behind(self, name: str) -> Sequence[Any]:
        """The run length that an inherited setting was meant for. Empty if it is the user's own."""
        owner = f'{name.rpartition(".")[0]}.type'
        # A default belongs to whoever chose the class.
        key = name if name in self.values else owner
        if key in self.own or self.written.get(key) == read.length_of(self.values):
            return ()
        return self.written.get(key, self.tuned.get('length', ()))

    def to_record(self) -> str:
        """One line of JSON, which no child config can edit by half."""
        return json.dumps({'version': _VERSION, **asdict(self)}, separators=(',', ':'))

    @classmethod
    def from_record(cls, text: str) -> Origin:
        try:
            record = dict(json.loads(text))
        except (TypeError, ValueError) as error:
            raise AdaptError(f'{ORIGIN_KEY} in the config is damaged. Delete that key.') from error
        if record.get('version') != _VERSION:
            raise AdaptError(
                f'{ORIGIN_KEY} in the config has version {record.get("version")!r}, and this '
                f'mmadapt reads version {_VERSION}. Upgrade mmadapt, or delete that key.'
            )
        origin = cls(**{name: value for name, value in record.items() if name != 'version'})
        rivals = [Claim(*each) for each in origin.rivals]
        return replace(origin, claim=Claim(*origin.claim), rivals=rivals)


def find_origin(
    layers: Sequence[Layer], index: RecipeIndex, parameters: Sequence[str] = ()
) -> Origin:
    """Follow a config from its first file to its options.

    Args:
        layers: The files through which it inherits its optimizer, and last the options.
        index: The published recipes.
        parameters: The names of the model's trained parameters.
    """
    origin, record = Origin(), None
    for layer in layers:
        if layer.path:  # What earlier files wrote is inherited from here on.
            origin = replace(origin, own=())
        workers = {name: n for name, n in origin.workers.items() if name not in layer.assigned}
        if layer.record and layer.record != record:
            record, copy = layer.record, replace(layer, assigned=frozenset())
            origin = _after(Origin.from_record(layer.record), copy, parameters)
            workers = dict(origin.workers)
        elif recipes := _recipes_in(layer, origin, index):
            # The index has no validation loaders, which nearly always have as many as training's.
            workers = dict.fromkeys(WORKERS, index.workers(recipes[0]))
            origin = _copy_of(recipes, layer, index, parameters, is_flat=not origin.values)
        elif layer.is_published:
            origin = _as_recipe(_after_published(origin, layer), layer)
        elif origin.tuned.get('batch_size') and origin.tuned.get('length'):
            origin = _after(origin, layer, parameters)
        else:
            origin = _as_recipe(_after(origin, layer, parameters, is_root=True), layer)
        now = {name: layer.settings[name] for name in WORKERS if name in layer.settings}
        kept = {name: n for name, n in now.items() if layer.is_published or workers.get(name) == n}
        origin = replace(origin, workers=kept)
    return origin


def _recipes_in(layer: Layer, origin: Origin, index: RecipeIndex) -> list[Published]:
    """The published recipes that a file is, or is a copy of."""
    if not read.is_complete(layer.settings):
        return []
    if layer.is_published and (recipe := index.at_path(layer.path)):
        return [recipe]
    if layer.is_published and (origin.claim.total or _named(layer) or BASE in layer.settings):
        return []
    if not read.is_complete(origin.values):
        return index.recognise(layer.settings, layer.name)
    if not (layer.path and origin.recipe) or origin.written:
        return []
    # It may be a copy of a recipe that inherits from this one.
    found = index.recognise(layer.settings, layer.name)
    is_nearer = origin.recipe not in [each.name for each in found]
    return [each for each in found if is_nearer and each.parent == origin.recipe]


def _copy_of(
    recipes: Sequence[Published],
    layer: Layer,
    index: RecipeIndex,
    parameters: Sequence[str],
    is_flat: bool,
) -> Origin:
    origins = []
    for recipe in recipes:
        original = Layer(recipe.file_name, index.settings(recipe))
        total = recipe.devices * recipe.batch_size
        claim = Claim(total, recipe.batch_size, f'the recipe {recipe.name}') if total else Claim()
        clues = (_named(original), _declared(replace(original, path='')))
        others = (f'{c.source} says {c.total}' for c in clues if c and c.total != total)
        origin = _as_recipe(Origin(recipe.name, claim=claim, note=next(others, '')), original)
        # What the original assigns as well says nothing of the user.
        assigned = {n for n in layer.assigned if n.partition('.')[0] not in recipe.assigns}
        copy = replace(layer, assigned=frozenset() if is_flat or layer.is_published else assigned)
        origins.append(_after(replace(origin, named=_name_in(original)), copy, parameters))
    size = read.batch_size_of(layer.settings)
    first = min(origins, key=lambda each: each.claim.batch_size != size)
    return replace(first, rivals=[*first.rivals, *(o.claim for o in origins if o is not first)])


def _as_recipe(origin: Origin, layer: Layer) -> Origin:
    """With all of the layer's settings as those that were tuned together."""
    settings = layer.settings
    tuned = dict(
        batch_size=read.batch_size_of(settings),
        accumulation=read.accumulation_of(settings),
        length=read.length_of(settings),
        total=origin.claim.total,
    )
    values = read.tracked(settings)
    return replace(origin, tuned=tuned, values=values, written={}, own=(), own_lr=False)


def _name_in(layer: Layer) -> str:
    match = _NAME.search(layer.name)
    return match[0].lower() if match else ''


def _named(layer: Layer) -> Claim | None:
    if not (match := _NAME.search(layer.name)):
        return None
    return Claim(int(match[1]) * int(match[2]), int(match[2]), f'the name {layer.name}')


def _declared(layer: Layer) -> Claim | None:
    if not (total := read.whole(layer.settings.get(BASE))):
        return None
    source = f'{BASE} in {layer.name}' if layer.path else BASE
    return Claim(total, 0, source, is_users=not layer.is_published)


def _either(named: Claim | None, declared: Claim | None, layer: Layer) -> tuple[Claim | None, str]:
    """The more credible of one file's two clues, and the other in words if it disagrees."""
    if not (named and declared and named.total != declared.total):
        return named or declared, ''
    if layer.settings.get(ENABLED) or named.batch_size != read.batch_size_of(layer.settings):
        named, declared = declared, named
    return named, f'{declared.source} says {declared.total}'


def _after_published(origin: Origin, layer: Layer) -> Origin:
    """A toolbox's authors retune the LR for each model, and keep their devices."""
    declared = _declared(layer) if BASE in layer.assigned else None
    claim, note = _either(_named(layer), declared, layer)
    if claim is None and layer.settings.get(BASE) != origin.values.get(BASE):
        claim = _declared(layer)
    claim, named = claim or origin.claim, _name_in(layer) or origin.named
    return Origin(
        layer.name if read.is_complete(layer.settings) else '', {}, claim, (), note, named
    )


def _after(
    origin: Origin, layer: Layer, parameters: Sequence[str], is_root: bool = False
) -> Origin:
    """With a user's layer on top. One that ``is_root`` has no whole recipe under it."""
    now, before = read.tracked(layer.settings), origin.values
    changed = [n for n, value in now.items() if n in layer.assigned or before.get(n, ()) != value]
    length = read.length_of(now)
    written = {n: at for n, at in origin.written.items() if n in now}
    after = replace(
        origin,
        values=now,
        written={**written, **dict.fromkeys(changed, length)},
        own=sorted({*origin.own, *changed}),
        named=_name_in(layer) or origin.named,
    )
    sets_lr = _sets_lr(layer, now, before, changed, parameters)
    if sets_lr:
        old = origin.claim
        note = f'{old.source} says {old.total}, but {layer.name} sets the LR' if old.total else ''
        after = replace(after, claim=Claim(), rivals=(), note=note, own_lr=True)

    named = _named(layer) if _is_evidence(layer, origin, sets_lr) else None
    # A copy may have kept its original's name although its LR has changed.
    is_doubtful = after.named == origin.named and not is_root
    if named and named.batch_size != read.batch_size_of(now) and after.own_batch:
        # In a file that has it all, the LR may or may not have been edited with the batch.
        is_doubtful = True
        if before or not is_root:
            named = None
    declared = _declared(layer) if BASE in changed else None
    if named and is_doubtful and (not declared or (declared.total == named.total and is_root)):
        return replace(after, claim=Claim(), rivals=[named])
    claim, note = _either(None if is_doubtful else named, declared, layer)
    return replace(after, claim=claim, rivals=(), note=note) if claim else after


def _sets_lr(
    layer: Layer, now: Settings, before: Settings, changed: Sequence[str], parameters: Sequence[str]
) -> bool:
    lrs, old_lrs = read.lrs_of(now), read.lrs_of(before)
    return (
        sorted(map(str, lrs.values())) != sorted(map(str, old_lrs.values()))
        or any(name in layer.assigned for name in lrs)
        or read.multiplies_every_lr([name for name in changed if now[name] != 1], parameters)
    )


def _is_evidence(layer: Layer, origin: Origin, sets_lr: bool) -> bool:
    """Whether a file's name speaks of its LR, and not of its user's hardware or of its original."""
    if sets_lr:
        return layer.name != file_name_of(origin.recipe)
    claim = origin.claim
    is_open = not claim.total or (claim.is_users and not origin.recipe)
    return is_open and _name_in(layer) != origin.named
