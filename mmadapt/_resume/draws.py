"""A rank's place in its random streams."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._engine.view import RunnerView
from mmadapt._state.rng import RngState


class Draws:
    """The generators, and the loaders whose persistent workers have drawn their one seed."""

    def __init__(self, runner: Runner) -> None:
        self._generators = RngState()
        self._seeded = [n for n, each in _loaders(runner).items() if each._iterator is not None]

    def to_plain(self) -> dict[str, Any]:
        return {**self._generators.to_plain(), 'seeded_loaders': self._seeded}


def spare_worker_seeds(runner: Runner, plain: Mapping[str, Any]) -> None:
    """Persistent workers start again after resuming, and must not draw a second seed for it."""
    for name, loader in _loaders(runner).items():
        if name in plain.get('seeded_loaders', ()) and loader._iterator is None:
            loader._iterator = _StartsOnReset()  # type: ignore[assignment]


class _StartsOnReset:
    """Stands in for running workers, so a hook that drops those still causes its draw."""

    def _reset(self, loader: DataLoader) -> None:
        with torch.random.fork_rng(devices=[]):
            loader._iterator = loader._get_iterator()


def warn_of_workers(runner: Runner, is_inside_epoch: bool) -> None:
    run = RunnerView(runner)
    loader = run.loader()
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return
    # Workers that are seeded anew for each epoch repeat their draws as the loop passes over it.
    is_seeded_by_chance = is_inside_epoch and loader.worker_init_fn is None
    if loader.persistent_workers or run.counts_iterations or is_seeded_by_chance:
        run.logger.info(
            "The random draws of the loader's workers cannot be restored. The samples come in the "
            "same order, but random augmentations may differ from the uninterrupted run's."
        )


def _loaders(runner: Runner) -> dict[str, DataLoader]:
    loops = dict(train=runner._train_loop, val=runner._val_loop)
    found = {name: getattr(loop, 'dataloader', None) for name, loop in loops.items()}
    return {name: each for name, each in found.items() if isinstance(each, DataLoader)}
