"""What limits the batch size of a particular run, apart from the device's memory."""

from __future__ import annotations

import math
from collections.abc import Callable

from mmengine.dist import all_gather_object, get_world_size
from torch.utils.data import DataLoader

from mmadapt._batch.options import Options
from mmadapt._core import bounds
from mmadapt._core.bounds import Cap, Requirement
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size, loader_batch_sizes
from mmadapt._core.rescale import shortest_epoch
from mmadapt._engine.config import class_names, lineage
from mmadapt._engine.loader import index_sampler, is_endless, is_stream
from mmadapt._engine.view import RunnerView

# The attribute with the length of a queue that takes a whole global batch at a time.
_QUEUES = {
    'DenseCL': 'queue_len',
    'ITCHead': 'queue_size',
    'MoCo': 'queue_len',
    'SwAVHook': 'queue_length',
}


def epoch_shares(run: RunnerView) -> list[int]:
    """The samples that ranks have in an epoch, ascending. A stream may have no such number."""
    shares = sorted(set(all_gather_object(len(index_sampler(run.loader())))))
    if is_stream(run.loader()) and run.counts_iterations:
        # The loop needs no length, so a stream may claim any.
        return shares if shares[0] >= configured_batch_size(run.recipe) else []
    return shares


def trained_size(run: RunnerView, size: int) -> int:
    """The samples in a batch of this nominal size, which ends where the epoch does."""
    loader = run.loader()
    if is_endless(loader) or _drops_last(loader):
        return size
    return min([size, *epoch_shares(run)[-1:]])


def _drops_last(loader: DataLoader) -> bool:
    return bool(getattr(loader.batch_sampler, 'drop_last', False))


def base_size(run: RunnerView, options: Options) -> float:
    """The batch size of each rank at which k is 1."""
    if options.base_batch_size is None:
        return trained_size(run, configured_batch_size(run.recipe))
    return options.base_batch_size / (get_world_size() * run.accumulation)


def scale_at(run: RunnerView, options: Options, size: int) -> float:
    """k, for this batch size on each rank."""
    base, rule = base_size(run, options), run.runner.auto_scale_lr or {}
    size = trained_size(run, size)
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
            f"No size of micro-batch divides each rank's {share} samples, lies between "
            f'min_batch_size and max_batch_size{needs}.'
        )
    return sizes


def _sampler_requirements(loader: DataLoader) -> list[Requirement]:
    if counts := getattr(index_sampler(loader), 'num_per_source', None):
        return [bounds.multiple_of(sum(counts) // math.gcd(*counts), "the sampler's source_ratio")]
    return []


def size_limits(
    run: RunnerView, options: Options, added_accumulation: float = 1
) -> tuple[list[Cap], list[Requirement]]:
    """The bounds from the options, the data, the schedule and the model, alike on every rank."""
    recipe = run.recipe
    configured = configured_batch_size(recipe)
    base = base_size(run, options)
    loader = run.loader()
    shares, drop_last = epoch_shares(run), _drops_last(loader)

    caps = []
    if options.mode == 'safe':
        caps.append(Cap('configured', configured))
    if options.max_batch_size is not None:
        caps.append(Cap('max_batch_size', options.max_batch_size))
    if options.mode == 'full' and options.max_scale is not None:
        largest = math.floor(options.max_scale * base + 1e-9)
        if trained_size(run, configured) <= largest:
            largest = max(largest, configured)  # Its batches are smaller than its number.
        caps.append(Cap('max_scale', largest))
    if shares and drop_last and not is_endless(loader):
        caps.append(Cap('dataset', shares[0]))
    elif shares and options.mode == 'full':
        caps.append(Cap('dataset', max(shares[0], configured)))
    if run.counts_iterations:
        one_iteration = math.floor(run.runner.max_iters * base * added_accumulation)
        caps.append(Cap('schedule', max(one_iteration, configured)))
    if shares and (steps := shortest_epoch(recipe, lineage)) > 1:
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
        if shares:
            requirements.append(bounds.within_epoch(shares[-1], configured))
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
        for queue in filter(None, (getattr(part, _QUEUES[n], 0) for n in names & _QUEUES.keys())):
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
