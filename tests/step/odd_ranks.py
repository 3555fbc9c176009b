"""Trains models of odd parts as stock on four gloo ranks, and in exact mode on two and on one.

Usage: python -m tests.step.odd_ranks FOLDER [SEEDS]
"""

import gc
import importlib
import random
import sys
from functools import partial
from pathlib import Path

import torch
from mmengine import Config
from mmengine.dist import barrier

import mmadapt.compat  # noqa: F401
from mmadapt._core.errors import AdaptError
from tests.batch.test_recipe_modes import recipe
from tests.batch.toys import Run, with_hook
from tests.forked_ranks import fork_ranks
from tests.step import odd_parts

SEEDS = 6
DDP = dict(type='MMDistributedDataParallel')


def config(parts, hooks=(), **overrides):
    cfg = recipe(length=48, val_cfg=None, val_dataloader=None, val_evaluator=None, **overrides)
    cfg.model = dict(type=f'{odd_parts.__name__}.Chain', parts=[part.__name__ for part in parts])
    cfg.custom_hooks = [dict(type=f'{odd_parts.__name__}.BetweenSteps'), *hooks]
    cfg.default_hooks = dict(checkpoint=None)
    return cfg


def composed(seed):
    rng = random.Random(seed)
    parts = rng.choices(odd_parts.REPRODUCED, k=4)
    for part in rng.sample(odd_parts.IN_LOCKSTEP, k=rng.choice([0, 1, 2])):
        parts.insert(rng.randrange(5), part)
    if is_refused := rng.random() < 0.25:
        parts.insert(rng.randrange(5), rng.choice([*odd_parts.REFUSED]))
    return config(
        parts,
        hooks=[dict(type='SyncBuffersHook')] * rng.randrange(2),
        wrapper=dict(accumulative_counts=1 if is_refused else rng.choice([1, 2])),
        model_wrapper_cfg=rng.choice([None, DDP]),
    )


def on_wrappers():
    """What depends on DDP, and so also runs on two ranks."""
    buffers = [odd_parts.InBuffer, odd_parts.InReplacedBuffer, odd_parts.FreezesItsNorm]
    static = dict(DDP, static_graph=True)
    talking = [odd_parts.Synced, odd_parts.StateAcrossMeetings, odd_parts.Contrasts]
    talking.append(odd_parts.TeacherAcrossMeetings)
    # Beside another part that talks, these would not have to be found.
    unseen = [odd_parts.GathersLate, odd_parts.TalksOnlyInBackward, odd_parts.CallsEveryCollective]
    spike = dict(type=f'{odd_parts.__name__}.RunsOutOfMemory')
    accumulated = dict(wrapper=dict(accumulative_counts=2))
    return {
        **{part.__name__: config([part]) for part in unseen},
        'every part in lockstep': config(odd_parts.IN_LOCKSTEP + odd_parts.REPRODUCED),
        'lockstep with broadcast_buffers': config(talking + buffers, model_wrapper_cfg=DDP),
        'lockstep with static_graph': config(talking, model_wrapper_cfg=static),
        'lockstep with accumulation': config(talking, **accumulated),
        'lockstep with an OOM': config(talking, hooks=[spike], **accumulated),
        'every part': config(odd_parts.REPRODUCED),
        'averaged buffers': config(buffers, hooks=[dict(type='SyncBuffersHook')]),
        'broadcast_buffers': config(buffers, model_wrapper_cfg=DDP),
        'static_graph': config(buffers[:2], model_wrapper_cfg=static),
    }


def configs(seeds=SEEDS):
    return {**on_wrappers(), **{f'seed {seed}': composed(seed) for seed in range(seeds)}}


def resumable():
    """A run whose every device has state of its own, with checkpoints after and inside an epoch."""
    # A hook that a forward pass has put on a weight is no value that a checkpoint could hold.
    parts = [part for part in odd_parts.REPRODUCED if part is not odd_parts.HooksOnce]
    cfg = config([*parts, odd_parts.StateAcrossMeetings])
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1))
    cfg.custom_hooks.append(dict(type='CheckpointHook', interval=4, by_epoch=False))
    return cfg


def exact(cfg):
    if cfg.optim_wrapper.get('accumulative_counts', 1) == 1:
        return with_hook(cfg, mode='exact', base_batch_size=16)
    # With no file to read, the probe would take the accumulation for the user's workaround.
    plan = dict(type='mmadapt.StepPlanHook', global_batch_size=16, piece_size=4)
    plan['lockstep'] = any(name.startswith('Synced') for name in cfg.model.get('parts', ()))
    recovery = dict(type='mmadapt.OOMRecoveryHook', remedy='exact')
    return Config({**cfg.to_dict(), 'custom_hooks': [*cfg.custom_hooks, plan, recovery]})


def weights(run):
    return getattr(run.runner.model, 'module', run.runner.model).state_dict()


def train(folder, named, rank, world_size):
    odd_parts.Synced.by_definition = world_size == 4
    results = {}
    settings = dict(launcher='pytorch' if world_size > 1 else 'none', log_level='ERROR')
    for name, cfg in named.items():
        try:
            run = Run(exact(cfg) if world_size < 4 else cfg, folder / name, **settings)
        except AdaptError as error:
            results[name] = str(error)
        else:
            results[name] = weights(run)
    if world_size < 4:
        whole = folder / f'whole{world_size}'
        results['whole'] = weights(Run(exact(resumable()), whole, **settings))
        barrier()
        for name in ('epoch_1', 'iter_4'):
            start = dict(settings, resume=True, load_from=str(whole / f'{name}.pth'))
            results[name] = weights(Run(exact(resumable()), whole / name, **start))
    if rank == 0:
        torch.save(results, folder / f'{world_size}.pt')


def main(folder, seeds=SEEDS):
    importlib.import_module('torch._dynamo')
    importlib.import_module('matplotlib.figure')
    importlib.import_module('mmengine.runner.runner').collect_env = dict
    importlib.import_module('mmadapt._batch.work_folder').plot_trials = lambda *_: None
    gc.freeze()
    torch.set_default_dtype(torch.float64)  # A long chain magnifies rounding a millionfold.
    everything = configs(int(seeds))
    for world_size, named in ((4, everything), (2, on_wrappers()), (1, everything)):
        fork_ranks(partial(train, Path(folder), named), world_size, Path(folder))


if __name__ == '__main__':
    main(*sys.argv[1:])
