"""Wrapping the next call of a model's step, in an order that does not depend on the hooks'."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

from mmadapt._engine.patch import Patch

# Takes the step that it wraps, and then that step's own arguments.
Wrapper = Callable[..., Any]


class Layer(enum.IntEnum):
    """From the model outwards."""

    LOCKSTEP = enum.auto()  # runs all pieces at once, so that a retry repeats them all
    RETRY = enum.auto()  # called for each piece, or once for all that run in lockstep
    PIECES = enum.auto()  # called with the loader's batch
    STOP = enum.auto()  # sees a failure once the other layers have put their state back


class _NextCall:
    def __init__(self, model: Any, name: str) -> None:
        self.wrappers: dict[Layer, Wrapper] = {}
        self._method = getattr(model, name)
        self._patch = Patch(model, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._patch.undo()
        step: Any = self._method
        for layer in sorted(self.wrappers):
            inner, step = step, partial(self.wrappers[layer], step)
            step.__wrapped__ = inner  # Recovery looks at which step the model has.
        return step(*args, **kwargs)


def wrap_next_call(model: Any, name: str, layer: Layer, wrapper: Wrapper) -> None:
    """Wrap one call only, so that the model is as it was for probes, copies and checkpoints."""
    pending = vars(model).get(name)
    if not isinstance(pending, _NextCall):
        pending = _NextCall(model, name)
    pending.wrappers[layer] = wrapper
