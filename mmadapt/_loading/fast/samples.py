"""Copying a sample without copying its pixels again."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from mmadapt._loading.fast.deferred import Pickled, settle
from mmadapt._loading.fast.images import DeferredImage, defer, is_deferrable

_CONSTANTS = frozenset({int, float, str, bool, type(None), Pickled})


def copy_sample(results: Any) -> Any:
    """What ``deepcopy`` gives, once it is settled."""
    if type(results) not in (dict, CachedSample):
        return copy.deepcopy(results)
    light = dict(results)
    image, instances = light.get('img'), light.get('instances')
    if is_deferrable(image) and _is_held_once(image, results):
        light['img'] = defer(image)
    if type(instances) is list and _is_held_once(instances, results):
        with suppress(Exception):  # deepcopy can do more than pickle.
            light['instances'] = Pickled(instances)
    memo: dict = {}
    for key, value in light.items():
        if key == 'mix_results' and type(value) is list:
            light[key] = [copy_sample(other) for other in value]
        elif not _is_constant(value):
            light[key] = copy.deepcopy(value, memo)
    return light


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return _CONSTANTS.issuperset(map(type, value))
    return type(value) in _CONSTANTS


def _is_held_once(value: Any, results: dict) -> bool:
    return [*map(id, results.values())].count(id(value)) == 1


class CachedSample(dict):
    """An entry of a transform's cache. Stock code deep-copies one to use it, and so settles it."""

    @classmethod
    def of(cls, results: dict) -> CachedSample:
        if isinstance(results['img'], DeferredImage):
            results['img'] = results['img'].drawn()  # It is going to be read several times.
        return cls(copy_sample(results))

    def __deepcopy__(self, memo: dict) -> dict:
        return settle(copy.deepcopy(dict(self), memo))
