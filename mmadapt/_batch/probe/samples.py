"""Loading a few samples for the probe, and measuring what the pipeline made of them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement, InstanceData
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._engine.isolation import Reading


@dataclass(frozen=True)
class Sample:
    """The measures of one output of a pipeline, and where its data waits in the file."""

    index: Any
    height: int
    width: int
    instances: int
    tensor_bytes: int
    total_bytes: int
    offset: int = 0


class SampleFile:
    """Keeps samples in a file: off the memory measurement, and fresh for each step."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def store(self, index: Any, data: Any) -> Sample:
        offset = self._file.seek(0, io.SEEK_END)
        _SamplePickler(self._file, pickle.HIGHEST_PROTOCOL).dump(data)
        self._file.flush()
        return replace(_measure(index, data), offset=offset)

    def fetch(self, sample: Sample) -> Any:
        self._file.seek(sample.offset)
        return pickle.load(self._file)

    def collate(self, samples: Sequence[Sample], like: DataLoader) -> Any:
        return like.collate_fn([self.fetch(sample) for sample in samples])


class SampleReader:
    """Reads a data set into a :class:`SampleFile`. It changes the data set, so use ``isolated``.

    Attributes:
        loaded: Every sample so far.
    """

    def __init__(self, dataset: Any, file: SampleFile, reading: Reading) -> None:
        self.dataset, self._file, self._reading = dataset, file, reading
        self.loaded: list[Sample] = []

    def load(self, indices: Sequence[Any]) -> list[Sample]:
        return self._store(indices, map(self._get, indices))

    def read(self, index: Any) -> Any:
        """A sample that is not stored."""
        self._reading(index)
        return self._get(index)

    def first(self, count: int) -> list[Sample]:
        """The first samples of a stream."""
        self._reading(0)
        return self._store(range(count), iter(self.dataset))

    def _get(self, index: Any) -> Any:
        # As a DataLoader does.
        if batched := getattr(self.dataset, '__getitems__', None):
            return batched([index])[0]
        return self.dataset[index]

    def _store(self, indices: Sequence[Any], items: Iterator[Any]) -> list[Sample]:
        samples = []
        for index in indices:
            self._reading(index)
            samples += [self._file.store(index, data) for data in islice(items, 1)]
        self._reading(None)
        self.loaded += samples
        return samples


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A view pickles all of its storage, which may be a whole in-memory data set.
        if type(value) is torch.Tensor and _torch.is_view(value):
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _measure(index: Any, data: Any) -> Sample:
    parts = list(_parts(data))
    arrays = [part for part in parts if isinstance(part, (torch.Tensor, np.ndarray))]
    inputs = [a for a in _parts(data, annotations=False) if getattr(a, 'ndim', 0) > 0]
    shape = max((tuple(array.shape) for array in inputs), key=np.prod, default=())
    height, width = (1, 1, *shape)[-2:]
    return Sample(
        index,
        height,
        width,
        instances=sum(len(part) for part in parts if isinstance(part, InstanceData)),
        tensor_bytes=sum(array.nbytes for array in arrays if isinstance(array, torch.Tensor)),
        total_bytes=sum(array.nbytes for array in arrays),
    )


def _parts(node: Any, *, annotations: bool = True) -> Iterator[Any]:
    yield node
    children: Any = ()
    if isinstance(node, Mapping) or (annotations and isinstance(node, BaseDataElement)):
        children = node.values()
    elif isinstance(node, (list, tuple)):
        children = node
    elif annotations:  # mmdet's mask and box structures
        children = [getattr(node, name) for name in ('masks', 'tensor') if hasattr(node, name)]
    for child in children:
        yield from _parts(child, annotations=annotations)
