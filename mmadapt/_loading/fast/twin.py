"""The base of the fast transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object

# The fast version of each stock class, by the name of the stock class and of its package.
TWINS: dict[str, type[Twin]] = {}


class Twin(_Stock):
    """Mixed into a stock transform's class, to replace its costly methods.

    An instance shares its attributes with the stock transform, which stays in the pipeline. So a
    hook that changes an option is obeyed, and there is only one cache. Whatever a twin inherits
    from stock must be able to take deferred values.

    Attributes:
        relies_on: What it imitates besides the stock class, as ``module:name``.
    """

    relies_on: ClassVar[tuple[str, ...]] = ()

    def accepts(self, results: dict) -> bool:
        """Whether it can take this sample, with its present options. If not, stock does."""
        return True


def twin_of(*names: str) -> Callable[[type[Twin]], type[Twin]]:
    def register(twin: type[Twin]) -> type[Twin]:
        TWINS.update(dict.fromkeys(names, twin))
        return twin

    return register
