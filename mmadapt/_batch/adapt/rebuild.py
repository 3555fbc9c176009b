"""Bringing a Runner that has not taken a step yet in line with a rescaled recipe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from mmengine.runner.utils import calc_dynamic_intervals
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from mmadapt._batch.adapt.built_objects import adapt_built_objects, built_parts, plan_assignments
from mmadapt._batch.adapt.class_facts import facts_of, facts_of_spec
from mmadapt._core.recipe import (
    FROM_CONFIG,
    check_supported,
    configured_batch_size,
    counts_iterations,
    loader_batch_size,
    loader_specs,
    refuse,
    scheduler_specs,
)
from mmadapt._core.rescale import Rescaled, rescale
from mmadapt._core.rulebook import UserRules
from mmadapt._engine import optim
from mmadapt._engine.config import buildable_recipe, class_names, lineage, read_recipe
from mmadapt._engine.loader import install_train_loader, rebuild_loader
from mmadapt._engine.view import RunnerView
from mmadapt._resume.hook import resumed_record
from mmadapt._resume.record import Record
from mmadapt._state.rng import preserve_rng


def check_runner(runner: Runner, *, rescales: bool) -> None:
    """Raise an AdaptError unless the Runner can be probed, and is what its config says.

    Only a run that ``rescales`` has need of a config.
    """
    if not isinstance(runner, Runner):
        refuse(f'{type(runner).__name__} builds its optimizer and schedulers in its own way')
    recipe = read_recipe(runner.cfg)
    has_config = rescales or not RunnerView(runner).is_scripted
    if has_config:
        check_supported(recipe)
    loop = runner.train_loop
    if not isinstance(loop, (EpochBasedTrainLoop, IterBasedTrainLoop)):
        refuse(f'{type(loop).__name__} is neither an epoch-based nor an iteration-based loop')
    if is_model_wrapper(runner.model) and (
        not isinstance(runner.model, DistributedDataParallel)
        or 'MMSeparateDistributedDataParallel' in class_names(type(runner.model))
    ):
        refuse(f'a model wrapped in {type(runner.model).__name__} cannot be probed rank by rank')
    if any(is_lazy(param) for param in runner.model.parameters()):
        refuse('the model has lazy parameters, which a probe would initialise')
    for wrapper in optim.wrappers_of(runner.optim_wrapper):
        if 'ApexOptimWrapper' in class_names(type(wrapper)):
            refuse('ApexOptimWrapper converts the model in its first step. Use AmpOptimWrapper')
    if has_config:
        _check_config(runner, recipe)
    elif len(RunnerView(runner).train_loaders) > 1:
        refuse(f'its loop has several loaders. {FROM_CONFIG}')


def _check_config(runner: Runner, recipe: Mapping[str, Any]) -> None:
    loop, loader = runner.train_loop, runner._train_dataloader
    length = 'max_iters' if counts_iterations(recipe) else 'max_epochs'
    schedulers = runner.param_schedulers
    for part, matches in (
        (
            'loader',
            isinstance(loader, dict) and loader_batch_size(loader) == configured_batch_size(recipe),
        ),
        ('loop', getattr(loop, length) == recipe['train_cfg'].get(length)),
        (
            'schedule',
            isinstance(schedulers, dict)
            or len(schedulers or ()) == len(list(scheduler_specs(recipe))),
        ),
    ):
        if not matches:
            refuse(f"the Runner's {part} is not the one in its config. {FROM_CONFIG}")


def check_optimizers(runner: Runner) -> None:
    """Raise an AdaptError unless the optimizers' LRs come from the config. Not for a resume."""
    with preserve_rng():
        configured = optim.build_optimizers(runner, buildable_recipe(runner.cfg))
    if not optim.starts_from(runner.optim_wrapper, configured):
        refuse(f"the optimizer's learning rates are not those in the config. {FROM_CONFIG}")


def rescale_run(
    runner: Runner,
    batch_size: int,
    scale: float,
    lr_factor: float,
    *,
    keeps_clock: bool = False,
    rules: UserRules | None = None,
) -> Rescaled:
    """Rescale the Runner's recipe, given the length of its epochs. Changes nothing."""
    recipe = read_recipe(runner.cfg)
    classes = {type(part): role for role, part in built_parts(runner)}
    built = [
        (role, facts_of(cls))
        for cls, role in classes.items()
        if not cls.__module__.startswith('mmadapt.')
    ]
    rescale_to = partial(
        rescale,
        recipe,
        batch_size,
        scale,
        lr_factor,
        lineage=lineage,
        keeps_clock=keeps_clock,
        rules=rules,
        find_class=facts_of_spec,
        built=built,
    )
    rescaled = rescale_to()
    if counts_iterations(recipe) or scale == 1:
        return rescaled
    spec = buildable_recipe(runner.cfg, rescaled.changes)['train_dataloader']
    length = runner.max_epochs * len(rebuild_loader(runner, spec, runner.train_dataloader))
    tuned_as_configured = math.isclose(scale, batch_size / configured_batch_size(recipe))
    old_length = runner.max_iters if tuned_as_configured else round(length * scale)
    run_length = (old_length, length) if old_length else None
    return rescale_to(run_length=run_length)


