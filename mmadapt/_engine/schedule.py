"""Rebuilding the LRs and the schedulers of a Runner, and keeping a resumed one's progress."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner

from mmadapt._engine import optim


def resumed_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The small part of a checkpoint that adapting a resumed run needs."""
    return {
        'meta': checkpoint.get('meta', {}),
        'has_optimizer': 'optimizer' in checkpoint,
        'param_schedulers': checkpoint.get('param_schedulers'),
    }


def adapt_schedule(
    runner: Runner, recipe: Mapping[str, Any], adapted: Any, checkpoint: Mapping[str, Any]
) -> None:
    resumed_settings = optim.group_settings(runner.optim_wrapper)
    optim.copy_settings(adapted, runner.optim_wrapper)
    if runner.param_schedulers is not None:
        runner.param_schedulers = runner.build_param_scheduler(recipe['param_scheduler'])
    if checkpoint.get('has_optimizer'):
        optim.set_group_settings(runner.optim_wrapper, resumed_settings)
    # Last, as in Runner.resume: a warmup that is at 0 has to put its own LR into the groups.
    states = optim.flat_schedulers(checkpoint.get('param_schedulers'))
    for scheduler, state in zip(optim.flat_schedulers(runner.param_schedulers), states):
        scheduler.load_state_dict(state)
