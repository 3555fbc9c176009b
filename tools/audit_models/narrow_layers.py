"""Narrowing a convolutional network whose widths are written into its code."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

_WIDTHS = (
    'in_channels',
    'out_channels',
    'in_features',
    'out_features',
    'num_features',
    'num_channels',
)


def narrowed(width: int, divisor: int) -> int:
    """Colours, classes and box coordinates are few, and stay."""
    return width // divisor if width >= 16 and width % divisor == 0 else width


def narrow_layers(divisor: int) -> None:
    """For the rest of the process, build every layer narrower than it is asked for."""
    for kind in (_ConvNd, _NormBase, nn.Linear, nn.GroupNorm):
        kind.__init__ = _narrowing(kind.__init__, divisor)


def _narrowing(construct: Any, divisor: int) -> Any:
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def narrow(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        widths = {name: narrowed(given[name], divisor) for name in _WIDTHS if name in given}
        given.update(widths)
        for name in {'groups', 'num_groups'} & given.keys():
            given[name] = math.gcd(given[name], *widths.values())
        construct(*call.args, **call.kwargs)

    return narrow
