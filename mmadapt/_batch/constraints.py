"""What limits the batch size of a particular run, apart from the device's memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mmengine.dist import all_gather_object, get_world_size
from torch.utils.data import DataLoader

from mmadapt._batch.options import Options
from mmadapt._core import bounds
from mmadapt._core.bounds import Cap, Requirement
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size, loader_batch_sizes
from mmadapt._core.rescale import shortest_epoch
from mmadapt._engine.config import class_names, lineage
from mmadapt._engine.loader import index_sampler, is_endless
from mmadapt._engine.view import RunnerView
from mmadapt._memory import host

# Other processes use the host too, and its memory fails without a catchable error.
_HOST_SHARE = 0.8


def base_size(run: RunnerView, options: Options) -> float:
    """The batch size of each rank at which k is 1."""
    if options.base_batch_size is None:
        return configured_batch_size(run.recipe)
    return options.base_batch_size / (get_world_size() * run.accumulation)


def scale_at(run: RunnerView, options: Options, size: int) -> float:
    """k, for this batch size on each rank."""
    base, rule = base_size(run, options), run.runner.auto_scale_lr or {}
    if rule.get('enable'):
        # On the way to auto_scale_lr's base, mmengine scales the LR, and the lengths are as tuned.
        base = sorted([base, size, rule['base_batch_size'] / get_world_size()])[1]
    return size / base


def piece_sizes(run: RunnerView, options: Options, share: int) -> list[int]:
    """The sizes, ascending, into which a rank's ``share`` of the global batch can be cut."""
    requirements = [bounds.multiple_of(options.multiple_of, 'multiple_of')]
    requirements += [*_model_requirements(run), *_sampler_requirements(run.loader())]
    sizes = [
        size
        for size in range(options.min_batch_size, min(options.max_batch_size or share, share) + 1)
        if share % size == 0 and all(need.holds(size) for need in requirements)
    ]
    if not sizes:
        needs = ''.join(f', and {need.description}' for need in requirements)
        raise AdaptError(
            f"No size of piece divides each rank's {share} samples, lies between min_batch_size "
            f'and max_batch_size{needs}.'
        )
    return sizes


