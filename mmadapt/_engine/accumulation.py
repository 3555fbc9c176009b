"""Taking an optimizer wrapper's update apart, so that several backward passes count as one."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.optim import OptimWrapper

from mmadapt._engine.optim import wrappers_of


def has_stock_update(optim_wrapper: Any) -> bool:
    """Whether ``accumulate`` and ``finish_iteration`` add up to its ``update_params``."""
    return type(optim_wrapper).update_params is OptimWrapper.update_params


def accumulate(optim_wrapper: Any, loss: torch.Tensor) -> None:
    """Add the gradient of ``loss``, scaled as usual, without counting an iteration."""
    count = optim_wrapper._inner_count
    try:
        optim_wrapper.backward(optim_wrapper.scale_loss(loss))
    finally:
        optim_wrapper._inner_count = count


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
