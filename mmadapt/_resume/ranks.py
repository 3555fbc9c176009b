"""What each rank has of its own, beside the checkpoint that rank 0 writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from mmengine.dist import all_reduce, broadcast_object_list, gather_object, get_rank, get_world_size
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from mmadapt._engine.view import RunnerView
from mmadapt._resume import mid_epoch
from mmadapt._resume.draws import Draws
from mmadapt._resume.record import Record
from mmadapt._resume.stop_points import is_sharded

# Above this, the ranks' gradients are stored as their mean: the same but for rounding.
_MOST_GRADIENT_BYTES = 2**30


def gather_ranks(
    runner: Runner, draws: Draws, changes: dict[str, Any], iteration: int
) -> dict[str, Any]:
    """Fields for rank 0's record of the run after ``iteration`` steps. Every rank calls this."""
    if get_world_size() == 1:
        return {}
    run = RunnerView(runner)
    own: dict[str, Any] = dict(generators=draws.to_plain(), changes=_unlike_first(changes))
    fields: dict[str, Any] = dict(changes=changes)
    if not is_sharded(runner):
        own['buffers'] = {name: value.cpu() for name, value in _buffers(run).items()}
        if iteration % run.accumulation and iteration < runner.max_iters:
            trained = {n: p for n, p in run.bare_model.named_parameters() if p.requires_grad}
            size = get_world_size() * sum(each.nbytes for each in trained.values())
            # DDP would never average a gradient that the rest of the window leaves unused.
            if size > _MOST_GRADIENT_BYTES or runner.model.find_unused_parameters:
                fields['gradients'] = _mean_gradients(trained)
            else:
                own['gradients'] = mid_epoch.gradients_of(run.bare_model)
    ranks = gather_object(own) or []
    first = own.get('buffers', {})
    for each in ranks:
        buffers = each.get('buffers', {}).items()
        each['buffers'] = {n: b for n, b in buffers if n not in first or not b.equal(first[n])}
    return {**fields, 'ranks': ranks}


def take_own_part(runner: Runner, record: Record) -> Record:
    """The record as this rank goes on from it. The rank gets its buffers back."""
    if len(record.ranks) != get_world_size():
        if record.ranks and record.ranks[0].get('gradients'):
            record = replace(record, gradients=_mean_of([r['gradients'] for r in record.ranks]))
        if get_world_size() > 1 or record.ranks:
            runner.logger.info(
                'The checkpoint has no random state for these ranks, so their draws will differ '
                "from the uninterrupted run's."
            )
        return record if get_world_size() == 1 else replace(record, generators=None)
    own = dict(record.ranks[get_rank()])
    saved = own.pop('buffers')
    if 'changes' in own:
        values = {p: e or record.changes['values'][p] for p, e in own['changes']['values'].items()}
        own['changes'] = {**own['changes'], 'values': values}
    for name, buffer in _buffers(RunnerView(runner)).items():
        if name in saved and saved[name].shape == buffer.shape:
            buffer.detach().copy_(saved[name])
    return replace(record, **own, ranks=[])


def _unlike_first(changes: dict[str, Any]) -> dict[str, Any]:
    """With None for each value that rank 0 has too, since those can be as large as the model."""
    own = {
        path: {key: each for key, each in entry.items() if key not in ('outline', 'tensors')}
        for path, entry in changes['values'].items()
    }
    first = [own]
    broadcast_object_list(first)
    values = {p: None if first[0].get(p) == own[p] else e for p, e in changes['values'].items()}
    return {**changes, 'values': values}


def _buffers(run: RunnerView) -> dict[str, torch.Tensor]:
    modules = [run.bare_model, *(hook.ema_model for hook in run.hooks(EMAHook))]
    return {f'{i}.{n}': b for i, module in enumerate(modules) for n, b in module.named_buffers()}


def _mean_gradients(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    users = torch.tensor([each.grad is not None for each in parameters.values()], dtype=torch.int)
    all_reduce(users)
    means = {}
    for (name, parameter), is_used in zip(parameters.items(), users.tolist()):
        if is_used:
            mean = torch.zeros_like(parameter)
            if parameter.grad is not None:
                mean += parameter.grad
            all_reduce(mean, 'mean')
            means[name] = mean.cpu()
    return means


def _mean_of(ranks: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
    names = {name for each in ranks for name in each}
    return {name: sum(each.get(name, 0) for each in ranks) / len(ranks) for name in names}
