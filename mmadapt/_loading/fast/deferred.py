"""Values that stand in for stock's between fast transforms. No other code ever sees one."""

from __future__ import annotations

import copy
import pickle
from typing import Any


class Deferred:
    """It never changes, so copies of a sample may share it."""

    # It is no ABC, whose isinstance is slow enough to show in a classification pipeline.
    def settle(self) -> Any:
        """A new value, as the stock transforms would have made it."""
        raise NotImplementedError

    def __deepcopy__(self, memo: dict) -> Any:
        return self

    def __reduce__(self) -> tuple:
        return copy.copy, (self.settle(),)


class Pickled(Deferred):
    """Raw annotations, whose polygons ``deepcopy`` would visit number by number."""

    def __init__(self, value: Any) -> None:
        self._data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def settle(self) -> Any:
        return pickle.loads(self._data)


def settle(results: Any, *keys: str) -> Any:
    """Put real values under these keys of a sample, or under all."""
    if isinstance(results, dict):
        for key in keys or list(results):
            value = results.get(key)
            if isinstance(value, Deferred):
                results[key] = value.settle()
            elif key == 'mix_results' and isinstance(value, list):
                for other in value:
                    settle(other)
    return results