def _sampler_requirements(loader: DataLoader) -> list[Requirement]:
    if counts := getattr(index_sampler(loader), 'num_per_source', None):
        return [bounds.multiple_of(sum(counts) // math.gcd(*counts), "the sampler's source_ratio")]
    return []


def size_limits(run: RunnerView, options: Options) -> tuple[list[Cap], list[Requirement]]:
    """The bounds from the options, the data, the schedule and the model, alike on every rank."""
    recipe = run.recipe
    configured = configured_batch_size(recipe)
    base = base_size(run, options)
    loader = run.loader()
    shares = sorted(set(all_gather_object(len(index_sampler(loader)))))
    drop_last = bool(getattr(loader.batch_sampler, 'drop_last', False))

    caps = []
    if options.mode == 'safe':
        caps.append(Cap('configured', configured))
    if options.max_batch_size is not None:
        caps.append(Cap('max_batch_size', options.max_batch_size))
    if options.mode == 'full' and options.max_scale is not None:
        caps.append(Cap('max_scale', math.floor(options.max_scale * base + 1e-9)))
    if options.mode == 'full' or drop_last:
        caps.append(Cap('dataset', shares[0]))
    if run.counts_iterations:
        caps.append(Cap('schedule', max(math.floor(run.runner.max_iters * base), configured)))
    if (steps := shortest_epoch(recipe, lineage)) > 1:
        largest = shares[0] // steps if drop_last else (shares[0] - 1) // (steps - 1)
        caps.append(Cap('schedule', max(largest, configured)))

    model_needs = _model_requirements(run)
    requirements = [bounds.multiple_of(options.multiple_of, 'multiple_of'), *model_needs]
    requirements += _sampler_requirements(loader)

    def model_accepts(size: int) -> bool:
        return all(need.holds(size) for need in model_needs)

    if not is_endless(loader):
        requirements += [
            bounds.sound_epoch_end(share, drop_last, configured, model_accepts) for share in shares
        ]
    for place, other in enumerate(run.train_loaders[1:], start=1):
        requirements.append(_other_loader_requirement(recipe, place, other))
    return caps, requirements


def _model_requirements(run: RunnerView) -> list[Requirement]:
    world = get_world_size()
    found: dict[str, Callable[[int], bool]] = {}
    for part in (*run.bare_model.modules(), *run.runner.hooks):
        names = set(class_names(type(part)))
        if 'SubBatchNorm3D' in names:
            splits = part.num_splits
            found[f'is a multiple of {splits} (num_splits)'] = _multiple(splits)
        if names & {'MoCo', 'DenseCL', 'SwAVHook'}:
            queue = part.queue_length if 'SwAVHook' in names else part.queue_len
            found[f'divides the queue of {queue} keys between {world} ranks'] = _divisor(
                queue, world
            )
        if step := getattr(part, 'im2col_step', None):  # mmcv's deformable operators
            found[f'is at most, or a multiple of, {step} (im2col_step)'] = _multiple(step, step)
    return [Requirement(description, holds) for description, holds in found.items()]


def _multiple(factor: int, or_at_most: int = 0) -> Callable[[int], bool]:
    return lambda size: size <= or_at_most or size % factor == 0


def _divisor(total: int, world: int) -> Callable[[int], bool]:
    return lambda size: total % (size * world) == 0


def _other_loader_requirement(recipe: dict, place: int, loader: DataLoader) -> Requirement:
    share = min(all_gather_object(len(index_sampler(loader))))
    configured = configured_batch_size(recipe)

    def holds(size: int) -> bool:
        other = loader_batch_sizes(recipe, size)[place]
        return size == configured or (other <= share and share % other != 1)

    return Requirement(f'suits the {share} samples of other_loaders', holds)


def batches_in_flight(loader: DataLoader) -> int:
    """The batches that wait in shared memory: prefetched, in use, and just used."""
    return loader.num_workers * (loader.prefetch_factor or 0) + 2 if loader.num_workers else 0


def shorter_queue(loader: DataLoader, room: float) -> tuple[dict[str, Any], float]:
    """The options that keep a share ``room`` of the batches in flight, and the share they keep."""
    before = batches_in_flight(loader)
    if room >= 1 or not before:
        return {}, 1.0
    workers = min(loader.num_workers, math.floor(room * before) - 2)
    if workers < 1:
        return dict(num_workers=0, persistent_workers=False, prefetch_factor=None), 0.0
    return dict(num_workers=workers, prefetch_factor=1), (workers + 2) / before


def host_bytes_per_sample(loader: DataLoader, sample_bytes: float) -> float:
    """Host memory that the loader holds for each sample of the batch size, beside the step's."""
    copies = batches_in_flight(loader) * (2 if loader.pin_memory else 1) + loader.num_workers
    return copies * sample_bytes


def host_caps(
    loaders: Sequence[DataLoader], sample_bytes: Sequence[tuple[float, float]], configured: int
) -> list[Cap]:
    """Bounds from the batches that this rank's workers prefetch.

    Args:
        loaders: The training loaders, at their configured sizes.
        sample_bytes: For each, a sample's bytes in tensors and in all.
        configured: The first loader's configured size, in whose units the bounds are.
    """
    if sys.platform != 'linux':
        return []
    shared = total = 0.0
    for loader, (in_tensors, in_all) in zip(loaders, sample_bytes):
        weight = getattr(loader.batch_sampler, 'batch_size', configured) / configured
        shared += weight * batches_in_flight(loader) * in_tensors
        total += weight * (host_bytes_per_sample(loader, in_all) + 2 * in_all)
    share = _HOST_SHARE / host.ranks_on_host()
    caps = [Cap('host_memory', int(share * host.free_bytes() / total))] if total else []
    if shared:
        caps.append(Cap('shared_memory', int(share * host.free_shared_bytes() / shared)))
    return caps
