"""Leaving a run at any step, and coming back to the same batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_rank
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from torch.utils.data import BatchSampler, DataLoader

from mmadapt._engine.accumulation import iteration_counts, set_iteration_counts
from mmadapt._engine.loader import index_sampler, install_train_loader, rebuild_loader
from mmadapt._engine.optim import flat_schedulers, group_settings, groups_of
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._resume.record import Record
from mmadapt._resume.schedule import stepping_without_updates


class SchedulePosition:
    """Where the schedule stands: the iteration, the schedulers, and the values that they set."""

    def __init__(self, runner: Runner) -> None:
        self.epoch, self.iter = runner.epoch, runner.iter
        self._states = [
            copy.deepcopy(scheduler.state_dict())
            for scheduler in flat_schedulers(runner.param_schedulers)
        ]
        self._settings = [
            {key: copy.copy(value) for key, value in settings.items()}
            for settings in group_settings(runner.optim_wrapper)
        ]

    def apply(self, runner: Runner) -> None:
        runner.train_loop._epoch, runner.train_loop._iter = self.epoch, self.iter
        for scheduler, state in zip(flat_schedulers(runner.param_schedulers), self._states):
            scheduler.load_state_dict(copy.deepcopy(state))
        for group, settings in zip(groups_of(runner.optim_wrapper), self._settings):
            group.update(settings)

    @contextmanager
    def applied(self, runner: Runner) -> Iterator[None]:
        present = SchedulePosition(runner)
        self.apply(runner)
        try:
            yield
        finally:
            present.apply(runner)


def group_values(runner: Runner) -> list[dict[str, float]]:
    """Each param group's LR, momentum and other numbers, whoever has set them."""
    return [
        {key: float(value) for key, value in settings.items() if isinstance(value, float)}
        for settings in group_settings(runner.optim_wrapper)
    ]


def set_group_values(runner: Runner, values: list[dict[str, float]]) -> None:
    for group, own in zip(groups_of(runner.optim_wrapper), values):
        group.update(own)


def is_inside_window(runner: Runner) -> bool:
    """Whether some iterations have gone into the gradients only, and not into the weights yet."""
    return runner.iter % RunnerView(runner).accumulation != 0 and runner.iter < runner.max_iters


def is_validation_due(runner: Runner) -> bool:
    """Whether the loop validates at the point where it stands."""
    loop = runner.train_loop
    by_iteration = RunnerView(runner).counts_iterations
    done, last = (loop.iter, loop.max_iters) if by_iteration else (loop.epoch, loop.max_epochs)
    loop._decide_current_val_interval()
    if runner.val_loop is None or done < max(loop.val_begin, 1):
        return False
    return done % loop.val_interval == 0 or done == last


def sampler_seed(loader: Any) -> int | None:
    seed = getattr(index_sampler(loader), 'seed', None) if isinstance(loader, DataLoader) else None
    return None if seed is None else int(seed)


def restore_sampler_seed(runner: Runner, record: Record) -> bool:
    """Give the samplers the seed of the checkpoint's. Returns whether they had another."""
    spec, seed = runner._train_dataloader, record.sampler_seed
    sampler_spec = spec.get('sampler') if isinstance(spec, Mapping) else None
    if isinstance(sampler_spec, Mapping):
        if 'seed' in sampler_spec:
            return False
        if seed is None and not runner._randomness_cfg.get('diff_rank_seed'):
            seed = record.meta.get('seed')
    loaders = RunnerView(runner).train_loaders
    drawn = sampler_seed(loaders[0])
    if seed is None or drawn in (None, seed):
        return False
    for loader in loaders:
        if sampler_seed(loader) == drawn:
            index_sampler(loader).seed = seed
    return True


def restore_order(runner: Runner, record: Record) -> None:
    """mmengine builds the loader before it takes the run's seed from the checkpoint."""
    spec, loaders = runner._train_dataloader, RunnerView(runner).train_loaders
    if not restore_sampler_seed(runner, record) or len(loaders) > 1:
        return
    if isinstance(spec, Mapping) and isinstance(spec.get('sampler'), Mapping):
        # The workers have seeds too, and may have drawn from the sampler already.
        seed = record.meta.get('seed', runner.seed)
        offset = get_rank() if runner._randomness_cfg.get('diff_rank_seed') else 0
        spec = {**spec, 'sampler': {**spec['sampler'], 'seed': sampler_seed(loaders[0])}}
        with Patch(runner, '_seed', seed + offset):
            install_train_loader(runner, rebuild_loader(runner, spec, loaders[0]))


def set_iteration(runner: Runner, iteration: int) -> None:
    runner.train_loop._iter = iteration
    runner.message_hub.update_info('iter', iteration)
    counts = iteration_counts(runner.optim_wrapper)
    set_iteration_counts(runner.optim_wrapper, [iteration] * len(counts))


def skip_first_batches(
    runner: Runner,
    epoch_start: int,
    count: int,
    after_each: Callable[[], None],
    afterwards: Callable[[], None],
) -> None:
    """Make an epoch-based loop pass over its next ``count`` batches.

    The schedule advances over those of them that lie ahead of where it stands.
    """
    loop = runner.train_loop

    def skip(batch_idx: int, data_batch: Any) -> None:
        if loop.iter == epoch_start + batch_idx:
            set_iteration(runner, loop.iter + 1)
            schedulers = flat_schedulers(runner.param_schedulers)
            with stepping_without_updates():
                for scheduler in (each for each in schedulers if not each.by_epoch):
                    scheduler.step()
        after_each()
        if batch_idx + 1 == count:
            patch.undo()
            afterwards()

    patch = Patch(loop, 'run_iter', skip)


def gradients_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    found = model.named_parameters()
    return {name: param.grad.detach().cpu() for name, param in found if param.grad is not None}


def set_gradients(model: torch.nn.Module, gradients: Mapping[str, torch.Tensor]) -> None:
    for name, param in model.named_parameters():
        if name in gradients and param.requires_grad:
            param.grad = gradients[name].to(param)


def hold_ema(runner: Runner, iteration: int) -> None:
    """Keep the moving average still until ``iteration``, up to which it has been updated."""

    def update(original: Callable[..., None], runner: Runner, **arguments: Any) -> None:
        if runner.iter >= iteration:
            original(runner, **arguments)

    for hook in RunnerView(runner).hooks(EMAHook):
        Patch(hook, 'after_train_iter', partial(update, hook.after_train_iter))


def replay_batch_indices(loader: Any, batch_idx: int) -> list[int]:
    """The data set indices of a batch, or none where the sampler cannot repeat its order."""
    batches = getattr(loader, 'batch_sampler', None)
    if batches is None or type(batches) is not BatchSampler:
        return []
    sampler: Any = batches.sampler
    if type(sampler) is InfiniteSampler:
        order = sampler._indices_of_rank()
    elif type(sampler) is DefaultSampler:
        order = iter(sampler)
        batch_idx %= len(batches)
    else:
        return []
    start = batch_idx * batches.batch_size
    return list(islice(order, start, start + batches.batch_size))
