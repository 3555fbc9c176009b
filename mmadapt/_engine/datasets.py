"""Seeing through data set wrappers, naming samples, and trying other pipelines."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

from mmengine.dataset import ClassBalancedDataset, Compose, ConcatDataset, RepeatDataset
from mmengine.runner.runner import _SlicedDataset
from torch.utils.data import Dataset

from mmadapt._engine.config import class_names

_INNER_NAMES = ('dataset', '_dataset', 'datasets')
FILE_KEYS = ('img_path', 'filename', 'frame_dir', 'video_path', 'audio_path', 'lidar_path')
_STOCK_WRAPPERS = (ConcatDataset, RepeatDataset, ClassBalancedDataset, _SlicedDataset)


def inner_datasets(dataset: Any) -> list[Any]:
    """The data sets that this one wraps directly."""
    found: list[Any] = []
    for name in _INNER_NAMES:
        held: Any = getattr(dataset, '__dict__', {}).get(name)
        if hasattr(held, '__getitem__'):
            found.extend(held if name == 'datasets' else [held])
    return found


def walk_datasets(dataset: Any) -> list[Any]:
    """A data set and all those under it, whatever the attributes that hold them are called."""
    found, seen = [dataset], {id(dataset)}
    for layer in found:
        for held in getattr(layer, '__dict__', {}).values():
            is_list = isinstance(held, (list, tuple)) and held and _is_dataset(held[0])
            for inner in held if is_list else [held]:
                if _is_dataset(inner) and id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


def _is_dataset(value: Any) -> bool:
    indexable = hasattr(type(value), '__getitem__') and hasattr(type(value), '__len__')
    return isinstance(value, Dataset) or (indexable and hasattr(value, '__dict__'))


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


def describe_sample(dataset: Any, index: Any) -> str:
    """The sample's index, and its file if the annotations name one."""
    with suppress(Exception):  # This is for the message of another error.
        leaf, at = locate_sample(dataset, index)
        info = leaf_datasets(dataset)[leaf].get_data_info(at)
        return f'sample {index} ({next(info[key] for key in FILE_KEYS if info.get(key))})'
    return f'sample {index}'


def pipeline_switches(hooks: list[Any], epochs: int) -> Iterator[tuple[str, Callable[[Any], None]]]:
    """For each pipeline that a hook turns on within ``epochs``, its name and how to turn it on."""
    for hook in hooks:
        names = class_names(type(hook))
        if {'YOLOXModeSwitchHook', 'YOLOXPoseModeSwitchHook'} & {*names}:
            # mmdet's skips transforms. mmyolo's and mmpose's have a pipeline of their own.
            specs = vars(hook).get('new_train_pipeline_cfg') or vars(hook).get('new_train_pipeline')
            if hook.num_last_epochs >= 0 and specs:
                yield names[0], partial(_replace_pipeline, specs)
            elif hook.num_last_epochs >= 0 and hasattr(hook, 'skip_type_keys'):
                yield names[0], methodcaller('update_skip_type_keys', hook.skip_type_keys)
        elif 'PipelineSwitchHook' in names and hook.switch_epoch < epochs:
            yield names[0], partial(_replace_pipeline, hook.switch_pipeline)
        elif 'SwitchRecipeHook' in names:
            for epoch, recipe in hook.schedule.items():
                if 'train_pipeline' in recipe and epoch <= epochs:
                    yield names[0], partial(_replace_every_pipeline, recipe['train_pipeline'])


def _replace_pipeline(specs: Any, dataset: Any) -> None:
    dataset.pipeline = Compose(copy.deepcopy(specs))


def _replace_every_pipeline(pipeline: Any, dataset: Any) -> None:
    for layer in walk_datasets(dataset):
        if hasattr(layer, 'pipeline'):
            layer.pipeline = pipeline


def decodes_video(dataset: Any) -> bool:
    """Whether the pipeline has one of mmaction2's video decoders, or a subclass of one."""
    transforms = getattr(getattr(dataset, 'pipeline', None), 'transforms', ())
    names = {name for transform in transforms for name in class_names(type(transform))}
    return not names.isdisjoint({'DecordDecode', 'OpenCVDecode', 'PIMSDecode', 'PyAVDecode'})
