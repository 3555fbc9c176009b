"""Cutting a batch after its preprocessor, so that all parts are padded and augmented alike."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mmadapt._engine.patch import Patch
from mmadapt._step.micro_batches import UnsplittableError, take


@contextmanager
def preprocessed_once(
    model: Any, batch: Any, count: int, stacked: bool | None
) -> Iterator[Callable[[range], Any]]:
    """Gives the part for some of the ``count`` samples, which the model then takes as it is."""
    with torch.no_grad():
        prepared = model.data_preprocessor(copy.deepcopy(batch), True)

    def batch_of(samples: range) -> Any:
        try:
            return copy.deepcopy(take(prepared, samples, count, None))
        except UnsplittableError:
            return copy.deepcopy(take(prepared, samples, count, stacked))

    with Patch(model.data_preprocessor, 'forward', lambda data, *_, **__: data):
        yield batch_of
