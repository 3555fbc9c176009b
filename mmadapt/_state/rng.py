"""Saving and restoring every random number generator that training draws from."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class RngState:
    """The state of Python's, NumPy's and torch's generators, as of construction."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        # Only the current device: asking for the others would create a context on each.
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)

    def to_plain(self) -> dict[str, Any]:
        """For a checkpoint: only tensors and plain values, which torch's safe loading accepts."""
        name, keys, *rest = self._numpy
        numpy = (name, np.asarray(keys).tolist(), *rest)
        return {'python': self._python, 'numpy': numpy, 'torch': self._torch, 'cuda': self._cuda}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> RngState:
        state = cls()
        state._python, state._numpy = plain['python'], plain['numpy']
        # Runner.resume has moved every tensor to the model's device.
        state._torch = plain['torch'].cpu()
        if plain['cuda'] is not None and state._cuda is not None:
            state._cuda = plain['cuda'].cpu()
        return state


@contextmanager
def preserve_rng() -> Iterator[None]:
    """Leave the generators as they were found."""
    state = RngState()
    try:
        yield
    finally:
        state.restore()
