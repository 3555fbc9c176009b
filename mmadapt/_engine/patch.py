"""Replacing an attribute, or a model's parameters, for a while."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mmadapt import _torch

_ABSENT = object()


class Patch:
    """Sets an attribute from construction until ``undo()``, or the end of a ``with`` block.

    An instance's own ``__setattr__`` is passed by: that of ``nn.Module`` is slow, and would
    register what it is given.
    """

    def __init__(self, target: Any, name: str, value: Any) -> None:
        self._target, self._name = target, name
        is_property = hasattr(_class_attribute(target, name), '__set__')
        self._replaced = getattr(target, name) if is_property else vars(target).get(name, _ABSENT)
        self._set(value)
        self._active = True

    def _set(self, value: Any) -> None:
        if isinstance(self._target, type):
            setattr(self._target, self._name, value)
        else:
            object.__setattr__(self._target, self._name, value)

    def undo(self) -> None:
        if not self._active:
            return
        self._active = False
        if self._replaced is not _ABSENT:
            self._set(self._replaced)
        elif isinstance(self._target, type):
            delattr(self._target, self._name)
        else:
            vars(self._target).pop(self._name, None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.undo()


def _class_attribute(target: Any, name: str) -> Any:
    return next((vars(cls)[name] for cls in type(target).__mro__ if name in vars(cls)), None)


@contextmanager
def stand_in_parameters(
    model: nn.Module, parameters: Iterable[nn.Parameter]
) -> Iterator[dict[nn.Parameter, nn.Parameter]]:
    """Swap each parameter for a twin over the same memory, on which DDP has no hook.

    DDP's hooks fire even when its forward is bypassed, and would count any backward pass towards
    its buckets, ``static_graph`` and ``find_unused_parameters``. Yields the twin of each.
    """
    twins = {each: nn.Parameter(each.detach(), each.requires_grad) for each in parameters}
    for parameter, twin in twins.items():
        vars(twin).update(vars(parameter))
    slots = [
        (owned, name, parameter)
        for owned in (vars(module)[_torch.PARAMETERS] for module in model.modules())
        for name, parameter in owned.items()
        if parameter in twins
    ]
    try:
        for owned, name, parameter in slots:
            owned[name] = twins[parameter]
        yield twins
    finally:
        for owned, name, parameter in slots:
            owned[name] = parameter
