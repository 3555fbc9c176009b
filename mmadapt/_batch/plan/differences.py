"""Which pieces give a recipe's result, and what differs under the others."""

from __future__ import annotations

from collections.abc import Sequence

from mmadapt._batch.probe.per_device import PADS
from mmadapt._batch.probe.traits import Traits
from mmadapt._core.global_batch import Target


def lockstep_helps(traits: Traits, target: Target, share: int, world_size: int) -> bool:
    """Whether the recipe's devices talk to each other, and pieces in lockstep can do the same."""
    if traits.unsplittable or traits.written_weights or share % target.batch_size:
        return False
    if share == target.batch_size:  # Ranks on the CPU have no SyncBatchNorm of their own.
        return traits.sync_norm and not traits.sync_norm_works and world_size > 1
    return traits.sync_norm or bool(traits.collectives)


def whole_share_serves(traits: Traits, target: Target, share: int, world_size: int) -> bool:
    """Whether one large piece does what SyncBatchNorm does, and changes nothing else."""
    return not _is_tied(traits) and not differences(traits, target, share, world_size, exact=False)


def _is_tied(traits: Traits) -> bool:
    """Whether something acts on each device's samples by themselves, or may come to."""
    is_per_device = traits.per_device not in ('', PADS)
    return bool(traits.per_batch or traits.histories or is_per_device or traits.has_idle_terms)


def exact_piece_size(traits: Traits, target: Target, share: int) -> int:
    whole = traits.sync_norm or traits.unsplittable or share % target.batch_size
    return share if whole else target.batch_size


def faithful_sizes(traits: Traits, target: Target, share: int, sizes: Sequence[int]) -> list[int]:
    """Those of ``sizes`` that give BatchNorm the recipe's samples, and keep the loss's scale."""
    needs_ranks = traits.sync_norm or traits.collectives or traits.built_for_ranks
    if needs_ranks or traits.unsplittable or traits.written_weights:
        return [size for size in sizes if size == share]
    enough = [size for size in sizes if size >= min(target.batch_size, share)]
    if share % target.batch_size == 0:
        enough = [size for size in enough if size % target.batch_size == 0]
    return enough if traits.loss == 'mean' and not _is_tied(traits) else enough[:1]


def smaller_is_harmless(traits: Traits) -> bool:
    tied = traits.batch_norm or traits.sync_norm or traits.collectives or traits.per_batch
    return (
        traits.loss in ('mean', 'sum')
        and not tied
        and not (traits.built_for_ranks or traits.written_weights or traits.histories)
        and not traits.unsplittable
        and not traits.per_device
    )


def loss_weight(traits: Traits, target: Target, piece_size: int) -> float:
    """What gives a summed loss the scale that it has on one of the recipe's devices."""
    return target.batch_size / piece_size if traits.loss == 'sum' else 1.0


def differences(
    traits: Traits, target: Target, piece_size: int, world_size: int, *, exact: bool
) -> list[str]:
    """How steps on pieces of this size differ from those of the recipe's devices.

    Unless ``exact``, it is no difference that a larger piece is padded and normalised as one.
    """
    size, total = target.batch_size, target.global_batch_size
    resized, whole = piece_size != size, piece_size * world_size == total
    regrouped = resized if exact else piece_size < size
    found = []
    if traits.batch_norm and regrouped:
        found.append(f'BatchNorm sees {piece_size} samples at a time, not {size}')
    if traits.sync_norm:
        seen = piece_size * (world_size if traits.sync_norm_works else 1)
        if seen != total:
            found.append(f'SyncBatchNorm sees {seen} samples at a time, not {total}')
    if traits.collectives and (resized or not whole):
        found.append(
            f'the model calls {", ".join(traits.collectives)} for {target.devices} devices, and '
            f'gets the answer for {world_size}'
        )
    if traits.built_for_ranks and target.devices != world_size:
        found.append(
            f'{", ".join(traits.built_for_ranks)} asked for the number of devices or for its rank '
            f'when it was built, among {world_size} and not {target.devices}'
        )
    if traits.written_weights and not whole:
        found.append(
            f'the forward pass changes {traits.written_weights}, here once in each micro-batch'
        )
    if traits.histories and resized:
        found.append(f'each device would keep its own {", ".join(traits.histories)}')
    if resized:
        at_a_time = f'{piece_size} samples at a time, not {size}'
        found += [f'{setting} counts in {at_a_time}' for setting in traits.per_batch]
        if traits.unsplittable:
            found.append(f'the step gets {at_a_time}, because {traits.unsplittable}')
        elif traits.loss == 'other':
            found.append(f'the loss depends on the batch size, and gets {at_a_time}')
        elif traits.per_device and regrouped:
            found.append(
                f'in the recipe {traits.per_device}, and here that is done for {at_a_time}'
            )
    return found
