"""A resumed run keeps its global batch, or stops."""

from __future__ import annotations

from mmengine.dist import get_world_size
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._resume.edits import NEW_RUN
from mmadapt._resume.record import Record


def check_against_plan(loaded: Record, present: Record) -> None:
    if problem := _against_plan(loaded, present):
        raise AdaptError(
            f'The checkpoint {problem}, so a run at a global batch of {present.planned_batch_size} '
            f'cannot continue it. Resume it as it was started, or {NEW_RUN}.'
        )


def check_global_batch(runner: Runner, loaded: Record, present: Record, resized: bool) -> None:
    """Raise an AdaptError if it has changed, unless the user has ``resized`` it."""
    then, now = loaded.global_batch_size, present.global_batch_size
    if then is None or now is None or then == now:
        return
    if resized:
        runner.logger.warning(
            f'The global batch goes from {then} to {now}. LRs and lengths in iterations are not '
            'rescaled for that.'
        )
        return
    share, rest = divmod(then, get_world_size() * (present.accumulation or 1))
    way = f'Resume on {loaded.world_size} ranks' if rest else f'Set the batch size to {share}'
    raise AdaptError(
        f'The checkpoint trained on a global batch of {then} with {loaded.world_size} ranks, and '
        f'this run would take {now} with {present.world_size}. {way}, or {NEW_RUN}.'
    )


def _against_plan(loaded: Record, present: Record) -> str:
    """A plan is there to keep the batch, so it wants proof that the checkpoint had the same."""
    if then := loaded.planned_batch_size:
        return '' if then == present.planned_batch_size else f'trained on a global batch of {then}'
    if then := loaded.global_batch_size:
        return '' if then == present.global_batch_size else f'took {then} samples for an update'
    if present.epoch_length is None:
        return 'does not say what global batch it trained on'
    done, epochs = loaded.meta.get('iter'), loaded.meta.get('epoch', 0)
    is_same = done == epochs * present.epoch_length
    return '' if is_same else f'took {done} iterations for {epochs} epochs'


def share_of(batch_size: int, world_size: int | None) -> int:
    """What each rank takes here of ``batch_size`` on each of ``world_size`` ranks."""
    world = get_world_size()
    global_batch = batch_size * (world_size or world)
    if global_batch % world:
        raise AdaptError(
            f'The checkpoint trained on a global batch of {global_batch} ({batch_size} on each of '
            f'{world_size} ranks), which {world} ranks cannot share equally. Resume on a number '
            f'of ranks that divides {global_batch}, or {NEW_RUN}.'
        )
    return global_batch // world
