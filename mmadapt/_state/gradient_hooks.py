"""The hooks on parameters' gradients, which a forward pass may add or remove."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

from mmadapt import _torch


class GradientHooks:
    """Those of some parameters, as of construction. Usually there are none."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = parameters
        self.saved = {id(hooks): (hooks, dict(hooks)) for hooks in self._in_use()}

    def _in_use(self) -> list[dict]:
        found = [*map(_torch.gradient_hooks_of, self._parameters)]
        return [*compress(found, found)]

    def restore(self) -> None:
        for hooks in self._in_use():
            hooks.clear()
        for hooks, saved in self.saved.values():
            hooks.update(saved)
