"""Finding out whether a model's loss on one batch is that of two devices with half of it each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from mmadapt._batch.probe.losses import Losses
from mmadapt._batch.probe.prepared import preprocessed_once
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._step.virtual_ranks.normalizers import SharedNormalizers

# Makes a batch of the samples at these positions in one list.
BatchOf = Callable[[Sequence[int]], Any]

PADS = 'each device pads its own batch'
_NORMALISES = 'each device normalises its own loss'
_DRAWS = 'each device may normalise its own loss (random sampling hides whether it does)'


def find_per_device(
    model: nn.Module, optim_wrapper: Any, batch_of: BatchOf, size: int, shares: bool
) -> str:
    """Pieces may be merged only where two devices have been shown to add up to one batch.

    Returns what is done to each device's batch as a whole, if anything. ``shares`` says whether the
    model calls ``reduce_mean``.
    """
    first, second = range(size), range(size, 2 * size)
    # Each half twice, since kernels for another batch size round otherwise, and AMP magnifies that.
    devices = [*first, *first], [*second, *second]
    losses = Losses(model, optim_wrapper, batch_of)
    found = _compare_with_devices(model, losses, shares, [*first, *second], devices)
    if found not in (PADS, _DRAWS):
        return found
    # That may be the preprocessor's doing, and hide what the loss does.
    both = batch_of([*devices[0], *devices[1]])
    try:
        with preprocessed_once(model, both, 4 * size, stacked=False) as part_of:
            losses = Losses(model, optim_wrapper, part_of)
            halves = range(2 * size), range(2 * size, 4 * size)
            beyond = _compare_with_devices(model, losses, shares, range(size, 3 * size), halves)
    except Exception as error:  # The run itself has no need of these passes.
        if is_out_of_memory(error):
            raise
        return 'each device may normalise its own loss (its batch cannot be cut to check)'
    return beyond or (PADS if found == PADS else '')


def _compare_with_devices(
    model: nn.Module, losses: Losses, shares: bool, samples: Any, devices: Sequence[Any]
) -> str:
    """Compare one batch with two devices that have half of it each, while BatchNorm is frozen."""
    shared = SharedNormalizers(model)
    if shares:
        for half in devices:
            with shared.collecting(len(half)):
                losses(half)
        shared.reduce()

    def as_device() -> AbstractContextManager[None]:
        return shared.supplying(len(samples)) if shares else nullcontext()

    halves, shapes = [], set()
    for half in devices:
        with as_device():
            halves.append(losses(half))
        shapes.add(losses.input_shape)
    if len(shapes) > 1:
        return PADS
    whole, again = (losses(samples) for _ in range(2))
    # Term by term, since a large one that is a plain mean would hide the others.
    names = whole.keys() & again.keys() & halves[0].keys() & halves[1].keys()

    def differs(name: str, expected: float) -> bool:
        return abs(whole[name] - expected) > 1e-4 * abs(expected) + 1e-6 * abs(whole[''])

    if any(differs(name, again[name]) for name in names):
        return _DRAWS
    if any(differs(name, sum(half[name] for half in halves) / 2) for name in names):
        return _NORMALISES
    # At the first weights every box has much the same loss, so any mean of those has that value.
    return _NORMALISES if _gradients_differ(model, losses, samples, devices, as_device) else ''


def _gradients_differ(
    model: nn.Module,
    losses: Losses,
    samples: Any,
    devices: Sequence[Any],
    as_device: Callable[[], AbstractContextManager[None]],
) -> bool:
    trained = [each for each in model.parameters() if each.requires_grad]

    def norms() -> torch.Tensor:
        gradients = (each.grad for each in trained)
        return torch.tensor([0.0 if each is None else float(each.norm()) for each in gradients])

    model.zero_grad()
    try:
        losses.add_gradients(samples, 1.0)
        whole = norms()
        for half in devices:
            with as_device():
                losses.add_gradients(half, -0.5)
        return bool((norms() > 1e-2 * whole + 1e-4 * whole.norm()).any())
    except Exception as error:
        # Without the memory for this, no larger piece fits either.
        return not is_out_of_memory(error)
    finally:
        model.zero_grad()
