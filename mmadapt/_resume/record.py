"""What a checkpoint needs beside mmengine's own entries, for its run to go on unchanged."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from mmengine.runner import Runner, find_latest_checkpoint

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import parse_dumped_config

DECISION_KEY = 'mmadapt'  # in the checkpoint's meta
_PROGRESS_KEY = 'mmadapt_progress'  # beside its meta, since it can be as large as the weights
_VERSION = 1
_FIRST_RELEASE_KEY = 'mmadapt_oom'
_PLAN_KEY = 'mmadapt_plan'  # in its meta
_OF_MMENGINE = ('meta', 'has_optimizer', 'schedulers')


@dataclass
class Record:
    """See docs/resuming.md for the fields. The defaults are those of mmengine's own checkpoints."""

    world_size: int | None = None
    global_batch_size: int | None = None
    accumulation: int | None = None
    is_planned: bool = False
    epoch_length: int | None = None
    sampler_seed: int | None = None
    epoch_start: int = 0
    batches_done: int | None = None
    validated: bool = True
    ema_iter: int = 0
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    generators: dict[str, Any] | None = None
    group_values: list[dict[str, float]] = field(default_factory=list)
    last_sampler_seed: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    has_stopped_early: bool = False
    ranks: list[dict[str, Any]] = field(default_factory=list)
    command_line: dict[str, str] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)

    meta: Mapping[str, Any] = field(default_factory=dict)
    has_optimizer: bool = True
    schedulers: Any = None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config that the checkpoint's run trained. Empty if it cannot be read."""
        return parse_dumped_config(self.meta.get('cfg') or '')

    @property
    def planned_batch_size(self) -> int | None:
        """The samples of one iteration over all ranks, if a plan fixed them."""
        if self.is_planned and self.global_batch_size and self.accumulation:
            return self.global_batch_size // self.accumulation
        return self.meta.get(_PLAN_KEY, {}).get('global_batch_size')

    def write_into(self, checkpoint: dict[str, Any]) -> None:
        names = [each.name for each in fields(self) if each.name not in _OF_MMENGINE]
        checkpoint[_PROGRESS_KEY] = {'version': _VERSION, **{n: getattr(self, n) for n in names}}
        if self.is_planned:
            checkpoint['meta'][_PLAN_KEY] = {'global_batch_size': self.planned_batch_size}


def read_record(runner: Runner, checkpoint: Mapping[str, Any]) -> Record:
    plain = checkpoint.get(_PROGRESS_KEY) or _of_first_release(runner, checkpoint)
    if plain.get('version', _VERSION) != _VERSION and runner._resume:
        raise AdaptError(
            f"The checkpoint's record of its progress has version {plain['version']!r}, and this "
            f'mmadapt reads version {_VERSION}. Upgrade mmadapt to resume it.'
        )
    return Record(
        **{each.name: plain[each.name] for each in fields(Record) if each.name in plain},
        meta=checkpoint.get('meta', {}),
        has_optimizer='optimizer' in checkpoint,
        schedulers=checkpoint.get('param_schedulers'),
    )


def iterations_trained(checkpoint: Mapping[str, Any]) -> int:
    """Inside an epoch, ``meta`` may stand at its start."""
    plain = checkpoint.get(_PROGRESS_KEY) or checkpoint['meta'].get(_FIRST_RELEASE_KEY) or {}
    if plain.get('batches_done') is None:
        return checkpoint['meta']['iter']
    return plain['epoch_start'] + plain['batches_done']


def _of_first_release(runner: Runner, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The progress in an ``oom_iter_N.pth`` of mmadapt 0.1.0."""
    info = checkpoint.get('message_hub', {}).get('runtime_info', {})
    if mid_epoch := checkpoint.get('meta', {}).get(_FIRST_RELEASE_KEY):
        return {**mid_epoch, 'ema_iter': info.get('iter', 0)}
    if runner._resume and info.get('loop_stage') == 'val':
        path = runner._load_from or find_latest_checkpoint(runner.work_dir) or ''
        return {'validated': not os.path.basename(path).startswith('oom_iter_')}
    return {}
