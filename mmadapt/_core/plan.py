"""How a step is run: its samples, its pieces, and the memory remedies in force."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol


class Remedy(Protocol):
    """A way for a step to take less memory and give the same result.

    A remedy is a hashable value, and ``str()`` of it is what the log calls it.
    """

    def applied(self, model: Any) -> AbstractContextManager[Any]:
        """A context for forward and backward passes of the bare model. It leaves no trace."""


@dataclass(frozen=True)
class StepPlan:
    """The default is the plain step.

    Attributes:
        global_batch_size: The samples of one iteration, over all ranks. ``None`` leaves that to
            the loader.
        piece_size: The most samples in one forward pass.
        remedies: What is in force during each piece.
        split_first: Preprocess each piece by itself, and keep backups in host memory.
        backups_on_host: Keep backups in host memory, whatever ``split_first`` says.
    """

    global_batch_size: int | None = None
    piece_size: float = math.inf
    remedies: tuple[Remedy, ...] = ()
    split_first: bool = False
    backups_on_host: bool = False

    @property
    def splits(self) -> bool:
        return self.piece_size < math.inf or self.split_first

    def pieces(self, count: int) -> list[range]:
        """The samples of each piece, for a rank's batch of ``count``."""
        return even_ranges(count, self.piece_size)

    @contextmanager
    def remedies_applied(self, model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for remedy in self.remedies:
                stack.enter_context(remedy.applied(model))
            yield


WHOLE = StepPlan()


def even_ranges(count: int, size: float) -> list[range]:
    """Cut ``count`` samples into the fewest runs of at most ``size``, the longer ones first."""
    pieces = max(1, math.ceil(count / size))
    short, longer = divmod(count, pieces)
    ends = [piece * short + min(piece, longer) for piece in range(pieces + 1)]
    return [range(start, stop) for start, stop in zip(ends, ends[1:])]
