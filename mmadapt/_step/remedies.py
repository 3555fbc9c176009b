"""The ways for a training step to take less memory and give the same bits.

Where remedies are nested, only the strongest acts, whichever of them is outside.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import Remedy
from mmadapt._engine.patch import Patch
from mmadapt._memory.devices import has_own_memory
from mmadapt._memory.oom import RemedyError, is_out_of_memory
from mmadapt._step.offload import Offloading
from mmadapt._step.recompute import Recomputation
from mmadapt._step.saved import load

# The strength of the remedy in force in this thread, and its recomputation.
_in_force: ContextVar[tuple[float, Recomputation | None]] = ContextVar('remedy', default=(0, None))
_offloading: ContextVar[Offloading | None] = ContextVar('offloading', default=None)
_may_recompute = ContextVar('may recompute', default=True)
# Marks an error that came after the backward pass had left the blocks that are not recomputed.
_RECOMPUTING_IS_SPENT = '_mmadapt_recomputing_is_spent'


class _ExactRemedy:
    @property
    def strength(self) -> float:
        """Higher for a remedy that takes less of the device's memory."""
        raise NotImplementedError

    def _start(self, model: nn.Module, stack: ExitStack) -> Recomputation | None:
        raise NotImplementedError

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        outer_strength, outer = _in_force.get()
        with ExitStack() as stack:
            recomputation = None
            if self.strength > outer_strength:
                if outer is not None:
                    stack.enter_context(Patch(outer, 'is_suspended', True))
                recomputation = self._start(model, stack)
                stack.callback(_in_force.reset, _in_force.set((self.strength, recomputation)))
            try:
                yield
            except RuntimeError as error:
                if recomputation is not None and recomputation.is_spent:
                    setattr(error, _RECOMPUTING_IS_SPENT, True)
                if 'saved tensor hooks' not in str(error):  # torch.func refuses them
                    raise
                raise RemedyError(f'This model cannot run with {self}: {error}') from error


@dataclass(frozen=True)
class Recompute(_ExactRemedy):
    """Computes the activations of the first ``percent`` of the layers again in backward."""

    percent: int = 100

    def __str__(self) -> str:
        return f'recompute {self.percent}%'

    @property
    def strength(self) -> float:
        return self.percent / 100

    def _start(self, model: nn.Module, stack: ExitStack) -> Recomputation:
        recomputation = Recomputation(_device_of(model))
        stack.enter_context(recomputation.watching(model, self.percent / 100))
        return recomputation


@dataclass(frozen=True)
class RecomputeAndOffload(_ExactRemedy):
    """Recomputes all blocks and offloads what is left, which is far less to move than it all."""

    strength = 2

    def __str__(self) -> str:
        return 'recompute and offload'

    def _start(self, model: nn.Module, stack: ExitStack) -> Recomputation:
        recomputation = Recomputation(_device_of(model), _start_offloading(model, stack).keep)
        stack.enter_context(recomputation.watching(model, 1))
        return recomputation


@dataclass(frozen=True)
class Offload(_ExactRemedy):
    """Keeps saved tensors in host memory if the device has its own, and else in a file."""

    strength = 3

    def __str__(self) -> str:
        return 'offload'

    def _start(self, model: nn.Module, stack: ExitStack) -> None:
        stack.push(_stop_overlap_after_oom)
        _start_offloading(model, stack)


def _stop_overlap_after_oom(kind: Any, error: BaseException | None, trace: Any) -> None:
    """No remedy is stronger, so the next attempt gives up speed before it gives up the result."""
    if error is not None and is_out_of_memory(error):
        Offloading.may_overlap = False


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def _start_offloading(model: nn.Module, stack: ExitStack) -> Offloading:
    offloading = Offloading(_device_of(model))
    stack.enter_context(offloading.watching())
    stack.callback(_offloading.reset, _offloading.set(offloading))
    return offloading


@contextmanager
def without_recomputing() -> Iterator[None]:
    """For pieces in lockstep: a block that one of them repeated would wait for all the others."""
    token = _may_recompute.set(False)
    try:
        yield
    finally:
        _may_recompute.reset(token)


def remedy_of_this_thread() -> Callable[[], AbstractContextManager[Any]]:
    """Makes the context in which another thread's saved tensors are offloaded with this one's."""
    offloading = _offloading.get()
    return partial(saved_tensors_hooks, offloading.keep, load) if offloading else nullcontext


def _ladder(device: torch.device) -> list[_ExactRemedy]:
    if not _may_recompute.get():
        return [Offload()]
    # Across PCIe, moving an activation costs more than computing it. Into the page cache, less.
    both = [RecomputeAndOffload()] if has_own_memory(device) else []
    return [Recompute(30), Recompute(60), Recompute(100), *both, Offload()]


def exact_remedies(device: torch.device) -> list[tuple[Remedy, ...]]:
    """The sets of remedies to try, from the cheapest in time to the one with least memory."""
    return [(remedy,) for remedy in _ladder(device)]


def stronger_remedies(device: torch.device) -> list[tuple[Remedy, ...]]:
    """Those of ``exact_remedies`` that would add to what is in force here."""
    strength, _ = _in_force.get()
    return [(remedy,) for remedy in _ladder(device) if remedy.strength > strength]


def may_help(remedies: tuple[Remedy, ...], error: BaseException | None) -> bool:
    """Whether they could have saved any memory at the moment at which a step met ``error``."""
    only_recompute = all(isinstance(each, Recompute) for each in remedies)
    return not (only_recompute and hasattr(error, _RECOMPUTING_IS_SPENT))


def parse_remedy(text: str) -> Remedy:
    """The remedy whose ``str()`` is ``text``, in any case and spacing."""
    words = ' '.join(text.lower().split()) if isinstance(text, str) else ''
    for remedy in (Offload(), RecomputeAndOffload()):
        if words == str(remedy):
            return remedy
    match = re.fullmatch(r'recompute(?: ?([0-9]{1,3}) ?%)?', words)
    if match and 1 <= (percent := int(match[1] or 100)) <= 100:
        return Recompute(percent)
    raise AdaptError(
        f"{text!r} is not a remedy. Give 'offload', 'recompute and offload', or 'recompute' with "
        "a share from 1% to 100%, as in 'recompute 50%'."
    )
