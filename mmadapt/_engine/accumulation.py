"""Taking an optimizer wrapper's update apart, so that several backward passes count as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from mmengine.optim import OptimWrapper

from mmadapt._engine.optim import accumulation_of, wrappers_of
from mmadapt._engine.patch import Patch


def has_stock_update(optim_wrapper: Any) -> bool:
    """Whether a backward pass and ``finish_iteration`` add up to its ``update_params``."""
    return type(optim_wrapper).update_params is OptimWrapper.update_params


def weighted(optim_wrapper: Any, weight: float) -> Patch:
    scale_loss = optim_wrapper.scale_loss
    return Patch(optim_wrapper, 'scale_loss', lambda loss: scale_loss(loss * weight))


@contextmanager
def at_loss_scale_of(optim_wrapper: Any, devices: float) -> Iterator[None]:
    """Average one iteration over ``devices`` after its backward passes, as DDP does.

    Divided before them, gradients in half precision would underflow sooner and overflow later.
    """
    scaler = getattr(optim_wrapper, 'loss_scaler', None)
    if devices == 1 or scaler is None or not scaler.is_enabled():
        yield
        return
    step, has_stepped = optim_wrapper.step, False

    def multiply_gradients(factor: float) -> None:
        groups = optim_wrapper.optimizer.param_groups
        with torch.no_grad():
            for parameter in {each for group in groups for each in group['params']}:
                if parameter.grad is not None:
                    parameter.grad *= factor

    def averaged_step(**kwargs: Any) -> Any:
        nonlocal has_stepped
        has_stepped = True
        multiply_gradients(1 / devices)
        return step(**kwargs)

    multiply_gradients(devices)  # those of earlier iterations are averaged already
    try:
        with weighted(optim_wrapper, devices), Patch(optim_wrapper, 'step', averaged_step):
            yield
    finally:
        if not has_stepped:
            multiply_gradients(1 / devices)


def begins_update(optim_wrapper: Any) -> bool:
    """Whether the next iteration is the first of those that one update accumulates."""
    return iteration_counts(optim_wrapper)[0] % accumulation_of(optim_wrapper) == 0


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
