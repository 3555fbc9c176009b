"""Running a pipeline with the twin of each transform that has one.

The choice is made for each sample, and the stock transforms stay in their list. Any other
transform first gets real values in the place of the deferred ones, and so does the caller.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.utils.data import get_worker_info

from mmadapt._loading.allocator import keep_freed_memory
from mmadapt._loading.fast import colour, geometry, mixing  # noqa: F401  (They register twins.)
from mmadapt._loading.fast.deferred import settle
from mmadapt._loading.fast.ends import decoding_once
from mmadapt._loading.fast.known import is_known, name_of
from mmadapt._loading.fast.samples import copy_sample
from mmadapt._loading.fast.twin import TWINS, Twin, twin_of


def run(transform: Any, results: Any) -> Any:
    """Apply one transform. The sample may hold deferred values, before and after."""
    twin = _twin(transform) if type(results) is dict else None
    if twin is not None and twin.accepts(results):
        return twin(results)
    return transform(settle(results))


def run_all(transforms: Iterable[Any], results: Any) -> Any:
    for transform in transforms:
        if (results := run(transform, results)) is None:
            break
    return results


class _Routed:
    """A transform inside another, which calls it and sets its options."""

    def __init__(self, transform: Any) -> None:
        vars(self).update(transform=transform)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)['transform'], name, value)

    def __call__(self, results: Any) -> Any:
        return run(vars(self)['transform'], results)


@twin_of('mmcv.RandomResize', 'mmcv.RandomChoiceResize')
class _ChoosesScale(Twin):
    @property
    def resize(self) -> _Routed:
        return _Routed(vars(self)['resize'])


@twin_of('mmcv.Compose', 'mmcv.RandomChoice')
class _HoldsTransforms(Twin):
    @property
    def transforms(self) -> list[_Routed]:
        return [_Routed(each) for each in vars(self)['transforms']]


def _twin(transform: Any) -> Twin | None:
    stock: type = type(transform)
    kind, methods = _twin_class(stock)
    # A method that was replaced on the instance is not the one that the twin imitates.
    if kind is None or not methods.isdisjoint(vars(transform)):
        return None
    twin = object.__new__(kind)
    twin.__dict__ = vars(transform)
    return twin


@cache
def _twin_class(stock: type) -> tuple[Any, frozenset[str]]:
    mixin: Any = TWINS.get(name_of(stock))
    if mixin is None or not is_known(stock, mixin.relies_on):
        return None, frozenset()
    members = (item for base in stock.__mro__ for item in vars(base).items())
    methods = frozenset(name for name, member in members if inspect.isroutine(member))
    return _mixed(mixin, stock), methods


@cache
def _mixed(mixin: type, stock: type) -> type:
    return type(stock.__name__, (mixin, stock), {})


class _FastHolder:
    """Mixed into the class of what runs a data set's transforms."""

    def __reduce__(self) -> tuple:
        # A spawned worker cannot import a class that was made at run time.
        return _new_holder, (type(self).__bases__[1],), vars(self)


def _new_holder(stock: type) -> Any:
    holder: Any = object.__new__(stock)
    speed_up(holder)
    return holder


class _FastCompose(_FastHolder):
    transforms: list[Any]

    def __call__(self, results: Any) -> Any:
        if get_worker_info() is not None:
            keep_freed_memory()
        return settle(run_all(self.transforms, results))


class _FastMixDataset(_FastHolder):
    """mmdet's ``MultiImageMixDataset``, which copies the sample before every transform."""

    def __getitem__(self: Any, index: Any) -> Any:
        with decoding_once():
            results = copy_sample(self.dataset[index])
            for transform, name in zip(self.pipeline, self.pipeline_types):
                if self._skip_type_keys is not None and name in self._skip_type_keys:
                    continue
                if hasattr(transform, 'get_indexes'):
                    results['mix_results'] = self._read_others(transform)
                results = self._apply(transform, results)
                if 'mix_results' in results:
                    del results['mix_results']
        return settle(results)

    def _read_others(self: Any, transform: Any) -> list[Any]:
        for _ in range(self.max_refetch):
            indices = transform.get_indexes(self.dataset)
            indices = indices if isinstance(indices, Sequence) else [indices]
            others = [copy_sample(self.dataset[index]) for index in indices]
            if all(other is not None for other in others):
                return others
        raise RuntimeError(f'The inner data set gave None {self.max_refetch} times in a row.')

    def _apply(self: Any, transform: Any, results: Any) -> Any:
        for _ in range(self.max_refetch):
            if (changed := run(transform, copy_sample(results))) is not None:
                return changed
        name = type(transform).__name__
        raise RuntimeError(f'{name} dropped the sample {self.max_refetch} times in a row.')


HOLDERS = {
    'mmengine.Compose': _FastCompose,
    'mmcv.Compose': _FastCompose,
    'mmdet.MultiImageMixDataset': _FastMixDataset,
}


def holder_of(dataset: Any) -> Any:
    """What runs this data set's own transforms, if that is known and still stock."""
    for holder in (dataset, getattr(dataset, '__dict__', {}).get('pipeline')):
        kind: type = type(holder)
        if name_of(kind) in HOLDERS and is_known(kind):
            return holder
    return None


def speed_up(holder: Any) -> None:
    if not isinstance(holder, _FastHolder):  # Data sets may share one.
        stock: type = type(holder)
        holder.__class__ = _mixed(HOLDERS[name_of(stock)], stock)


@contextmanager
def sped_up(holders: Sequence[Any]) -> Iterator[None]:
    stock = [type(holder) for holder in holders]
    try:
        for holder in holders:
            speed_up(holder)
        yield
    finally:
        for holder, kind in zip(holders, stock):
            holder.__class__ = kind


def sort_transforms(holders: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The names of the transforms that have a twin, and of the others."""
    names: dict[bool, dict[str, None]] = {True: {}, False: {}}

    def visit(transforms: Iterable[Any]) -> None:
        for transform in transforms:
            twin = _twin(transform)
            if isinstance(twin, _HoldsTransforms):
                visit(transform.transforms)
                continue
            name = getattr(transform, '__name__', type(transform).__name__)
            if twin is None and name_of(type(transform)) in TWINS:
                name += ' (its code is not that of a known release)'
            names[twin is not None][name] = None

    for holder in holders:
        visit(holder.transforms if hasattr(holder, 'transforms') else holder.pipeline)
    return list(names[True]), list(names[False])
