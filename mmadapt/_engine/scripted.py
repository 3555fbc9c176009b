"""A Runner that a script has built from objects, so that no config describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._core.errors import AdaptError
from mmadapt._engine.optim import accumulation_of, flat_schedulers, groups_of

_DESCRIBED = ('train_dataloader', 'train_cfg', 'optim_wrapper')


def is_scripted(runner: Runner) -> bool:
    trains = isinstance(runner, Runner) and runner._train_dataloader is not None
    return trains and not all(isinstance(runner.cfg.get(key), Mapping) for key in _DESCRIBED)


def describe(runner: Runner) -> dict[str, Any]:
    """What planning reads of a config, taken from the objects. Nothing can be built from it."""
    length = 'max_iters' if hasattr(runner.train_loop, 'dataloader_iterator') else 'max_epochs'
    rule = runner.auto_scale_lr or {}
    return dict(
        train_dataloader=_loader_spec(runner),
        train_cfg={length: getattr(runner, length)},
        optim_wrapper=dict(
            optimizer=dict(lr=groups_of(runner.optim_wrapper)[-1]['lr']),
            accumulative_counts=accumulation_of(runner.optim_wrapper),
        ),
        # Once it is on, mmengine has fitted the LR to the loader as it is.
        auto_scale_lr=None if rule.get('enable') else dict(rule),
    )


def _loader_spec(runner: Runner) -> dict[str, Any]:
    """The script's own dict if the loader can be built from it again, and else only its size."""
    given, loader = runner._train_dataloader, runner.train_dataloader
    if (
        isinstance(given, Mapping)
        and isinstance(given['sampler'], Mapping)
        and isinstance(given.get('batch_sampler') or {}, Mapping)
    ):
        return dict(given)
    size = getattr(getattr(loader, 'batch_sampler', None), 'batch_size', None)
    if not isinstance(loader, DataLoader) or not isinstance(size, int):
        raise AdaptError(
            'mmadapt cannot tell how many samples a batch has. Give the Runner a DataLoader with '
            'a batch_size, or with a batch sampler that has that attribute.'
        )
    return dict(batch_size=size)


def check_new_batch(runner: Runner, size: int, piece_size: int, has_saved_schedule: bool) -> None:
    """Raise if something that is built already was made for the loader's present batch size."""
    fitted = ''
    if (runner.auto_scale_lr or {}).get('enable'):
        fitted = "auto_scale_lr has fitted the LR to the loader's batch. Turn it off"
    elif not hasattr(runner.train_loop, 'dataloader_iterator'):
        counting = [each for each in flat_schedulers(runner.param_schedulers) if not each.by_epoch]
        if counting:
            fitted = (
                f'{type(counting[0]).__name__} counts iterations, and may have taken their number '
                "from the loader's length. Build the Runner with Runner.from_cfg"
            )
    if fitted and not has_saved_schedule:
        plan = f'global_batch_size={size * runner.world_size}, piece_size={piece_size}'
        raise AdaptError(
            f'Each rank would take {size} samples in an iteration, but {fitted}; or give the '
            f'loader batch_size={size}, and use StepPlanHook({plan}).'
        )
