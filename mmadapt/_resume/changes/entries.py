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
            entry, packed = _entry(first.places.get(path), now.places.get(path), place, now)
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


def is_storable(path: str, first: Picture, now: Picture) -> bool:
    present = now.places.get(path)
    try:
        _entry(first.places.get(path), present, present or first.places[path], now)
    except NotPlainError:
        return False
    return True


def _entry(
    then: Place | None, now: Place | None, place: Place, picture: Picture
) -> tuple[dict[str, Any], Packed | None]:
    is_same_object = then is not None and now is not None and then.value is now.value
    is_in_place = is_same_object and place.packed is not None and not isinstance(place.value, tuple)
    if not is_in_place and not picture.can_write(place):
        raise NotPlainError
    entry = dict(parent=place.parent, key=Packed(place.key).to_plain(), first=first_sum(then))
    if now is None:
        return {**entry, 'is_deleted': True}, None
    if now.home is not None:
        return {**entry, 'home': now.home}, None
    # A dict is looked into key by key, and is packed whole only where it is new.
    is_new_dict = isinstance(now.value, dict) and not is_same_object
    packed = Packed(now.value) if is_new_dict else now.packed
    is_new_generator = isinstance(now.value, GENERATORS) and not is_same_object
    is_new_parameter = isinstance(now.value, torch.nn.Parameter) and not is_same_object
    if packed is None or is_new_generator or is_new_parameter:
        raise NotPlainError
    return {**entry, 'in_place': is_in_place, 'checksum': packed.checksum()}, packed


def first_sum(place: Place | None) -> int | None:
    """What a config could have set there. A tensor's elements may be drawn, and do not count."""
    return place.packed.outline_sum if place is not None and place.packed is not None else None


def apply(entries: Mapping[str, Any], picture: Picture, device: torch.device) -> list[str]:
    """Make the changes to the objects of a picture. Returns the paths that are not there."""
    missing, values = [], {path: place.value for path, place in picture.places.items()}
    # References come last, when what they refer to is in place.
    for path, entry in sorted(entries.items(), key=lambda item: 'home' in item[1]):
        if entry['parent'] not in values or entry.get('home', entry['parent']) not in values:
            missing.append(path)
            continue
        if 'home' in entry:
            value = values[entry['home']]
        else:
            value = ABSENT if 'is_deleted' in entry else unpack(entry, device)
        if entry.get('in_place') and refill(values.get(path), value):
            continue
        picture.write(entry['parent'], unpack(entry['key'], device), value)
        values[path] = value
    return missing
