"""Taking the decision of a resumed run from its checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmengine.dist import get_world_size
from mmengine.runner import Runner

from mmadapt._batch.adapt.rebuild import rescale_run
from mmadapt._batch.decision import Decision, units_of
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size, setting_of
from mmadapt._core.rescale import Rescaled
from mmadapt._core.scaling import LR_EXPONENTS, lr_factor
from mmadapt._engine.config import read_recipe
from mmadapt._engine.view import RunnerView
from mmadapt._resume.edits import MARK_KEY, NEW_RUN, SCHEDULE, find_edits
from mmadapt._resume.global_batch import share_of
from mmadapt._resume.hook import review
from mmadapt._resume.record import DECISION_KEY, Record


def earlier_decision(run: RunnerView, record: Record, *, is_off: bool) -> Decision | None:
    """The checkpoint's own decision, or that behind the adapted config which it trained."""
    if DECISION_KEY in record.meta:
        return Decision.from_plain(record.meta[DECISION_KEY])
    mark = record.config.get(MARK_KEY)
    if not mark or (is_off and units_of(run.recipe.get(MARK_KEY)) == units_of(mark)):
        return None
    decision = Decision.from_mark(mark)
    if decision.plan is None:  # The config may have been trained on other ranks than it was made.
        decision.batch_size = configured_batch_size(record.config)
        decision.world_size = record.world_size or get_world_size()
    return decision


def is_adapted(recipe: Mapping[str, Any], decision: Decision) -> bool:
    """Whether the config is the one that the decision made, or else the one it was made from."""
    units = units_of(recipe.get(MARK_KEY))
    if units == units_of(decision.to_mark()):
        return True
    if units != decision.source:
        problem = "This config is the adapted_config.py of another run than the checkpoint's."
        if not units:
            problem = "The checkpoint's run started from an adapted_config.py, and this is not one."
        raise AdaptError(
            f"{problem} Resume from the config that the checkpoint's run started from, or from "
            'the adapted_config.py in its work directory.'
        )
    return decision.version == 1 and _is_adapted_by_first_release(recipe, decision)


def _is_adapted_by_first_release(recipe: Mapping[str, Any], decision: Decision) -> bool:
    """mmadapt 0.1.0 marked no config. One of its own has none of the values that it replaced."""
    values = [(setting_of(recipe, c['setting'], c['old']), c) for c in decision.changes]
    replaced = [change['setting'] for value, change in values if value == change['new']]
    return bool(replaced) and not any(
        # Taking the hook out of the list has moved those after it.
        value == change['old'] and setting_of(recipe, change['setting']) is not None
        for value, change in values
    )


def follow_decision(runner: Runner, earlier: Decision, adapted: bool) -> tuple[Decision, Rescaled]:
    """Repeat the checkpoint's decision, with the same global batch."""
    recipe = read_recipe(runner.cfg)
    size = share_of(earlier.batch_size, earlier.world_size)
    written = configured_batch_size(recipe)
    expected = earlier.configured_batch_size
    if adapted:
        expected = (recipe.get(MARK_KEY) or {}).get('batch_size', earlier.batch_size)
    if written != expected and not (adapted and written == size):
        raise AdaptError(
            f'The config has batch size {written}, and had {expected} when the checkpoint was '
            f'saved. A resumed run keeps its global batch, at {size} on each rank here, and '
            f"rescales the config by itself. Restore {expected}, resume from the run's "
            f'adapted_config.py, or {NEW_RUN}.'
        )
    decision = replace(earlier, batch_size=size, world_size=get_world_size())
    runner.logger.info(
        f'AutoBatchSizeHook resumes at batch size {size}, as the checkpoint decided.'
    )
    resized = _of_batch_size(written, earlier.batch_size)
    if adapted:
        return follow_adapted(runner, decision, size, resized)
    rescaled = rescale_run(runner, size, decision.scale, decision.lr_factor, rules=decision.rules)
    review(runner, rescaled, [*earlier.changes, *resized])
    return replace(decision, changes=[]), rescaled


def follow_adapted(
    runner: Runner, decision: Decision, size: int, resized: Sequence[Mapping[str, Any]]
) -> tuple[Decision, Rescaled]:
    """Train the decision's own config, and drop the changes that edits to it have overruled."""
    rescaled = rescale_run(runner, size, 1.0, 1.0)
    review(runner, rescaled, resized)
    config = rescaled.config
    kept = [c for c in decision.changes if setting_of(config, c['setting'], c['new']) == c['new']]
    return replace(decision, changes=kept), rescaled


def follow_plain_checkpoint(runner: Runner, record: Record, mode: str) -> tuple[Decision, Rescaled]:
    """Go on at the batch size of a checkpoint that was made without the hook."""
    configured = trained = configured_batch_size(read_recipe(runner.cfg))
    saved = record.config
    with suppress(KeyError, AttributeError):
        trained = configured_batch_size(saved)
    size = share_of(trained, record.world_size)
    runner.logger.info(
        f'The checkpoint was made without AutoBatchSizeHook, so the run resumes at its own batch '
        f'size of {size}, with no probe.'
    )
    rescaled = rescale_run(runner, size, 1.0, 1.0)
    if configured not in (trained, size) and _schedule_differs(saved, rescaled):
        rescaled = _as_first_release_adapted(runner, saved, size, trained / configured)
    scaler = rescaled.scaler
    decision = Decision(
        mode, configured, size, scaler.scale, scaler.lr_factor, None, 'checkpoint', get_world_size()
    )
    review(runner, rescaled, _of_batch_size(configured, trained))
    return decision, rescaled


def check_plan_continues(decision: Decision, rescaled: Rescaled) -> None:
    """A checkpoint that was made without the hook trained the config as it is written."""
    assert decision.plan
    sections = (*SCHEDULE, 'auto_scale_lr')
    if changed := [change.setting for change in rescaled.changes if change.path[0] in sections]:
        raise AdaptError(
            f'The checkpoint was made without AutoBatchSizeHook, so a run at a global batch of '
            f'{decision.plan["global_batch_size"]} cannot continue it: that changes '
            f'{", ".join(changed)}. Resume it as it was started, or {NEW_RUN}.'
        )


def _of_batch_size(written: int, trained: int) -> list[dict[str, Any]]:
    """The size of each rank is the hook's doing, and no edit of the user's."""
    return [
        {'setting': f'train_dataloader.{key}', 'old': written, 'new': trained}
        for key in ('batch_size', 'sampler.batch_size', 'batch_sampler.batch_size')
    ]


def _schedule_differs(saved: Mapping[str, Any], rescaled: Rescaled) -> bool:
    return any(edit.path[0] in SCHEDULE for edit in find_edits(saved, rescaled.config))


def _as_first_release_adapted(
    runner: Runner, saved: Mapping[str, Any], size: int, scale: float
) -> Rescaled:
    """The run may have trained an unmarked adapted_config.py. Then one rescaling gives it whole."""
    for lr_scaling in LR_EXPONENTS:
        rescaled = rescale_run(runner, size, scale, lr_factor(scale, lr_scaling))
        if not _schedule_differs(saved, rescaled):
            return rescaled
    raise AdaptError(
        f'The checkpoint trained at batch size {configured_batch_size(saved)}, and this config has '
        'another, with another schedule. It is not clear which size that schedule is '
        f"for. Resume from the checkpoint's own config and edit that, or {NEW_RUN}."
    )
