"""Taking the decision of a resumed run from its checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmengine.dist import get_world_size
from mmengine.runner import Runner

from mmadapt._batch.decision import Decision
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size, parse_dumped_config, setting_of
from mmadapt._core.rescale import Rescaled
from mmadapt._core.scaling import LR_EXPONENTS, lr_factor
from mmadapt._engine.adapt import rescale_run
from mmadapt._engine.config import read_recipe


def follow_decision(runner: Runner, decision: Decision) -> tuple[Decision, Rescaled]:
    """Repeat the checkpoint's decision, with the same global batch."""
    world, global_batch = get_world_size(), decision.batch_size * decision.world_size
    if global_batch % world:
        raise AdaptError(
            f'The checkpoint trained on a global batch of {global_batch} ({decision.batch_size} on '
            f'each of {decision.world_size} ranks), which {world} ranks cannot share equally. '
            f'Resume on a number of ranks that divides {global_batch}, or start a new run with '
            'load_from.'
        )
    decision = replace(decision, batch_size=global_batch // world, world_size=world)
    runner.logger.info(
        f'AutoBatchSizeHook resumes at batch size {decision.batch_size}, as the checkpoint decided.'
    )
    if _is_adapted(read_recipe(runner.cfg), decision):
        return decision, rescale_run(runner, decision.batch_size, 1.0, 1.0)
    return decision, rescale_run(runner, decision.batch_size, decision.scale, decision.lr_factor)


def _is_adapted(recipe: Mapping[str, Any], decision: Decision) -> bool:
    """Whether the run resumes from adapted_config.py, or from the config that it dumped."""
    votes = 0
    for change in decision.changes:
        value = setting_of(recipe, change['setting'], change['old'])
        votes += (value == change['new']) - (value == change['old'])
    return votes > 0


def follow_plain_checkpoint(
    runner: Runner, config_text: str, mode: str
) -> tuple[Decision, Rescaled]:
    """Go on at the batch size of a checkpoint that was made without the hook."""
    configured = size = configured_batch_size(read_recipe(runner.cfg))
    saved = parse_dumped_config(config_text)
    with suppress(KeyError, AttributeError):
        size = configured_batch_size(saved)
    runner.logger.info(
        f'The checkpoint was made without AutoBatchSizeHook, so the run resumes at its own batch '
        f'size of {size}, with no probe.'
    )
    rescaled = rescale_run(runner, size, 1.0, 1.0)
    if size != configured:
        # It may have come from adapted_config.py, and then all its lengths were rescaled.
        scale = size / configured
        for lr_scaling in LR_EXPONENTS:
            candidate = rescale_run(runner, size, scale, lr_factor(scale, lr_scaling))
            if all(setting_of(saved, c.setting) == c.new for c in candidate.changes):
                rescaled = candidate
                break
        else:
            runner.logger.warning(
                f'The config has batch size {configured}, and its other settings are left as '
                f'they are. Check that its lengths in iterations are meant for {size}.'
            )
    scaler = rescaled.scaler
    decision = Decision(
        mode, configured, size, scaler.scale, scaler.lr_factor, None, 'checkpoint', get_world_size()
    )
    return decision, rescaled
