"""Replacing the training loader of a running Runner."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from mmadapt._engine.rng import preserve_rng


def install_train_loader(runner: Any, loader: DataLoader) -> None:
    """Make the train loop read from ``loader``, before it has taken its first batch.

    The old loader's workers are stopped. ``loader`` needs a sampler of its own: stopping an
    iterator closes the generator inside an ``InfiniteSampler``.
    """
    loop = runner.train_loop
    stop_train_workers(runner)
    loop.dataloader = loader
    if hasattr(loop, 'dataloader_iterator'):
        # Starting an iterator draws a seed, which the loop's constructor has already done once.
        with preserve_rng():
            loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)


def stop_train_workers(runner: Any) -> None:
    """Stop the workers that an iteration-based loop starts in its constructor."""
    iterator = getattr(getattr(runner.train_loop, 'dataloader_iterator', None), '_iterator', None)
    if hasattr(iterator, '_shutdown_workers'):
        iterator._shutdown_workers()  # type: ignore[union-attr]
