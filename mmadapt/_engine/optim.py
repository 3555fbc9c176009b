"""Building optimizers from a config beside a Runner's own, and moving settings between them."""

from __future__ import annotations

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmadapt._core.recipe import FROM_CONFIG, copy_tree, refuse
from mmadapt._engine.patch import Patch


def wrappers_of(optim_wrapper: Any) -> list[Any]:
    if isinstance(optim_wrapper, OptimWrapperDict):
        return list(optim_wrapper.values())
    return [optim_wrapper]


def groups_of(optim_wrapper: Any) -> list[dict[str, Any]]:
    """Every param group, with the extra one from which mmengine logs the base LR."""
    return [group for wrapper in wrappers_of(optim_wrapper) for group in wrapper.param_groups]


def flat_schedulers(schedulers: Any) -> list[Any]:
    """Schedulers or their saved states in one list, also where each optimizer has its own."""
    if isinstance(schedulers, Mapping):
        return [item for name in sorted(schedulers) for item in schedulers[name]]
    return schedulers or []


def accumulation_of(optim_wrapper: Any) -> int:
    return max(wrapper._accumulative_counts for wrapper in wrappers_of(optim_wrapper))


def build_optimizers(runner: Runner, recipe: Mapping[str, Any]) -> Any:
    """The wrapper that ``Runner.train`` would build from ``recipe``, before any scheduler."""
    with (
        Patch(runner, 'param_schedulers', None),
        Patch(runner, '_train_dataloader', recipe['train_dataloader']),
        # Optimizer constructors log a line per parameter, and the user has seen those.
        Patch(runner.logger, 'disabled', True),
    ):
        optim_wrapper = runner.build_optim_wrapper(copy_tree(recipe['optim_wrapper']))
        runner.scale_lr(optim_wrapper, recipe.get('auto_scale_lr'))
    return optim_wrapper


def copy_optimizers(optim_wrapper: Any, stand_ins: Mapping[Any, Any]) -> Any:
    """A wrapper like this one with no state, over the same parameters or their ``stand_ins``."""
    wrappers = wrappers_of(optim_wrapper)
    optimizers = [wrapper.optimizer for wrapper in wrappers]
    shared = [getattr(wrapper, 'message_hub', None) for wrapper in wrappers]
    shared += [p for each in optimizers for group in each.param_groups for p in group['params']]
    copies = {id(each): each for each in shared} | {id(p): twin for p, twin in stand_ins.items()}
    copies |= {id(each.state): defaultdict(dict) for each in optimizers}
    for part in (*optimizers, *wrappers, optim_wrapper):
        # An optimizer's own deepcopy would leave out the attributes that a subclass adds.
        if id(part) not in copies:
            copies[id(part)] = _copy_without_patches(part, copies)
    return copies[id(optim_wrapper)]


def _copy_without_patches(part: Any, copies: dict[int, Any]) -> Any:
    """A scheduler puts a ``step`` on the instance that counts, and then steps the original."""
    kind = type(part)
    own = {k: v for k, v in vars(part).items() if not inspect.isfunction(getattr(kind, k, None))}
    twin = object.__new__(kind)
    try:
        vars(twin).update(copy.deepcopy(own, copies))
    except TypeError as error:
        refuse(f'{kind.__name__} cannot be copied ({error}). {FROM_CONFIG}')
    return twin


def starts_from(optim_wrapper: Any, fresh: Any, factor: float = 1.0) -> bool:
    """Whether each group's LR, before schedulers, is ``factor`` times that in ``fresh``."""
    groups, fresh_groups = groups_of(optim_wrapper), groups_of(fresh)
    return len(groups) == len(fresh_groups) and all(
        # OneCycleLR replaces the initial LR with one of its own.
        'max_lr' in group
        or math.isclose(group.get('initial_lr', group['lr']), other['lr'] * factor)
        for group, other in zip(groups, fresh_groups)
    )


def copy_settings(source: Any, target: Any) -> None:
    """Give ``target`` the hyperparameters of ``source``. Hooks may hold it, so it is kept."""
    set_group_settings(target, group_settings(source))
    for wrapper, other in zip(wrappers_of(target), wrappers_of(source)):
        wrapper.optimizer.defaults.update(other.optimizer.defaults)


def copy_accumulation(source: Any, target: Any) -> None:
    for wrapper, other in zip(wrappers_of(target), wrappers_of(source)):
        wrapper._accumulative_counts = other._accumulative_counts


def accumulating(optim_wrapper: Any, counts: int) -> Patch:
    """Have a wrapper with one optimizer update once in ``counts`` steps, from the next one on."""
    optim_wrapper._inner_count = 0
    return Patch(optim_wrapper, '_accumulative_counts', counts)


def optimizer_states(optim_wrapper: Any) -> list[dict[str, Any]]:
    """The moments and counters of each parameter that has any."""
    wrappers = wrappers_of(optim_wrapper)
    return [state for wrapper in wrappers for state in wrapper.optimizer.state.values()]


def share_state(source: Any, target: Any) -> None:
    """Let a spare wrapper step on the state of a resumed one, so that it is counted once."""
    for theirs, ours in zip(wrappers_of(source), wrappers_of(target)):
        for group, twin in zip(theirs.optimizer.param_groups, ours.optimizer.param_groups):
            for param, own in zip(group['params'], twin['params']):
                if state := theirs.optimizer.state.get(param):
                    ours.optimizer.state[own] = dict(state)


def group_settings(optim_wrapper: Any) -> list[dict[str, Any]]:
    groups = groups_of(optim_wrapper)
    return [{key: value for key, value in group.items() if key != 'params'} for group in groups]


def set_group_settings(optim_wrapper: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(groups_of(optim_wrapper), settings):
        params = group['params']
        group.clear()
        group.update(params=params, **values)


def make_harmless(optim_wrapper: Any) -> None:
    """Turn a spare wrapper into one that takes a real step's memory and moves no weight."""
    for group in groups_of(optim_wrapper):
        group['lr'] = 0.0
    for wrapper in wrappers_of(optim_wrapper):
        # From the second micro-batch on, accumulation needs no more memory.
        wrapper._accumulative_counts = min(wrapper._accumulative_counts, 2)
        _never_skip_steps(wrapper)


def _never_skip_steps(wrapper: Any) -> None:
    """A GradScaler skips a step that overflows, and the optimizer would allocate no state."""
    step = wrapper.step

    def step_with_finite_gradients(**kwargs: Any) -> Any:
        for group in wrapper.optimizer.param_groups:
            for param in group['params']:
                if param.grad is not None and not param.grad.is_sparse:
                    param.grad.nan_to_num_(0.0, 0.0, 0.0)
        return step(**kwargs)

    wrapper.step = step_with_finite_gradients