def adapt_runner(runner: Runner, rescaled: Rescaled, loader: DataLoader | None = None) -> None:
    """Apply a rescaled recipe to the loaders, the loop, the optimizers, the hooks and the model.

    Args:
        runner: A Runner at ``before_train``, with its original config. Resumed state is kept.
        rescaled: What :func:`rescale_run` gave.
        loader: The training loader, if it is not the one that the recipe describes.
    """
    if not rescaled.changes and rescaled.scaler.scale == 1 and loader is None:
        return
    recipe = buildable_recipe(runner.cfg, rescaled.changes)
    record = resumed_record(runner)
    assignments = plan_assignments(runner, recipe, rescaled)
    with preserve_rng():
        adapted = optim.build_optimizers(runner, recipe)
        if record is None and (factor := rescaled.scaler.lr_factor) != 1:
            unscaled = {**recipe, 'optim_wrapper': buildable_recipe(runner.cfg)['optim_wrapper']}
            if not optim.starts_from(adapted, optim.build_optimizers(runner, unscaled), factor):
                refuse('the optimizer constructor sets learning rates that are not named lr')
        optim.copy_accumulation(adapted, runner.optim_wrapper)
        _adapt_loop(runner, recipe, loader)
        _adapt_schedule(runner, recipe, adapted, record)
        adapt_built_objects(runner, assignments, rescaled, resumed=record is not None)


def _adapt_schedule(
    runner: Runner, recipe: Mapping[str, Any], adapted: Any, record: Record | None
) -> None:
    resumed_settings = optim.group_settings(runner.optim_wrapper)
    optim.copy_settings(adapted, runner.optim_wrapper)
    if runner.param_schedulers is not None:
        runner.param_schedulers = runner.build_param_scheduler(recipe['param_scheduler'])
    if record and record.has_optimizer:
        optim.set_group_settings(runner.optim_wrapper, resumed_settings)
    # Last, as in Runner.resume: a warmup that is at 0 has to put its own LR into the groups.
    states = optim.flat_schedulers(record and record.schedulers)
    for scheduler, state in zip(optim.flat_schedulers(runner.param_schedulers), states):
        scheduler.load_state_dict(state)


def _adapt_loop(runner: Runner, recipe: Mapping[str, Any], loader: DataLoader | None) -> None:
    loop = runner.train_loop
    specs = [spec for _, spec in loader_specs(recipe)]
    olds = RunnerView(runner).train_loaders
    loaders = [rebuild_loader(runner, spec, old) for spec, old in zip(specs, olds)]
    if loader is not None:
        loaders[0] = loader
    if hasattr(loop, 'multi_loaders'):
        loop.multi_loaders = loaders
    runner.auto_scale_lr = recipe['auto_scale_lr']
    settings = recipe['train_cfg']
    if counts_iterations(recipe):
        loop._max_iters = int(settings['max_iters'])
    loop.val_begin = settings.get('val_begin', loop.val_begin)
    loop.val_interval = settings.get('val_interval', loop.val_interval)
    loop.dynamic_milestones, loop.dynamic_intervals = calc_dynamic_intervals(
        loop.val_interval, settings.get('dynamic_intervals')
    )
    replace_loader(runner, loaders[0], recipe['train_dataloader'])


def replace_loader(runner: Runner, loader: DataLoader, spec: Mapping[str, Any]) -> None:
    """Train on the loader that was built from ``spec``, and count the run's iterations again."""
    loop = runner.train_loop
    _raise_open_file_limit()
    install_train_loader(runner, loader)
    runner._train_dataloader = spec if 'sampler' in spec else loader
    if not RunnerView(runner).counts_iterations:
        loop._max_iters = loop.max_epochs * len(loader)
    runner.message_hub.update_info('max_iters', loop.max_iters)
    runner.optim_wrapper.initialize_count_status(runner.model, loop.iter, loop.max_iters)


def change_val_loader(runner: Runner, options: Mapping[str, Any]) -> None:
    """Give the validation loader, which has not started, other arguments."""
    if options:
        loader, spec = runner.val_dataloader, runner._val_dataloader
        if isinstance(spec, Mapping) and isinstance(spec.get('sampler'), Mapping):
            runner._val_dataloader = spec = {**spec, **options}
            # mmengine seeds each worker by how many there are.
            seeding = rebuild_loader(runner, spec, loader).worker_init_fn
            options = {**options, 'worker_init_fn': seeding}
        vars(loader).update(options)


def _raise_open_file_limit() -> None:
    """Workers pass each tensor as an open file, so an uncollated batch needs one per sample."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
