"""Which batch sizes a run may use, whatever the memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmadapt._core.errors import AdaptError

# With drop_last, a size that leaves more of each epoch unseen is not the same recipe.
_MOST_DROPPED = 0.1


@dataclass(frozen=True)
class Cap:
    """An upper bound. Its name is what ``limited_by`` reports."""

    name: str
    size: int


@dataclass(frozen=True)
class Requirement:
    """A condition on the size, and the words for it."""

    description: str
    holds: Callable[[int], bool]


def allowed_sizes(
    smallest: int, caps: Sequence[Cap], requirements: Sequence[Requirement]
) -> list[int]:
    """Every size from ``smallest`` to the lowest cap that meets all the requirements."""
    cap = lowest(caps)
    sizes = list(range(smallest, cap.size + 1))
    problem = f'min_batch_size is {smallest}, but {cap.name} allows at most {cap.size}'
    for requirement in requirements:
        if sizes:
            sizes = [size for size in sizes if requirement.holds(size)]
            problem = (
                f'no size from {smallest} to {cap.size} (the limit of {cap.name}) '
                f'{requirement.description}'
            )
    if not sizes:
        raise AdaptError(f'AutoBatchSizeHook has no batch size to try: {problem}.')
    return sizes


def lowest(caps: Sequence[Cap]) -> Cap:
    return min(caps, key=lambda cap: cap.size)


def multiple_of(factor: int, reason: str) -> Requirement:
    return Requirement(f'is a multiple of {factor} ({reason})', lambda size: size % factor == 0)


def within_epoch(samples: int, configured: int) -> Requirement:
    """Sizes beyond an epoch all give the same batches, and the configured one stands for them."""
    return Requirement(
        f'is at most the {samples} samples', lambda size: size <= samples or size == configured
    )


def sound_epoch_end(
    samples: int, drop_last: bool, configured: int, model_accepts: Callable[[int], bool]
) -> Requirement:
    """The samples left over at the end of an epoch are few, or make a batch that can run."""

    def holds(size: int) -> bool:
        left = samples % size
        if size == configured or left == 0:
            return True
        if drop_last:
            return left <= max(_MOST_DROPPED * samples, samples % configured)
        return left > 1 and model_accepts(left)

    if drop_last:
        return Requirement(f'drops few of the {samples} samples (drop_last)', holds)
    return Requirement(f'leaves a last batch of the {samples} samples that can run', holds)
