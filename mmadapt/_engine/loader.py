"""Replacing the training loader of a running Runner."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, runtime_checkable

from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.runner import Runner
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from mmadapt import _torch
from mmadapt._core.errors import AdaptError
from mmadapt._engine.config import class_names
from mmadapt._engine.view import RunnerView
from mmadapt._state.rng import preserve_rng


def install_train_loader(runner: Runner, loader: DataLoader) -> None:
    """Make the train loop read from ``loader``, before it has taken its first batch.

    The old loader's workers are stopped. ``loader`` needs a sampler of its own: stopping an
    iterator closes the generator inside an ``InfiniteSampler``.
    """
    loop = runner.train_loop
    stop_train_workers(runner)
    loop.dataloader = loader
    for hook in runner.hooks:
        if isinstance(hook, WatchesLoaders):
            hook.before_loader_starts(loader)
    if RunnerView(runner).counts_iterations:
        # Starting an iterator draws a seed, which the loop's constructor has already done once.
        with preserve_rng():
            loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)


def stop_train_workers(runner: Runner) -> None:
    """Stop the workers that an iteration-based loop starts in its constructor."""
    iterator = getattr(getattr(runner.train_loop, 'dataloader_iterator', None), '_iterator', None)
    _torch.stop_workers(iterator)


def is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def is_indexed(loader: Any) -> bool:
    """Whether each batch comes from one batch of indices, and from nothing else."""
    is_plain = getattr(type(loader), '__iter__', None) is DataLoader.__iter__
    return (is_plain or isinstance(loader, _torch.ReindexedLoader)) and not is_stream(loader)


@runtime_checkable
class WatchesLoaders(Protocol):
    """A hook that must see a new training loader before its workers start."""

    def before_loader_starts(self, loader: DataLoader) -> None: ...


@runtime_checkable
class SetsPrefetch(Protocol):
    """A hook that gives the training loader another queue, after the batch size is chosen."""

    def prefetch_factor(self, loader: DataLoader) -> int | None:
        """What it will use for a loader like this one."""


@runtime_checkable
class SavesLoading(Protocol):
    """A hook that makes samples cheaper, once training has begun."""

    def loading_share(self, runner: Runner) -> float:
        """What reading a sample will take over the whole run, as a share of what it takes now."""


def batch_size_of(loader: Any) -> int | None:
    """The batch sampler's, if it has one. Under a sampler of its own, the loader's is ``None``."""
    return getattr(getattr(loader, 'batch_sampler', None), 'batch_size', None)


def task_size(loader: DataLoader) -> int | None:
    """The samples that a worker makes at a time."""
    return vars(loader).get('part_size', loader.batch_size)


def workers_options(loader: DataLoader, workers: int) -> dict[str, Any]:
    """The arguments that give a loader like this one another number of workers."""
    if workers == loader.num_workers:
        return {}
    if not workers:
        return dict(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)
    return dict(num_workers=workers, **({} if loader.num_workers else dict(prefetch_factor=2)))


def final_prefetch_factor(loader: DataLoader, batch_size: int, hooks: Sequence[Any]) -> int:
    """The batches of this size that each worker will have ready, once hooks have had their say."""
    alike = copy.copy(loader)
    # A DataLoader refuses another size once it is built, and a copy must not own its workers.
    vars(alike).update(batch_size=loader.batch_size and batch_size, _iterator=None)
    factors = [
        hook.prefetch_factor(alike)
        for hook in hooks
        if loader.num_workers and isinstance(hook, SetsPrefetch) and callable(hook.prefetch_factor)
    ]
    return max(filter(None, factors), default=loader.prefetch_factor or 0)


def index_sampler(loader: DataLoader) -> Any:
    """The sampler of single indices. Under a batch sampler, ``loader.sampler`` is a dummy.

    For a stream it is a range as long as the stream claims to be, which is empty if it does not.
    """
    if is_stream(loader):
        with suppress(TypeError):
            return range(len(loader.dataset))  # type: ignore[arg-type]
        return range(0)
    return getattr(loader.batch_sampler, 'sampler', loader.sampler)


def rebuild_loader(runner: Runner, spec: Mapping[str, Any], old: DataLoader) -> DataLoader:
    """Build the loader that ``spec`` describes, over the data set that ``old`` already has."""
    if 'sampler' not in spec:  # A script has built it.
        return _copy_loader(old, spec)
    dataset = old.dataset
    if spec.get('num_batch_per_epoch') is not None:
        dataset = dataset._dataset  # type: ignore[attr-defined]
    spec = {**spec, 'dataset': _Uncopied(dataset)}
    seed = getattr(index_sampler(old), 'seed', None)
    if runner._randomness_cfg.get('diff_rank_seed') and seed is not None:
        # The sampler drew this seed at random, and must not draw another.
        spec['sampler'] = {**spec['sampler'], 'seed': seed}
    with preserve_rng():
        return runner.build_dataloader(spec, seed=runner.seed)


def _copy_loader(old: DataLoader, options: Mapping[str, Any]) -> DataLoader:
    """A loader like ``old``, with some of its constructor's arguments replaced."""
    batches: Any = copy.copy(old.batch_sampler)
    if type(batches) is not BatchSampler and batches.batch_size != options['batch_size']:
        raise AdaptError(
            f'{type(batches).__name__} is a built object, so it cannot be given a batch size of '
            f'{options["batch_size"]}. Build it with that size, or give the Runner a dict for it.'
        )
    batches.batch_size = options['batch_size']
    loader = copy.copy(old)
    # A DataLoader refuses these once it is built, and a copy must not own its workers.
    vars(loader).update(options, batch_sampler=batches, _iterator=None)
    vars(loader).update(batch_size=old.batch_size and batches.batch_size)
    # Any other sampler stays shared, since a hook of the script's may hold it.
    if type(sampler := index_sampler(old)) in (DefaultSampler, InfiniteSampler):
        batches.sampler = own = copy.copy(sampler)
        if isinstance(own, InfiniteSampler):
            own.indices = own._indices_of_rank()
        if old.sampler is sampler:
            vars(loader).update(sampler=own)
    return loader


class _Uncopied:
    """Carries an object through the ``deepcopy`` in ``Runner.build_dataloader``."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __deepcopy__(self, memo: dict) -> Any:
        return self._value


def is_endless(loader: DataLoader) -> bool:
    """Whether the sampler never stops, so that there is no last, smaller batch."""
    names = set(class_names(type(index_sampler(loader))))
    return bool(names & {'InfiniteSampler', 'MultiSourceSampler'})


class CollateWrapper:
    """A collate function whose caller ends up with exactly what ``collate`` returns."""

    def __init__(self, collate: Callable[[list], Any]) -> None:
        self.collate = collate


def collate_function(loader: Any) -> Any:
    """The function that decides how a loader's batches look, if it has one."""
    collate = getattr(loader, 'collate_fn', None)
    while isinstance(collate, (CollateWrapper, partial)):
        collate = collate.func if isinstance(collate, partial) else collate.collate
    return collate
