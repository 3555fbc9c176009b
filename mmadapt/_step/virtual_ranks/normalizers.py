"""mmdet's ``reduce_mean`` over virtual ranks.

A head divides its loss by a mean over all ranks, such as that of their positive anchors. Ranks that
run one after another cannot wait for each other there. The mean carries no gradient, so a first
pass without gradients collects it, and the second is given the result.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import nn

from mmadapt._engine.patch import Patch
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import count_samples

MODULE = 'mmdet.utils.dist_utils'


class SharedNormalizers:
    """The values that one iteration's pieces pass to ``reduce_mean``, in the order of the calls."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._pieces: list[list[torch.Tensor]] = []
        self._means: list[torch.Tensor] = []
        self._calls, self._fraction = 0, 1.0

    @contextmanager
    def collecting(self, count: int) -> Iterator[None]:
        """Note what a piece of ``count`` samples passes, and give it its own values back."""
        values: list[torch.Tensor] = []

        def note(tensor: torch.Tensor) -> None:
            values[self._calls :] = [tensor / self._fraction]

        with self._intercepted(note, count):
            yield
        self._pieces.append(values)

    @property
    def is_used(self) -> bool:
        return any(self._pieces)

    def reduce(self, scale: float = 1.0) -> None:
        if len({len(values) for values in self._pieces}) > 1:
            raise RuntimeError(_UNEVEN)
        self._means = [torch.stack(values).mean(0) * scale for values in zip(*self._pieces)]
        for mean in self._means:
            all_reduce(mean, op='mean')

    @contextmanager
    def supplying(self, count: int) -> Iterator[None]:
        def supply(tensor: torch.Tensor) -> None:
            if self._calls >= len(self._means):
                raise RuntimeError(_UNEVEN)
            tensor.copy_(self._means[self._calls] * self._fraction)

        with self._intercepted(supply, count):
            yield

    @contextmanager
    def _intercepted(self, action: Callable[[torch.Tensor], None], count: int) -> Iterator[None]:
        def start(module: nn.Module, args: tuple, kwargs: dict) -> None:
            # After an OOM the piece starts again, and perhaps on a part of its samples.
            self._calls, self._fraction = 0, 1.0
            with suppress(CannotRecoverError):
                self._fraction = min(count_samples((args, kwargs), True) / count, 1.0)

        def reduce(tensor: torch.Tensor) -> None:
            action(tensor)
            self._calls += 1

        with self._model.register_forward_pre_hook(start, with_kwargs=True), replaced(reduce):
            yield


def replaced(reduce: Callable[[torch.Tensor], Any]) -> AbstractContextManager[None]:
    """Have ``reduce_mean`` return what ``reduce`` makes of its argument, in place."""
    if MODULE not in sys.modules:
        return nullcontext()
    # Every head imports reduce_mean by name, but they all reach torch through its module.
    job = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_world_size=lambda: 1,
        all_reduce=lambda tensor, **_: reduce(tensor),
        ReduceOp=torch.distributed.ReduceOp,
    )
    return Patch(sys.modules[MODULE], 'dist', job)


def rescaled(scale: float) -> AbstractContextManager[None]:
    """For a rank that has one piece, which holds ``1 / scale`` times a device's samples."""
    return replaced(lambda tensor: all_reduce(tensor.mul_(scale), op='mean'))


_UNEVEN = (
    'The model calls reduce_mean more often for some samples than for others, which would also '
    'hang on several devices.'
)
