"""The reference: a stock run on real gloo ranks, with nothing of mmadapt's virtual ranks.

torch has no SyncBatchNorm for the CPU, so the ranks get one here, which sums over gloo.
"""

from __future__ import annotations

import datetime
import os
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmengine.model import MMDistributedDataParallel, convert_sync_batchnorm
from mmengine.runner import Runner
from torch import distributed, nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.modules.batchnorm import _BatchNorm

from tools.audit_models.processes import in_children
from tools.audit_models.runs import Conditions, Run, train
from tools.audit_models.samples import DEVICES


def train_on_ranks(recipe: dict, conditions: Conditions, merged_steps: Collection[int] = ()) -> Run:
    """The first rank's run. In the ``merged_steps``, every BatchNorm sees all ranks' samples."""
    with tempfile.TemporaryDirectory() as folder:
        work = partial(_train_rank, recipe, conditions, merged_steps, Path(folder) / 'store')
        return in_children(*(partial(work, rank) for rank in range(DEVICES)))[0]


def _train_rank(
    recipe: dict, conditions: Conditions, merged_steps: Collection[int], store: Path, rank: int
) -> Run | None:
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME='lo')
    patience = datetime.timedelta(seconds=30)
    distributed.init_process_group(
        'gloo',
        store=distributed.FileStore(str(store), DEVICES),
        rank=rank,
        world_size=DEVICES,
        timeout=patience,
    )
    # A group of its own, since DDP sends gradients during the backward pass too.
    _synchronise_norms(distributed.new_group(timeout=patience), merged_steps)
    run = train(dict(recipe, launcher='pytorch'), conditions, _CpuRunner)
    distributed.barrier()
    return None if rank else run


class _CpuRunner(Runner):
    def wrap_model(self, model_wrapper_cfg: dict | None, model: Any) -> nn.Module:
        """As mmengine does on GPUs."""
        if self.cfg.get('sync_bn'):
            model = convert_sync_batchnorm(model, self.cfg.sync_bn)
        unused = self.cfg.get('find_unused_parameters', False)
        options = model_wrapper_cfg or dict(broadcast_buffers=False, find_unused_parameters=unused)
        return _CpuDdp(model, **{key: value for key, value in options.items() if key != 'type'})


class _CpuDdp(MMDistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """It only refuses the CPU."""


def _synchronise_norms(group: Any, merged_steps: Collection[int]) -> None:
    alone = _BatchNorm.forward

    def forward(norm: _BatchNorm, inputs: torch.Tensor) -> torch.Tensor:
        is_merged = (
            merged_steps and MessageHub.get_current_instance().get_info('iter') in merged_steps
        )
        if norm.training and (isinstance(norm, nn.SyncBatchNorm) or is_merged):
            return _normalise_over_ranks(norm, inputs, group)
        return alone(norm, inputs)

    _BatchNorm.forward = nn.SyncBatchNorm.forward = forward


def _normalise_over_ranks(norm: _BatchNorm, inputs: torch.Tensor, group: Any) -> torch.Tensor:
    values = inputs.transpose(0, 1).flatten(1).double()
    sums = torch.stack([torch.ones_like(values), values, values.square()]).sum(2)
    count, total, squares = all_reduce(sums, group=group)
    mean = total / count
    variance = squares / count - mean.square()
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean += share * (mean - norm.running_mean)
            norm.running_var += share * (variance * count / (count - 1) - norm.running_var)
    shape = (-1, *[1] * (inputs.ndim - 2))
    outputs = ((inputs - mean.view(shape)) / (variance + norm.eps).sqrt().view(shape)).to(inputs)
    return outputs * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else outputs
