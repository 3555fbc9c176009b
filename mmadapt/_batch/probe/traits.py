"""Finding out, by running it, in what ways a model's step depends on how its batch is divided."""

from __future__ import annotations

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from mmengine.dist import get_dist_info
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch import nn

from mmadapt._batch.probe.losses import Losses, Terms, above_floors, turn_off_dropout
from mmadapt._batch.probe.per_device import BatchOf, find_per_device
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._state.backup import ModuleBackup
from mmadapt._state.rng import preserve_rng
from mmadapt._state.tensors import checksums, has_checksum
from mmadapt._step.virtual_ranks.loader import as_rank
from mmadapt._step.virtual_ranks.sync_norm import is_synced, is_synced_here, training_norms
from mmadapt._step.virtual_ranks.watch import ASKS_FOR_RANKS, RankWatch, built_for_the_ranks

# A term of the loss is a sum if a batch of each sample twice makes it this much larger.
_SUMMED_GROWTH = 1.6


@dataclass
class Traits:
    """What ties a model's samples together.

    Attributes:
        batch_norm: Whether a plain BatchNorm takes statistics from the batch.
        sync_norm: Whether the recipe has a SyncBatchNorm that does.
        sync_norm_works: Whether that is still one here.
        unsplittable: Why the step cannot run in pieces, if it cannot.
        shared_normalizers: Whether it calls mmdet's ``reduce_mean``.
        divides_by_normalizers: Whether every term of the loss is a sum over one of those.
        collectives: The other functions through which it deals with the ranks.
        built_for_ranks: The classes in it that asked for their number as they were built.
        loss_counts_ranks: Whether it multiplies its loss by their number, as mmyolo's heads do.
        histories: Lists that grow at each step.
        written_weights: A trained parameter that every forward pass moves further, if any.
        per_batch: Settings that count something in each device's batch.
        loss: How the loss follows the batch size: ``'mean'``, ``'sum'`` or ``'other'``.
        has_idle_terms: Whether a term of the loss is zero, so that nothing is known of it.
        per_device: What else it does to each device's batch as a whole, if anything.
    """

    batch_norm: bool = False
    sync_norm: bool = False
    sync_norm_works: bool = False
    unsplittable: str = ''
    shared_normalizers: bool = False
    divides_by_normalizers: bool = False
    collectives: list[str] = field(default_factory=list)
    built_for_ranks: list[str] = field(default_factory=list)
    loss_counts_ranks: bool = False
    histories: list[str] = field(default_factory=list)
    written_weights: str = ''
    per_batch: list[str] = field(default_factory=list)
    loss: str = 'other'
    has_idle_terms: bool = False
    per_device: str = 'each device may normalise its own loss (there was no memory to check)'


def examine(
    traits: Traits,
    model: nn.Module,
    optim_wrapper: Any,
    batch_of: BatchOf,
    size: int,
    sync_bn: bool,
    only_growth: bool = False,
) -> None:
    """Fill in ``traits`` from a few forward passes. They change the model, so use a sandbox.

    Args:
        traits: If memory runs out, what was not found stays at its cautious default.
        model: The bare model, in training mode.
        optim_wrapper: A spare one.
        batch_of: Over ``2 * size`` samples.
        size: The smallest batch that the model can train on.
        sync_bn: Whether the config converts every BatchNorm once it has several ranks.
        only_growth: Whether to stop once it is known how the loss follows the batch size.
    """
    norms = training_norms(model)
    synced = [is_synced(norm, sync_bn) for norm in norms]
    traits.batch_norm, traits.sync_norm = not all(synced), any(synced)
    traits.sync_norm_works = any(map(is_synced_here, norms))
    traits.built_for_ranks = built_for_the_ranks(model)
    if isinstance(optim_wrapper, OptimWrapperDict) or not isinstance(optim_wrapper, OptimWrapper):
        traits.unsplittable = f'its optimizers are in a {type(optim_wrapper).__name__}'
    if traits.unsplittable:
        return
    turn_off_dropout(model)
    losses = Losses(model, optim_wrapper, batch_of)
    first, second = range(size), range(size, 2 * size)
    weights = {n: p for n, p in model.named_parameters() if p.requires_grad and has_checksum(p)}
    sums = checksums([*weights.values()])
    called: set[str] = set()
    with RankWatch(model, called.add).watching():
        once = losses(first)
    traits.shared_normalizers = 'reduce_mean' in called
    traits.collectives = sorted(called - {'reduce_mean'})
    if losses.calls != {'update_params': 1}:
        traits.unsplittable = 'its train_step does not leave the update to update_params'
        return
    lengths = _list_lengths(model)
    is_written = (checksums([*weights.values()]) != sums).tolist()
    written = {name: weights[name].detach().clone() for name in compress(weights, is_written)}
    again = losses(first)
    # Clamping or normalising them again changes nothing.
    moved = (n for n, was in written.items() if not torch.allclose(weights[n], was, 1e-6, 1e-8))
    traits.written_weights = next(moved, '')
    traits.histories = [
        name for name, n in _list_lengths(model).items() if n > lengths.get(name, n)
    ]
    if ASKS_FOR_RANKS & called and _counts_ranks(losses, first, once, again):
        traits.loss_counts_ranks = True
        traits.collectives = sorted({*traits.collectives} - ASKS_FOR_RANKS)
    if traits.collectives:
        traits.per_device = 'each device may normalise its own loss'
    # A queue of gathered keys may not take batches of two sizes in turn. The run has no need to.
    with suppress(AssertionError, RuntimeError) if traits.collectives else nullcontext():
        _find_growth(traits, losses, first, once, again)
        if only_growth:
            return
        for norm in norms:
            norm.eval()
        if _remembers_samples(model, losses, first, second):
            traits.per_device = 'each device keeps state of its own'
        else:
            traits.per_device = find_per_device(
                model, optim_wrapper, batch_of, size, traits.shared_normalizers
            )


