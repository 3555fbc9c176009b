"""Random draws that do not depend on the order in which the devices' batches run.

Each draw is seeded by the step and by the line that asks for it. A random function that is missing
here can only make the two sides differ, and never makes them agree.
"""

from __future__ import annotations

import functools
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

_SHAPED = ('rand', 'randn', 'rand_like', 'randn_like', 'randint_like')
_DROPOUTS = ('dropout', 'dropout1d', 'dropout2d', 'dropout3d')
_FUNCTIONS = (
    (torch, (*_SHAPED, 'randint', 'randperm', 'multinomial', 'bernoulli', 'normal')),
    (torch.Tensor, ('uniform_', 'normal_', 'bernoulli_', 'random_', 'multinomial')),
    (functional, (*_DROPOUTS, 'scaled_dot_product_attention')),
    (np.random, ('rand', 'random', 'randint', 'uniform', 'beta', 'choice', 'permutation')),
    (random, ('random', 'randint', 'uniform', 'choice', 'sample', 'shuffle')),
)


class Draws:
    """Replaces the random functions, for the rest of the process.

    Args:
        alike: Give all samples of a batch the same draw, and shuffle and drop nothing. A larger
            batch then draws for each sample what a smaller one does.

    Attributes:
        step: The present step. Outside of the steps it is ``None``, and the draws are left alone.
    """

    def __init__(self, alike: bool) -> None:
        self.step: int | None = None
        self._alike = alike
        for owner, names in _FUNCTIONS:
            for name in names:
                setattr(owner, name, self._seeded(owner, name))

    def _seeded(self, owner: Any, name: str) -> Callable[..., Any]:
        function = getattr(owner, name)
        seed = {np.random: np.random.seed, random: random.seed}.get(
            owner, torch.default_generator.manual_seed
        )

        @functools.wraps(function)
        def draw(*args: Any, **kwargs: Any) -> Any:
            if self.step is None:
                return function(*args, **kwargs)
            if self._alike and name in _DROPOUTS:
                return args[0].clone()
            caller = sys._getframe(1)
            seed(zlib.crc32(f'{self.step} {caller.f_code.co_name} {caller.f_lineno}'.encode()))
            result = function(*args, **kwargs)
            if not self._alike:
                return result
            if name == 'randperm':
                return result.sort().values
            if name == 'permutation':
                return np.sort(result)
            if owner is torch and name in _SHAPED and result.ndim and result.numel():
                return self._first_row_for_all(name, result, caller.f_lineno)
            return result

        return draw

    def _first_row_for_all(self, name: str, result: torch.Tensor, line: int) -> torch.Tensor:
        if name.startswith('randn'):  # torch fills a large tensor in another order
            row = np.random.default_rng([self.step or 0, line]).normal(size=result.shape[1:])
            return result.copy_(torch.as_tensor(row))
        return result.copy_(result[0].clone())
