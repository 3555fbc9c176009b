"""Seeing through data set wrappers, and copying a data set to experiment on."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from mmengine.dataset import ClassBalancedDataset, Compose, ConcatDataset, RepeatDataset
from mmengine.runner.runner import _SlicedDataset

from mmadapt._engine.config import class_names

_INNER_NAMES = ('dataset', '_dataset', 'datasets')
_STOCK_WRAPPERS = (ConcatDataset, RepeatDataset, ClassBalancedDataset, _SlicedDataset)


def _inner_attributes(dataset: Any) -> dict[str, Any]:
    """The attributes that hold a wrapped data set, or a list of them."""
    attributes = getattr(dataset, '__dict__', {})
    return {
        name: attributes[name]
        for name in _INNER_NAMES
        if hasattr(attributes.get(name), '__getitem__')
    }


def inner_datasets(dataset: Any) -> list[Any]:
    """The data sets that this one wraps directly."""
    found = _inner_attributes(dataset).items()
    return [inner for name, held in found for inner in (held if name == 'datasets' else [held])]


def walk_datasets(dataset: Any) -> Iterator[Any]:
    """A data set and all those under it."""
    yield dataset
    for inner in inner_datasets(dataset):
        yield from walk_datasets(inner)


def reads_like(dataset: Any, kind: Any) -> bool:
    """Whether ``dataset[i]`` runs the code of ``kind``, and not a subclass's own."""
    return getattr(type(dataset), '__getitem__', None) is kind.__getitem__


def _is_stock_wrapper(dataset: Any) -> bool:
    return any(reads_like(dataset, kind) for kind in _STOCK_WRAPPERS)


def leaf_datasets(dataset: Any) -> list[Any]:
    """The data sets under any number of mmengine's wrappers. Other wrappers count as leaves."""
    if not _is_stock_wrapper(dataset):
        return [dataset]
    return [leaf for inner in inner_datasets(dataset) for leaf in leaf_datasets(inner)]


def locate_sample(dataset: Any, index: int) -> tuple[int, int]:
    """Where ``dataset[index]`` comes from: a position in ``leaf_datasets``, and an index there."""
    if not _is_stock_wrapper(dataset):
        return 0, index
    parts, part = inner_datasets(dataset), 0
    if reads_like(dataset, ConcatDataset):
        part, index = dataset._get_ori_dataset_idx(index)
    elif not reads_like(dataset, _SlicedDataset):
        index = dataset._get_ori_dataset_idx(index)
    leaf, index = locate_sample(parts[part], index)
    return leaf + sum(len(leaf_datasets(other)) for other in parts[:part]), index


def scratch_copy(dataset: Any) -> Any:
    """A copy that shares the annotations and has transforms of its own.

    Transforms such as ``CachedMosaic`` remember the samples that pass through them.
    """
    if type(dataset) is _SlicedDataset:  # Its __getattr__ would send copy.copy round in circles.
        return _SlicedDataset(scratch_copy(dataset._dataset), len(dataset))
    twin = copy.copy(dataset)
    for name, held in _inner_attributes(dataset).items():
        copies = [*map(scratch_copy, held)] if name == 'datasets' else scratch_copy(held)
        setattr(twin, name, copies)
    for name, value in getattr(dataset, '__dict__', {}).items():
        if name in ('pipeline', 'transform', 'transforms') or _is_generator(value):
            setattr(twin, name, copy.deepcopy(value))
    return twin


def _is_generator(value: Any) -> bool:
    return type(value).__name__ in ('Generator', 'RandomState', 'Random')


def switched_copies(dataset: Any, hooks: list[Any]) -> Iterator[Any]:
    """A scratch copy for each pipeline that one of the hooks will turn on later."""
    for hook in hooks:
        names = class_names(type(hook))
        if 'YOLOXModeSwitchHook' in names and hasattr(dataset, 'update_skip_type_keys'):
            twin = scratch_copy(dataset)
            twin.update_skip_type_keys(hook.skip_type_keys)
            yield twin
        elif 'PipelineSwitchHook' in names:
            twin = scratch_copy(dataset)
            twin.pipeline = Compose(copy.deepcopy(hook.switch_pipeline))
            yield twin
        elif 'SwitchRecipeHook' in names:
            for recipe in hook.schedule.values():
                if 'train_pipeline' in recipe:
                    twin = scratch_copy(dataset)
                    for layer in walk_datasets(twin):
                        if hasattr(layer, 'pipeline'):
                            layer.pipeline = copy.deepcopy(recipe['train_pipeline'])
                    yield twin
