"""Taking part in a run while its Runner is built, which is before any hook is called."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner

from mmadapt._batch.work_folder import dump_config
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import copy_tree, scheduler_specs, type_name
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView


@functools.cache
def join_runners_with(hook_class: Any) -> None:
    """Replace the last thing that ``Runner.__init__`` calls. Other Runners are left as they are."""
    stock = Runner.dump_config

    def dump(runner: Runner) -> None:
        hooks = RunnerView(runner).hooks(hook_class)
        if not (hooks and runner.cfg.get('train_cfg')):
            return stock(runner)
        _allow_late_schedulers(runner, fits_them=hooks[0].fits_schedule)
        return dump_config(runner)

    Runner.dump_config = dump


def _allow_late_schedulers(runner: Runner, fits_them: bool) -> None:
    """mmengine cannot build a scheduler that begins after the run, and has no end of its own."""

    def build(schedulers: Any) -> Any:
        patch.undo()
        config = {'param_scheduler': copy_tree(schedulers)}
        for _, spec in scheduler_specs(config):
            if not isinstance(spec, dict) or 'end' in spec:
                continue
            unit = 'max_epochs' if spec.get('by_epoch', True) else 'max_iters'
            if spec.get('begin', 0) >= (length := getattr(runner, unit)) and spec.get('begin'):
                if not fits_them:
                    raise AdaptError(_never_begins(spec, unit, length))
                spec['end'] = 2 * spec['begin']  # It is built again once it is fitted.
        return runner.build_param_scheduler(config['param_scheduler'])

    patch = Patch(runner, 'build_param_scheduler', build)


def _never_begins(spec: Mapping[str, Any], unit: str, length: int) -> str:
    return (
        f'{type_name(spec)} in param_scheduler has begin={spec["begin"]}, but the run has '
        f"{unit}={length}. Edit the schedule, or use mode='finetune', which fits an inherited "
        'schedule to the run.'
    )
