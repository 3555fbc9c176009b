"""A learning rate of exactly 0 that other schedulers can still scale.

mmengine's schedulers compose by each multiplying the current LR. A factor applied while a warmup
holds the LR at 0 would be lost: a ``ConstantLR(factor=0.5)`` would never halve the LR, and would
still double it when it ends. Schedulers cannot see each other, so the value carries the record.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def _on_both(operation: Callable[[float, float], float]) -> Callable[[MutedLR, Any], Any]:
    def method(self: MutedLR, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        return MutedLR(operation(float(self), float(other)), operation(self.unmuted, float(other)))

    return method


class MutedLR(float):
    """A float whose ``unmuted`` twin goes through the same scaling and shifting."""

    unmuted: float

    def __new__(cls, value: float, unmuted: float) -> MutedLR:
        self = super().__new__(cls, value)
        self.unmuted = unmuted
        return self

    __add__ = __radd__ = _on_both(operator.add)
    __mul__ = __rmul__ = _on_both(operator.mul)
    __sub__ = _on_both(operator.sub)
    __truediv__ = _on_both(operator.truediv)

    def __deepcopy__(self, memo: dict) -> MutedLR:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Checkpoints must open without this class. A NumPy scalar needs nothing that mmengine's
        # checkpoints do not need already, whereas weights_only loading refuses a call to float.
        return np.float64(self).__reduce__()
