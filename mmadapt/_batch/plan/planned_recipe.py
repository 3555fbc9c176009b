"""The config of a run under a plan."""

from __future__ import annotations

from mmengine.runner import Runner

from mmadapt._batch.adapt.rebuild import rescale_run
from mmadapt._batch.decision import Choice
from mmadapt._batch.options import Options
from mmadapt._batch.plan.run_length import fit_to_run
from mmadapt._core.recipe import hook_specs, nested_dicts
from mmadapt._core.rescale import Rescaled
from mmadapt._engine.config import resolve
from mmadapt._faults.hook import is_fault_tolerance
from mmadapt._recovery.hook import OOMRecoveryHook


def planned_recipe(runner: Runner, choice: Choice, options: Options) -> Rescaled:
    """The recipe at its global batch, with StepPlanHook and the hooks that keep it alive."""
    decision = choice.decision
    assert decision.recipe and decision.plan
    # Stretching a warmup for a smaller batch would keep a short run all warmup.
    is_fitted = decision.mode == 'finetune'
    scale = 1.0 if is_fitted or decision.limited_by == 'updates' else decision.scale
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
    for name, value in choice.val_loader_options.items():
        recipe.set(('val_dataloader', name), value)
    if is_fitted:
        fit_to_run(runner, recipe)

    added = [dict(type='mmadapt.StepPlanHook', **decision.plan)]
    classes = {path: resolve('hook', spec) for path, spec in hook_specs(config)}
    own = [p for p, cls in classes.items() if OOMRecoveryHook in getattr(cls, '__mro__', ())]
    if not own:
        recovery = dict(memory_limit=options.memory_limit, remedy=options.remedy)
        added.append(dict(type='mmadapt.OOMRecoveryHook', **recovery))
    elif decision.mode == 'exact':
        recipe.set((*own[0], 'remedy'), 'exact', default='auto')
    if not any(is_fault_tolerance(spec) for _, spec in hook_specs(config)):
        added.append(dict(type='mmadapt.FaultToleranceHook'))
    if choice.feeding.adds_fast_pipeline:
        added.append(dict(type='mmadapt.FastPipelineHook'))
    config['custom_hooks'] = [*(config.get('custom_hooks') or ()), *added]
    return recipe
