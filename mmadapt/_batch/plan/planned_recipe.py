"""The config of a run under a plan, and the hooks that it has beside the user's."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmadapt._batch.adapt.rebuild import rescale_run
from mmadapt._batch.decision import Choice
from mmadapt._batch.options import Options
from mmadapt._core.recipe import hook_specs, nested_dicts
from mmadapt._core.rescale import Rescaled
from mmadapt._engine.config import class_names, lineage

# By name, as a config would have it: recovery is another feature.
_RECOVERY = 'OOMRecoveryHook'


def planned_recipe(runner: Runner, choice: Choice, options: Options) -> Rescaled:
    """The recipe at its global batch, with StepPlanHook and OOMRecoveryHook."""
    decision = choice.decision
    assert decision.recipe and decision.plan
    # Stretching a warmup for a smaller batch would keep a short run all warmup.
    scale = 1.0 if decision.limited_by == 'updates' else decision.scale
    recipe = rescale_run(
        runner,
        decision.batch_size,
        scale,
        decision.lr_factor,
        keeps_clock=True,
        rules=decision.rules,
    )
    config = recipe.config
    for path, spec in nested_dicts(config['optim_wrapper'], ('optim_wrapper',)):
        if 'accumulative_counts' in spec or ('optimizer' in spec and len(path) == 1):
            recipe.set((*path, 'accumulative_counts'), decision.recipe['accumulation'], default=1)
    if (config.get('auto_scale_lr') or {}).get('enable'):
        # The LR as it is written belongs to the recipe's batch, whatever this run's ranks hold.
        recipe.set(('auto_scale_lr', 'enable'), False)
    for name, value in choice.loader_options.items():
        recipe.set(('train_dataloader', name), value)

    added = [dict(type='mmadapt.StepPlanHook', **decision.plan)]
    own = [path for path, spec in hook_specs(config) if _RECOVERY in lineage('hook', spec)]
    if not own:
        added.append(_recovery_spec(decision.mode, options))
    elif decision.mode == 'exact':
        recipe.set((*own[0], 'remedy'), 'exact', default='auto')
    config['custom_hooks'] = [*(config.get('custom_hooks') or ()), *added]
    return recipe


def add_recovery(runner: Runner, mode: str, options: Options) -> Hook | None:
    """Register OOMRecoveryHook and return it, unless the run has one."""
    for hook in runner.hooks:
        if _RECOVERY in class_names(type(hook)):
            if mode == 'exact':
                hook.remedy = 'exact'
            return None
    hook = HOOKS.build(_recovery_spec(mode, options))
    runner.register_hook(hook)
    return hook


def _recovery_spec(mode: str, options: Options) -> dict[str, Any]:
    return dict(type=f'mmadapt.{_RECOVERY}', memory_limit=options.memory_limit, remedy=mode)
