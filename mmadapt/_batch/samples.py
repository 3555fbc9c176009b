"""Loading a few samples for the probe, and measuring what the pipeline made of them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement, InstanceData
from torch.utils.data import DataLoader

from mmadapt import _torch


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

    def load(self, dataset: Any, indices: Sequence[Any], like: DataLoader) -> list[Sample]:
        """Read samples where the loader ``like`` would: in a worker, if it has any.

        A decoder or a database opened in the main process can break the workers forked later.
        """
        reader: DataLoader = DataLoader(
            _Measured(dataset),  # type: ignore[arg-type]
            batch_size=None,
            sampler=[_Index(index) for index in indices],
            num_workers=min(like.num_workers, 1),
            collate_fn=_unchanged,
            worker_init_fn=like.worker_init_fn,
            multiprocessing_context=like.multiprocessing_context,
        )
        samples = []
        for sample, data in reader:
            samples.append(replace(sample, offset=self._file.seek(0, 2)))
            self._file.write(data)
        self._file.flush()
        return samples

    def fetch(self, sample: Sample) -> Any:
        self._file.seek(sample.offset)
        return pickle.load(self._file)

    def collate(self, samples: Sequence[Sample], like: DataLoader) -> Any:
        return like.collate_fn([self.fetch(sample) for sample in samples])


@dataclass(frozen=True)
class _Index:
    """Boxes an index, since a tracking sampler's is a tuple and would be taken for a batch."""

    value: Any


class _Measured:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: _Index) -> tuple[Sample, bytes]:
        data = self._dataset[index.value]
        file = io.BytesIO()
        _SamplePickler(file, pickle.HIGHEST_PROTOCOL).dump(data)
        return _measure(index.value, data), file.getvalue()


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A view pickles all of its storage, which may be a whole in-memory data set.
        if type(value) is torch.Tensor and _torch.is_view(value):
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _unchanged(item: Any) -> Any:
    return item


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
    if isinstance(node, Mapping):
        children = node.values()
    elif isinstance(node, (list, tuple)):
        children = node
    elif annotations and isinstance(node, BaseDataElement):
        children = node.values()
    elif annotations:  # mmdet's mask and box structures
        children = [getattr(node, name) for name in ('masks', 'tensor') if hasattr(node, name)]
    for child in children:
        yield from _parts(child, annotations=annotations)
