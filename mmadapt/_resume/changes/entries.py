"""The differences between two pictures as a checkpoint holds them, and making them again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from mmadapt._resume.changes.picture import Picture, Place
from mmadapt._resume.changes.values import GENERATORS, NotPlainError, Packed, refill, unpack
from mmadapt._state.object_copies import ABSENT

Entries = dict[str, dict[str, Any]]


def describe(
    paths: Iterable[str], first: Picture, now: Picture, most_bytes: float
) -> tuple[Entries, list[str]]:
    """The entries for these changed paths, and the paths for which none can be made.

    An object gets all of its changes or none, since a flag must not claim what is not there.
    """
    entries, lost, sizes = {}, [], dict[str, int]()
    places = {path: now.places.get(path) or first.places[path] for path in paths}
    for path, place in places.items():
        try:
            entry, packed = _entry(path, first, now)
        except NotPlainError:
            lost.append(path)
            continue
        entries[path] = entry, packed
        sizes[place.owner] = sizes.get(place.owner, 0) + (packed.nbytes if packed else 0)
    for owner in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if sum(sizes.values()) > most_bytes:
            sizes[owner] = 0
            lost += [path for path in entries if places[path].owner == owner]
    owners = {places[path].owner for path in lost}
    return {
        path: {**entry, **(packed.to_plain() if packed else {})}
        for path, (entry, packed) in entries.items()
        if places[path].owner not in owners
    }, lost


def is_plain(path: str, first: Picture, now: Picture) -> bool:
    """Whether this change can be stored, and builds no object."""
    try:
        packed = _entry(path, first, now)[1]
        if packed is not None:
            Packed(now.places[path].value)
    except NotPlainError:
        return False
    return True


def _entry(path: str, first: Picture, picture: Picture) -> tuple[dict[str, Any], Packed | None]:
    then, now = first.places.get(path), picture.places.get(path)
    place = now or first.places[path]
    # Only plain data can be refilled. Any other object stays, and is looked into.
    is_in_place = bool(then and now and then.value is now.value and (then.packed or now.packed))
    is_in_place = is_in_place and not isinstance(place.value, tuple)
    if not is_in_place and not picture.can_write(place):
        raise NotPlainError
    entry = dict(parent=place.parent, key=Packed(place.key).to_plain(), first=first_sum(then))
    if now is None:
        return {**entry, 'is_deleted': True}, None
    if now.home is not None:
        return {**entry, 'home': now.home}, None
    is_irreplaceable = isinstance(now.value, (*GENERATORS, torch.nn.Parameter))
    if now.is_too_large or (is_irreplaceable and not is_in_place):
        raise NotPlainError
    packed = now.packed or picture.pack_whole(path)
    return {**entry, 'in_place': is_in_place, 'checksum': packed.checksum()}, packed


def first_sum(place: Place | None) -> int | None:
    """What a config could have set there. A tensor's elements may be drawn, and do not count."""
    return place.packed.outline_sum if place is not None and place.packed is not None else None


def apply(entries: Mapping[str, Any], picture: Picture, device: torch.device) -> list[str]:
    """Make the changes to the objects of a picture. Returns the paths that are not there."""
    missing, values = [], {path: place.value for path, place in picture.places.items()}
    # References come last, when what they refer to is in place.
    for path, entry in sorted(entries.items(), key=lambda item: 'home' in item[1]):
        try:
            if 'home' in entry:
                value = values[entry['home']]
            else:
                value = unpack(entry, device) if 'outline' in entry else ABSENT
            if not (entry.get('in_place') and refill(values.get(path), value)):
                picture.write(entry['parent'], unpack(entry['key'], device), value)
                values[path] = value
        except (NotPlainError, LookupError, TypeError, AttributeError):  # after an edit
            missing.append(path)
    return missing
