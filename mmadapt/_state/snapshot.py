"""Putting a model, a data set or the message hub back exactly as it was."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch

from mmadapt._state.object_copies import ObjectCopies
from mmadapt._state.rng import RngState
from mmadapt._state.tensors import SpillFile, has_values, is_dense, write_back
from mmadapt._state.walk import Contents


class Snapshot:
    """All that some objects hold, with trained parameters, gradients and the global generators.

    It takes no memory of the device.

    Args:
        roots: The objects, by name.
        file: Takes the values of CPU tensors.
    """

    def __init__(self, roots: Mapping[str, Any], file: SpillFile) -> None:
        contents = Contents(roots)
        self._rng, self._objects = RngState(), ObjectCopies(contents, is_frequent=False)
        tensors = dict.fromkeys((*contents.parameters, *contents.statistics, *contents.tensors))
        self._undos = [_undo_of(t, file) for t in tensors if t is not None and has_values(t)]

    def restore(self, is_final: bool = False) -> list[str]:
        """Go back, and name what may have kept a change. Iterators are copies until the end."""
        self._rng.restore()
        for undo in self._undos:
            undo()
        return self._objects.restore(replaces_iterators=not is_final)


def _undo_of(tensor: torch.Tensor, file: SpillFile) -> Callable[[], None]:
    data, requires_grad = tensor.data, tensor.requires_grad
    grad = tensor.grad if tensor.is_leaf else None
    read = file.store(data) if data.is_cpu and is_dense(data) else data.to('cpu', copy=True).cpu

    def undo() -> None:
        write_back(tensor, data, read())
        if tensor.is_leaf:
            tensor.requires_grad_(requires_grad)
            tensor.grad = grad

    return undo


@contextmanager
def snapshot_of(*, logger: logging.Logger, **roots: Any) -> Iterator[Snapshot]:
    """A snapshot that is restored on the way out, with a warning of what may not have been."""
    with closing(SpillFile()) as file:
        snapshot = Snapshot(roots, file)
        try:
            snapshot.restore()
            yield snapshot
        finally:
            if names := ', '.join(snapshot.restore(is_final=True)):
                logger.warning(
                    f'AutoBatchSizeHook cannot restore {names}. If a training step changes that, '
                    "the run starts with the probe's changes. Keep such state in plain attributes, "
                    'or train adapted_config.py, which needs no probe.'
                )
