"""Finding the sample that a batch fails on, and putting another in its place."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._engine.datasets import describe_sample
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._faults.errors import Stop
from mmadapt._faults.loading import torch_workers
from mmadapt._faults.loading.reader import Indices, Patience, WorkerLost, reindexed, start_again
from mmadapt._faults.report import sample_index
from mmadapt._recovery.report import warn
from mmadapt._state.rng import preserve_rng

LIST_NAME = 'bad_samples.jsonl'


def find_culprit(loader: DataLoader, keys: list[Any], patience: Patience) -> tuple[Any, str] | None:
    """The first of these samples that fails twice when it is read alone, and how it fails."""
    while keys and (failure := _first_failure(loader, keys, patience)):
        position = failure[0]
        if again := _first_failure(loader, [keys[position]], patience):
            return keys[position], again[1]
        keys = keys[position + 1 :]
    return None


def _first_failure(loader: DataLoader, keys: list, patience: Patience) -> tuple[int, str] | None:
    indices = Indices([[key] for key in keys], patience.watchdog)
    # One worker with no queue is always at the sample that was drawn last.
    options = dict(num_workers=min(loader.num_workers, 1), prefetch_factor=1, pin_memory=False)
    with preserve_rng():
        iterator = start_again(reindexed(loader, indices, collate_fn=len, **options))
        try:
            for position in range(len(keys)):
                try:
                    patience.wait(iterator, partial(next, iterator))
                except WorkerLost as lost:
                    return len(indices.pending) - 1, f'its worker {lost}'
                except Exception as error:
                    # A worker's error has its traceback as its text.
                    last = str(error).strip().rpartition('\n')[2]
                    return (
                        position,
                        last if loader.num_workers else f'{type(error).__name__}: {last}',
                    )
        finally:
            torch_workers.kill_workers(iterator)
    return None


class BadSamples:
    """The unreadable samples of one data set. All ranks and starts count them in one file.

    Args:
        most: How many may be replaced. None in validation, where none ever is.
    """

    def __init__(self, runner: Runner, dataset: Any, most: int | None) -> None:
        self._runner, self._dataset, self._most = runner, dataset, most
        self._known: set[Any] = set()

    def add(self, key: Any, problem: str) -> None:
        """Replace this sample from now on, or raise a Stop."""
        name = describe_sample(self._dataset, sample_index(key))
        if self._most is None:
            raise Stop(f'Validation cannot read {name}: {problem}. Mend it or take it out.')
        path = Path(self._runner.work_dir, LIST_NAME)
        listed = set(_names_in(path))
        if len(listed | {name}) > self._most:
            raise Stop(
                f'Training cannot read {name}: {problem}. Mend it, or give FaultToleranceHook a '
                f'max_bad_samples above {max(self._most, len(listed))} to have it replaced.'
            )
        if name not in listed:
            with path.open('a', encoding='utf-8') as file:
                file.write(json.dumps(dict(sample=name, error=problem)) + '\n')
        self._known.add(sample_index(key))
        warn(self._runner, f'Replacing {name}, which cannot be read: {problem}. See {path}.')

    def amend(self, batch: Any) -> Any:
        """A sample of the same batch stands in, so that a batch sampler's grouping holds."""
        if not self._known or self._known.isdisjoint(map(sample_index, batch)):
            return batch
        candidates = chain(batch, self._following(batch[0]))
        good = next((key for key in candidates if sample_index(key) not in self._known), None)
        if good is None:
            raise Stop('No readable sample is left to stand in for the others.')
        return [good if sample_index(key) in self._known else key for key in batch]

    def _following(self, key: Any) -> Iterator[Any]:
        size = len(self._dataset)
        for step in range(1, size):
            index = (sample_index(key) + step) % size
            yield key._replace(sample=index) if isinstance(key, SampleKey) else index


def _names_in(path: Path) -> Iterator[str]:
    for line in path.read_text(encoding='utf-8').splitlines() if path.exists() else ():
        try:
            yield json.loads(line)['sample']
        except ValueError:  # A kill has cut the line short.
            continue
