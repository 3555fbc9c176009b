"""The LR at every iteration of a config, from its real schedulers and no model or data."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS, PARAM_SCHEDULERS, DefaultScope

from mmadapt._core.errors import AdaptError

# The name of the optimizer in a config that has only one.
ONLY_OPTIMIZER = 'lr'
# From an optimizer, its schedulers, the epochs and the iterations in each, to the LRs.
Follow = Callable[[Any, list[Any], int, int], Iterator[float]]


def trace_lrs(
    cfg: Mapping[str, Any], epoch_length: int, *, world_size: int = 1, follow: Follow | None = None
) -> dict[str, Iterator[float]]:
    """For each optimizer, a generator of the base LR that each iteration trains with.

    Schedulers are built at once and stepped as the Runner steps them. ``paramwise_cfg`` is left
    out, and a scheduler that waits for validation metrics never acts.

    Args:
        cfg: A config, or a plain dict with ``train_cfg``, ``optim_wrapper`` and, optionally,
            ``param_scheduler``, ``default_scope``, ``auto_scale_lr`` and ``train_dataloader``.
        epoch_length: The length of the training loader.
        world_size: The number of ranks, which only ``auto_scale_lr`` depends on.
        follow: Takes the place of ``ParamSchedulerHook``, where other hooks set the LR.
    """
    epochs, iterations = run_shape(cfg, epoch_length)
    traces = {}
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        for name, optimizer_cfg in _optimizer_cfgs(cfg).items():
            lr = _base_lr(optimizer_cfg) * _auto_scale(cfg, world_size)
            # With momentum and weight decay, so that their schedulers build too.
            optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr, momentum=0.9, weight_decay=1e-4)
            schedulers = []
            for scheduler_cfg in scheduler_cfgs(cfg, name):
                by_epoch = scheduler_cfg.get('by_epoch', True)
                defaults = dict(
                    optimizer=optimizer,
                    epoch_length=epoch_length,
                    end=epochs if by_epoch else epochs * iterations,
                )
                schedulers.append(
                    PARAM_SCHEDULERS.build(copy.deepcopy(scheduler_cfg), default_args=defaults)
                )
            traces[name] = (follow or _follow)(optimizer, schedulers, epochs, iterations)
    return traces


def is_epoch_based(cfg: Mapping[str, Any]) -> bool:
    """Whether the config's training loop counts epochs."""
    loop = cfg.get('train_cfg') or {}
    if loop.get('max_epochs') is None and loop.get('max_iters') is None:
        raise AdaptError('The config does not train: train_cfg has no max_epochs or max_iters.')
    return bool(loop.get('by_epoch', loop.get('max_epochs') is not None))


def run_shape(cfg: Mapping[str, Any], epoch_length: int) -> tuple[int, int]:
    """The number of epochs and of iterations in each. An iteration-based run is one epoch."""
    by_epoch = is_epoch_based(cfg)
    key = 'max_epochs' if by_epoch else 'max_iters'
    if cfg['train_cfg'].get(key) is None:
        raise AdaptError(f'train_cfg has by_epoch={by_epoch}, but no {key}.')
    length = int(cfg['train_cfg'][key])
    return (length, epoch_length) if by_epoch else (1, length)


def scheduler_cfgs(cfg: Mapping[str, Any], optimizer: str | None = None) -> list[Any]:
    """The configs of the schedulers that act on one optimizer, or on any."""
    schedulers = cfg.get('param_scheduler') or []
    if not isinstance(schedulers, Mapping):
        return list(schedulers)
    if 'type' in schedulers:
        return [schedulers]
    if optimizer is not None and optimizer not in schedulers:
        raise AdaptError(
            f'param_scheduler has no type, and no entry for the optimizer {optimizer!r}.'
        )
    names = schedulers if optimizer is None else [optimizer]
    return [
        each for name in names for each in scheduler_cfgs({'param_scheduler': schedulers[name]})
    ]


def _optimizer_cfgs(cfg: Mapping[str, Any]) -> dict[str, Any]:
    wrapper = cfg.get('optim_wrapper') or {}
    optimizer = wrapper.get('optimizer')
    if optimizer and 'type' in optimizer:
        return {ONLY_OPTIMIZER: optimizer}
    # Constructors of several optimizers name them either around `optimizer` or inside it.
    entries = {
        name: entry.get('optimizer', entry if optimizer else None)
        for name, entry in (optimizer or wrapper).items()
        if isinstance(entry, Mapping)
    }
    if found := {name: entry for name, entry in entries.items() if entry}:
        return found
    raise AdaptError('The config has no optimizer under optim_wrapper.')


def _base_lr(optimizer_cfg: Mapping[str, Any]) -> float:
    lr = optimizer_cfg.get('lr')
    if lr is None:
        kind = optimizer_cfg.get('type')
        with OPTIMIZERS.switch_scope_and_registry(None) as registry:
            factory = registry.get(kind) if isinstance(kind, str) else kind
        parameter = inspect.signature(factory).parameters.get('lr') if factory else None
        lr = parameter and parameter.default
    if not isinstance(lr, (int, float)):
        raise AdaptError(f'The optimizer {dict(optimizer_cfg)} needs a number as its lr.')
    return lr


def _auto_scale(cfg: Mapping[str, Any], world_size: int) -> float:
    rule = cfg.get('auto_scale_lr') or {}
    if not rule.get('enable'):
        return 1.0
    if 'base_batch_size' not in rule:
        raise AdaptError('auto_scale_lr is enabled, but has no base_batch_size.')
    return world_size * cfg['train_dataloader']['batch_size'] / rule['base_batch_size']


def _follow(optimizer: Any, schedulers: list[Any], epochs: int, iterations: int) -> Iterator[float]:
    moving = [each for each in schedulers if getattr(each, 'param_name', 'lr') == 'lr']
    per_iteration = [each.step for each in moving if not each.by_epoch]
    per_epoch = [each.step for each in moving if each.by_epoch]
    group = optimizer.param_groups[0]
    optimizer.step()  # Schedulers warn if they step before the optimizer has.
    for _ in range(epochs):
        for _ in range(iterations):
            yield float(group['lr'])
            for step in per_iteration:
                step()
        for step in per_epoch:
            step()
