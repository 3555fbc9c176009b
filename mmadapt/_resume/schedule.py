"""Recomputing the LRs and the schedulers of a resumed run whose config was edited."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import scheduler_specs
from mmadapt._engine import optim
from mmadapt._engine.config import buildable_recipe
from mmadapt._engine.view import RunnerView
from mmadapt._resume.edits import Edit
from mmadapt._resume.record import Record
from mmadapt._state.rng import preserve_rng

# The wrapper's own arguments, which are no part of a checkpoint's param groups.
_NOT_IN_GROUPS = ('type', 'accumulative_counts', 'clip_grad', 'dtype', 'loss_scale')
# Optimizers may keep counters in their groups too, and those must stay.
_HYPERPARAMETERS = ('lr', 'weight_decay', 'momentum', 'betas')
_PLATEAU_STATE = ('best', 'num_bad_epochs', 'cooldown_counter', 'last_step', '_global_step')


def follow_edits(runner: Runner, edits: Sequence[Edit], record: Record, recounts: bool) -> str:
    """Put the LRs and the schedulers where a run of the edited config would have them now.

    mmengine takes both from the checkpoint, whatever the config says.

    Args:
        recounts: Whether an epoch has another number of iterations than before.

    Returns:
        What the log should say of it, if anything.
    """
    edits = [edit for edit in edits if _moves_schedule(runner, edit)]
    saved = optim.flat_schedulers(runner.param_schedulers)
    is_whole = record.has_optimizer and (record.schedulers is not None or not saved)
    if not runner.cfg.get('optim_wrapper') or (is_whole and not edits and not recounts):
        return ''
    recipe = {
        **buildable_recipe(runner.cfg),
        'train_dataloader': runner._train_dataloader,
        'auto_scale_lr': runner.auto_scale_lr,
    }
    settings = optim.group_settings(runner.optim_wrapper)
    _start_over(runner, recipe, edits)
    schedulers = optim.flat_schedulers(runner.param_schedulers)
    if is_whole and any(map(_follows_metrics, saved)):
        _check_plateau(recipe, edits, saved, schedulers)
        optim.set_group_settings(runner.optim_wrapper, settings)
        for old, new in zip(saved, schedulers):
            state = old.state_dict()
            new.load_state_dict(
                {key: state[key] for key in _PLATEAU_STATE} if _follows_metrics(old) else state
            )
        return ''
    _advance(runner, schedulers)
    before, after = settings[-1]['lr'], optim.groups_of(runner.optim_wrapper)[-1]['lr']
    if is_whole and math.isclose(before, after):
        return ''
    origin = f', not {before:.6g}' if is_whole else ''
    return f'The LR goes on at {after:.6g}{origin}: that is where this config has it by now.'


def _moves_schedule(runner: Runner, edit: Edit) -> bool:
    if edit.path[0] == 'optim_wrapper':
        return not set(edit.path) & set(_NOT_IN_GROUPS)
    if edit.path[0] == 'auto_scale_lr' or (edit.is_of_batch and edit.is_by_user):
        return bool((runner.auto_scale_lr or {}).get('enable'))
    return edit.path[0] == 'param_scheduler' or edit.is_of_length


def _follows_metrics(scheduler: Any) -> bool:
    return getattr(scheduler, 'need_val_args', False)


def _start_over(runner: Runner, recipe: Mapping[str, Any], edits: Sequence[Edit]) -> None:
    with preserve_rng():
        fresh = optim.build_optimizers(runner, recipe)
    edited = {str(key) for edit in edits if edit.path[0] == 'optim_wrapper' for key in edit.path}
    for group, new in zip(optim.groups_of(runner.optim_wrapper), optim.groups_of(fresh)):
        scheduled = [key.removeprefix('initial_') for key in group if key.startswith('initial_')]
        for key in scheduled:
            del group[f'initial_{key}']
        keys = {*_HYPERPARAMETERS, *scheduled, *edited} & set(new) - {'params'}
        group.update({key: new[key] for key in keys})
    if runner.param_schedulers is not None:
        runner.param_schedulers = runner.build_param_scheduler(recipe['param_scheduler'])


@contextmanager
def stepping_without_updates() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
        yield


def _advance(runner: Runner, schedulers: Sequence[Any]) -> None:
    """Step new schedulers to the present, in the order in which ParamSchedulerHook would have."""
    epochs = 0 if RunnerView(runner).counts_iterations else runner.epoch
    ends = [min((epoch + 1) * len(runner.train_dataloader), runner.iter) for epoch in range(epochs)]
    by_iteration = [each for each in schedulers if not each.by_epoch]
    with stepping_without_updates():
        for epoch, (start, end) in enumerate(zip([0, *ends], [*ends, runner.iter])):
            for _ in range(start, end):
                for scheduler in by_iteration:
                    scheduler.step()
            for scheduler in schedulers:
                if scheduler.by_epoch and epoch < epochs:
                    scheduler.step()


def _check_plateau(
    recipe: Mapping[str, Any], edits: Sequence[Edit], saved: Sequence[Any], built: Sequence[Any]
) -> None:
    """What past validations did to the LR cannot be repeated, so only their rule may change."""
    plateaus = [
        path for (path, _), each in zip(scheduler_specs(recipe), built) if _follows_metrics(each)
    ]
    others = [
        edit
        for edit in edits
        if not edit.is_of_length and not any(edit.path[:-1] == path for path in plateaus)
    ]
    spans = [
        [(type(each), None if _follows_metrics(each) else each.end) for each in schedulers]
        for schedulers in (saved, built)
    ]
    if others or spans[0] != spans[1]:
        cause = '; '.join(map(str, others or edits)) or 'epochs of another length'
        raise AdaptError(
            f'The LR depends on past validations through ReduceOnPlateau, so the schedule cannot '
            f'be recomputed for {cause}. Only its own arguments can be edited, and the length of '
            'a run whose other schedulers have an end of their own.'
        )
