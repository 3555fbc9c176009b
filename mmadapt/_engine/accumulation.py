"""Taking an optimizer wrapper's update apart, so that several backward passes count as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from mmengine.optim import OptimWrapper

from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.patch import Patch


def has_stock_update(optim_wrapper: Any) -> bool:
    """Whether a backward pass and ``finish_iteration`` add up to its ``update_params``."""
    return type(optim_wrapper).update_params is OptimWrapper.update_params


def weighted(optim_wrapper: Any, weight: float) -> Patch:
    scale_loss = optim_wrapper.scale_loss
    return Patch(optim_wrapper, 'scale_loss', lambda loss: scale_loss(loss * weight))


@contextmanager
def without_update(optim_wrapper: Any, refuse: Callable[..., NoReturn]) -> Iterator[None]:
    """Cut ``update_params`` down to a backward pass, which does not count as an iteration.

    ``refuse`` is called in place of a ``step`` or ``zero_grad`` of the model's own.
    """
    counts = iteration_counts(optim_wrapper)
    try:
        with (
            Patch(optim_wrapper, 'should_update', lambda: False),
            Patch(optim_wrapper, 'step', refuse),
            Patch(optim_wrapper, 'zero_grad', refuse),
        ):
            yield
    finally:
        set_iteration_counts(optim_wrapper, counts)


def finish_iteration(
    optim_wrapper: Any, step_kwargs: dict | None = None, zero_kwargs: dict | None = None
) -> None:
    """Count one iteration, and step if ``accumulative_counts`` says that it is time."""
    optim_wrapper._inner_count += 1
    if optim_wrapper.should_update():
        optim_wrapper.step(**(step_kwargs or {}))
        optim_wrapper.zero_grad(**(zero_kwargs or {}))


def iteration_counts(optim_wrapper: Any) -> list[int]:
    return [getattr(wrapper, '_inner_count', 0) for wrapper in wrappers_of(optim_wrapper)]


def set_iteration_counts(optim_wrapper: Any, counts: list[int]) -> None:
    for wrapper, count in zip(wrappers_of(optim_wrapper), counts):
        wrapper._inner_count = count
