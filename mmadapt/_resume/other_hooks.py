"""What the hooks of mmengine and the toolboxes forget when a run resumes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.runner import Runner, get_priority

from mmadapt._engine.config import class_names
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._state.rng import preserve_rng

# The attributes that a hook gathers during a run. Other hooks have none, or restore their own.
_STATE = {
    'EarlyStoppingHook': ('wait_count', 'best_score'),
    'SwAVHook': ('queue',),
    'SyncBuffersHook': ('called_in_train',),
    'YOLOv5ParamSchedulerHook': ('_warmup_end',),
}
# These change the model or the loader at the start of some epoch, and do nothing else.
_SWITCHES = frozenset(
    ('PipelineSwitchHook', 'RTMOModeSwitchHook', 'YOLOXModeSwitchHook', 'YOLOXPoseModeSwitchHook')
)


def hook_states(runner: Runner) -> dict[str, Any]:
    return {key: _plain(getattr(hook, name)) for key, hook, name in _attributes(runner)}


def restore_hook_states(runner: Runner, states: Mapping[str, Any]) -> None:
    for key, hook, name in _attributes(runner):
        if key in states:
            setattr(hook, name, states[key])


def repeat_switches(runner: Runner) -> None:
    """Show the mode switches the start of each epoch that the checkpoint has behind it."""
    switches = [hook for hook in runner.hooks if _SWITCHES & set(class_names(type(hook)))]
    if not switches:
        return
    with preserve_rng():
        for epoch in range(runner.epoch):
            with Patch(runner.train_loop, '_epoch', epoch):
                for hook in switches:
                    hook.before_train_epoch(runner)


def count_before_saving(runner: Runner, caller: Hook) -> None:
    """``save_best`` saves as validation ends, so early stopping must have seen it by then.

    Only hooks before ``caller`` move, since the Runner is going through its list.
    """
    run = RunnerView(runner)
    savers = [hook for hook in run.hooks(CheckpointHook) if hook.save_best]
    for hook in run.hooks(EarlyStoppingHook) if savers else ():
        hooks = runner.hooks
        if hooks.index(savers[0]) < hooks.index(hook) < hooks.index(caller):
            hooks.remove(hook)
            hooks.insert(hooks.index(savers[0]), hook)
            hook.priority = get_priority(savers[0].priority)


def _attributes(runner: Runner) -> Iterator[tuple[str, Hook, str]]:
    for kind, names in _STATE.items():
        hooks = [hook for hook in runner.hooks if kind in class_names(type(hook))]
        for number, hook in enumerate(hooks):
            # A best score means nothing once the config monitors something else.
            about = (getattr(hook, each) for each in ('monitor', 'rule') if hasattr(hook, each))
            prefix = '.'.join(map(str, (kind, number, *about)))
            yield from ((f'{prefix}.{name}', hook, name) for name in names if hasattr(hook, name))


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.ndim:
        return value.detach().cpu()
    return value.item() if hasattr(value, 'item') else value