def _counts_ranks(losses: Losses, positions: range, once: Terms, again: Terms) -> bool:
    """Whether the loss is twice as large when mmengine reports twice the ranks."""
    rank, world_size = get_dist_info()
    try:
        with as_rank(rank, 2 * world_size):
            among_more = losses(positions)
    except (AssertionError, AttributeError, RuntimeError, ValueError):
        return False  # It went on to talk to those ranks.
    return _how_loss_grows(once, again, among_more) == 'sum'


def _how_loss_grows(once: Terms, again: Terms, doubled: Terms) -> str:
    """Each sample twice leaves a mean as it is, and BatchNorm's statistics too."""
    if '' not in once or not once['']:
        return 'other'
    total = (once[''] + again['']) / 2
    tolerance = 0.02 + 3 * abs((once[''] - again['']) / total)
    growth = doubled[''] / total
    weighty = [name for name in once.keys() & doubled.keys() if abs(once[name] / total) > 0.01]
    summed = [doubled[name] / once[name] > _SUMMED_GROWTH for name in weighty]
    if all(summed) and abs(growth / 2 - 1) <= tolerance:
        return 'sum'
    return 'mean' if not any(summed) and abs(growth - 1) <= tolerance else 'other'


def _doubled_above_floors(
    losses: Losses, positions: range, once: Terms, normalizer_scale: float = 1.0
) -> Terms:
    """What each sample twice would make of the terms ``once``, if no divisor were at a floor."""
    try:
        with above_floors(len(positions)):
            single = losses(positions)
        with above_floors(2 * len(positions), normalizer_scale):
            double = losses([*positions, *positions])
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        single = double = {}  # It has some other use for a total.
    return {
        name: value * double.get(name, math.nan) / (single.get(name) or math.nan)
        for name, value in once.items()
    }


def _find_growth(traits: Traits, losses: Losses, first: range, once: Terms, again: Terms) -> None:
    loss = _how_loss_grows(once, again, losses([*first, *first]))
    if loss != 'mean':
        loss = _how_loss_grows(once, again, _doubled_above_floors(losses, first, once))
    traits.loss, traits.has_idle_terms = loss, not all(once.values())
    if loss == 'mean' and traits.shared_normalizers:
        held = _doubled_above_floors(losses, first, once, normalizer_scale=0.5)
        traits.divides_by_normalizers = _how_loss_grows(once, again, held) == 'sum' and all(
            value and held[name] / value > _SUMMED_GROWTH for name, value in once.items()
        )


def _remembers_samples(model: nn.Module, losses: Losses, first: range, second: range) -> bool:
    """Whether a step's loss depends on the samples of the step before."""
    backup, found = ModuleBackup(model, on_host=True), []
    for earlier in (first, second):
        with preserve_rng():
            losses(earlier)
        with preserve_rng():
            found.append(losses(first).get('', 0.0))
        backup.try_to_restore()
    return abs(found[0] - found[1]) > 1e-4 * abs(found[0])


def _list_lengths(model: nn.Module) -> dict[str, int]:
    return {
        f'{path}.{name}'.lstrip('.'): len(items)
        for path, module in model.named_modules()
        for name, items in vars(module).items()
        if type(items) is list
    }
