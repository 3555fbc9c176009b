"""Words that the parts of the hook share."""

from __future__ import annotations

from typing import Any

from mmengine.dist import get_rank, get_world_size
from mmengine.runner import Runner

from mmadapt._engine.datasets import describe_sample

_MOST_SAMPLES = 64


def place(runner: Runner) -> str:
    """The iteration that is under way."""
    rank = f' on rank {get_rank()}' if get_world_size() > 1 else ''
    return f'iteration {runner.iter + 1}{rank}'


def sample_index(key: Any) -> Any:
    """The frame cache adds the epoch to each index."""
    return getattr(key, 'sample', key)


def describe_batch(dataset: Any, keys: list[Any]) -> str:
    names = [describe_sample(dataset, sample_index(key)) for key in keys[:_MOST_SAMPLES]]
    more = f' and {len(keys) - len(names)} more' if len(keys) > len(names) else ''
    return f'The batch holds {", ".join(names)}{more}.'
