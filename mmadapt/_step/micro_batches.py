"""Cutting a collated batch by sample, and joining the results of the pieces."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.structures import BaseDataElement

from mmadapt._engine.loader import collate_function
from mmadapt._step.errors import CannotRecoverError

_ARRAYS = (torch.Tensor, np.ndarray)
_LISTS = (list, tuple)
_CONTAINERS = (Mapping, *_LISTS)


class UnsplittableError(CannotRecoverError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f'the batch cannot be split by sample, because {path} {problem}')


def stacks_samples(loader: Any) -> bool | None:
    """Whether the loader stacks samples' tensors or lists them. ``None`` if that is unknown."""
    collate = collate_function(loader)
    if collate is pseudo_collate:
        return False
    return True if collate in (default_collate, torch.utils.data.default_collate) else None


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, _CONTAINERS):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _nodes(child)


def sample_lists(batch: Any) -> list[Any]:
    """The lists in ``batch`` that hold one data element per sample."""
    return [
        node
        for node in _nodes(batch)
        if isinstance(node, _LISTS) and any(isinstance(item, BaseDataElement) for item in node)
    ]


def count_samples(batch: Any, stacked: bool | None) -> int:
    if lists := sample_lists(batch):
        return len(lists[0])
    for node in _nodes(batch):
        if stacked is False:
            if isinstance(node, _LISTS) and node and not isinstance(node[0], _CONTAINERS):
                return len(node)
        elif isinstance(node, _ARRAYS) and node.ndim:
            return len(node)
    raise UnsplittableError('it', 'holds no data samples and no tensors')


def take(node: Any, samples: range, count: int, stacked: bool | None, path: str = 'batch') -> Any:
    """The part of a batch of ``count`` samples that belongs to ``samples``. Nothing is copied."""
    if len(samples) == count:
        return node
    if isinstance(node, Mapping):
        taken = {
            key: take(value, samples, count, stacked, f'{path}[{key!r}]')
            for key, value in node.items()
        }
        if not isinstance(node, dict):
            return taken
        mapping = copy.copy(node)
        mapping.update(taken)
        return mapping
    if isinstance(node, _ARRAYS) and node.ndim:
        if len(node) != count:
            raise UnsplittableError(path, f'has {len(node)} rows for {count} samples')
        return node[samples.start : samples.stop : samples.step]
    if isinstance(node, _LISTS):
        if _is_one_per_sample(node, count, stacked, path):
            return node[samples.start : samples.stop : samples.step]
        items = [take(item, samples, count, stacked, f'{path}[{i}]') for i, item in enumerate(node)]
        return type(node)(*items) if hasattr(node, '_fields') else type(node)(items)
    if node is None or isinstance(node, (str, bytes, Number, *_ARRAYS)):
        return node
    raise UnsplittableError(path, f'is a single {type(node).__name__} for all samples')


def _is_one_per_sample(items: Any, count: int, stacked: bool | None, path: str) -> bool:
    """Tell a list of samples from a list of views or fields that each span the batch."""
    if hasattr(items, '_fields'):
        return False
    if len({item is None for item in items}) > 1 and sample_lists(items):
        # Semi-supervised branches: each has its own loss, averaged over its own samples.
        raise UnsplittableError(path, 'covers only some of the samples')
    could_span_batch = all(
        isinstance(item, _CONTAINERS) or (isinstance(item, _ARRAYS) and item.shape[:1] == (count,))
        for item in items
    )
    if len(items) != count:
        if not could_span_batch:
            raise UnsplittableError(path, f'has {len(items)} items for {count} samples')
        return False
    if not could_span_batch:
        return True
    if stacked is None:
        raise UnsplittableError(path, f'could be {count} samples or {count} views of them')
    return not stacked and not isinstance(items[0], _CONTAINERS)


def merge_logs(logs: list[Any], sizes: list[int]) -> dict:
    """Average the micro-batches' logged values, each weighted by its share of the samples."""
    merged = {}
    for key in dict.fromkeys(key for log in logs for key in log or ()):
        found = [(log[key], size) for log, size in zip(logs, sizes) if key in log]
        # A missing loss added nothing to the gradient. A missing metric was not measured.
        total = sum(sizes) if 'loss' in key else sum(size for _, size in found)
        merged[key] = _average([(value, size / total) for value, size in found])
    return merged


def _average(weighted: list[tuple[Any, float]]) -> Any:
    last = weighted[-1][0]
    if isinstance(last, list):
        return [_average([(v[i], weight) for v, weight in weighted]) for i in range(len(last))]
    if isinstance(last, (Number, *_ARRAYS)) and getattr(last, 'shape', ()) in ((), (1,)):
        return sum(value * weight for value, weight in weighted)
    return last


def join_predictions(outputs: list[Any], sizes: list[int]) -> Any:
    """Put the outputs of ``val_step`` or ``test_step`` on pieces of these sizes back into one."""
    if len(outputs) == 1:
        return outputs[0]
    losses = [output[-1].loss for output in outputs if _ends_with_losses(output)]
    pieces = [output[:-1] if _ends_with_losses(output) else output for output in outputs]
    if [len(piece) for piece in pieces if isinstance(piece, (torch.Tensor, *_LISTS))] != sizes:
        raise CannotRecoverError('the step does not return one prediction per sample')
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces)
    joined = [prediction for piece in pieces for prediction in piece]
    if losses:
        joined.append(BaseDataElement(loss=merge_logs(losses, sizes)))
    return joined


def _ends_with_losses(output: Any) -> bool:
    """mmengine's loops read a last element that holds only ``loss`` as the batch's losses."""
    last = output[-1] if isinstance(output, _LISTS) and output else None
    return isinstance(last, BaseDataElement) and last.keys() == ['loss']
