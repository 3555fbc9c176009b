"""Seeing through mmengine's dataset wrappers."""

from __future__ import annotations

from typing import Any

from mmengine.dataset import ClassBalancedDataset, ConcatDataset, RepeatDataset
from mmengine.runner.runner import _SlicedDataset


def reads_like(dataset: Any, kind: Any) -> bool:
    """Whether ``dataset[i]`` runs the code of ``kind``, and not a subclass's own."""
    return getattr(type(dataset), '__getitem__', None) is kind.__getitem__


def leaf_datasets(dataset: Any) -> list[Any]:
    """The datasets under any number of mmengine's wrappers. Other wrappers count as leaves."""
    if reads_like(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in leaf_datasets(part)]
    if reads_like(dataset, RepeatDataset) or reads_like(dataset, ClassBalancedDataset):
        return leaf_datasets(dataset.dataset)
    if reads_like(dataset, _SlicedDataset):
        return leaf_datasets(dataset._dataset)
    return [dataset]


def locate_sample(dataset: Any, index: int) -> tuple[int, int]:
    """Where ``dataset[index]`` comes from: a position in ``leaf_datasets``, and an index there."""
    if reads_like(dataset, ConcatDataset):
        part, index = dataset._get_ori_dataset_idx(index)
        leaf, index = locate_sample(dataset.datasets[part], index)
        return leaf + sum(len(leaf_datasets(other)) for other in dataset.datasets[:part]), index
    if reads_like(dataset, RepeatDataset) or reads_like(dataset, ClassBalancedDataset):
        return locate_sample(dataset.dataset, dataset._get_ori_dataset_idx(index))
    if reads_like(dataset, _SlicedDataset):
        return locate_sample(dataset._dataset, index)
    return 0, index
