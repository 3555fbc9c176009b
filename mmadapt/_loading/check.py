"""Comparing the samples of the fast pipeline with stock's, without leaving a trace."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from logging import Logger
from typing import Any

import numpy as np
import torch
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader

from mmadapt._core.errors import AdaptError
from mmadapt._engine.datasets import describe_sample
from mmadapt._engine.isolation import Reading, isolated
from mmadapt._loading.fast import pipeline
from mmadapt._state.rng import RngState

# Of each data set. A cached mosaic begins at the fifth.
SAMPLES = 12
ERROR = 'the error'
Fingerprint = dict[str, str]


def mismatch(layers: Sequence[Any], loader: DataLoader, logger: Logger) -> str | None:
    """Why the fast pipelines of these data sets cannot be trusted, if they cannot."""
    try:
        reads = [
            (layer, int(index))
            for layer in layers
            for index in np.linspace(0, len(layer) - 1, SAMPLES if len(layer) else 0)
        ]
        stock = isolated(partial(_read, reads, []), loader, logger)
        fast = isolated(partial(_read, reads, layers), loader, logger)
    except (AdaptError, TypeError) as error:  # A stream has no length.
        return f'its samples could not be compared. {error}'
    for first in range(0, len(reads), SAMPLES):
        if all(ERROR in sample for sample in stock[first : first + SAMPLES]):
            name = type(reads[first][0]).__name__
            return f'each of {SAMPLES} samples of {name} raised an error: {stock[first][ERROR]}.'
    for (layer, index), theirs, ours in zip(reads, stock, fast):
        if (part := first_difference(theirs, ours)) is not None:
            return (
                f'{part} of {describe_sample(layer, index)} differs from what stock makes. A '
                'transform that draws from a generator which cannot be seeded also causes this.'
            )
    return None


def _read(
    reads: list[tuple[Any, int]], faster: Sequence[Any], reading: Reading
) -> list[Fingerprint]:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    found = []
    with pipeline.sped_up([*map(pipeline.holder_of, faster)]):
        for layer, index in reads:
            reading(index)
            found.append(read_sample(layer, index))
    return found


def read_sample(dataset: Any, index: int) -> Fingerprint:
    """All that reading a sample gives, with the state in which it leaves the generators."""
    try:
        sample = dataset[index]
    except Exception as error:  # The run itself deals with unreadable files.
        found = {ERROR: type(error).__name__}
    else:
        found = fingerprint(sample)
    generators = repr(RngState().to_plain() | dict(cuda=None, torch=None)).encode()
    found['the random state'] = _digest(generators + torch.get_rng_state().numpy().tobytes())
    return found


def first_difference(first: Fingerprint, second: Fingerprint) -> str | None:
    return next((part for part in first | second if first.get(part) != second.get(part)), None)


def fingerprint(sample: Any) -> Fingerprint:
    """The type, shape and bytes of each part of a sample, by its path."""
    return dict(_parts(sample, '', ()))


def _parts(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    kind, name = type(value).__name__, path.lstrip('.') or 'the whole'
    if isinstance(value, torch.Tensor):
        yield name, f'{kind} {value.dtype} {value.shape} {_contents(value)}'
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield name, f'{kind} {value.dtype} {value.shape} {_digest(value.tobytes())}'
    elif isinstance(value, (str, bytes, int, float, np.generic)):
        yield name, f'{kind} {value!r}'
    else:
        yield name, kind
        for key, child in () if id(value) in parents else _children(value):
            yield from _parts(child, f'{path}.{key}', (*parents, id(value)))


def _contents(tensor: torch.Tensor) -> str:
    if not tensor.numel():
        return ''
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    # The strides decide which of torch's kernels run on it.
    strides = [step for step, size in zip(tensor.stride(), tensor.shape) if size > 1]
    return f'{strides} {_digest(flat.view(torch.uint8).numpy())}'


def _children(value: Any) -> Any:
    if isinstance(value, BaseDataElement):
        return [*value.items(), *((f'metainfo.{k}', v) for k, v in value.metainfo_items())]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    return () if callable(value) else getattr(value, '__dict__', {}).items()


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()
