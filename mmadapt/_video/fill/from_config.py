"""Working out, from a config alone, which records its run will read."""

from __future__ import annotations

import os
from typing import Any

from mmengine.config import Config
from mmengine.registry import HOOKS, init_default_scope
from mmengine.runner import CheckpointLoader, Runner, find_latest_checkpoint

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import hook_specs, type_name
from mmadapt._engine.keyed_loader import has_known_order
from mmadapt._video.fill.filler import Filler
from mmadapt._video.hook import FrameCacheHook
from mmadapt._video.loading.epochs import epochs_in
from mmadapt._video.namespace import Namespace
from mmadapt._video.policy.budget import Budget
from mmadapt._video.policy.visits import Visits
from mmadapt._video.proxies import build_cache
from mmadapt._video.storage.folder import OVERHEAD_BYTES, FolderStore
from mmadapt._video.storage.jobs import Job


def build_filler(cfg: Config, num_workers: int) -> Filler:
    hook = _configured_hook(cfg)
    if hook.max_size <= OVERHEAD_BYTES:
        raise AdaptError(f'max_size={hook.max_size} is a number of bytes, too few for one record.')
    if cfg.get('train_dataloader') is None or cfg.get('train_cfg') is None:
        raise AdaptError(f'{cfg.filename} is not a training config.')
    if cfg.get('default_scope'):
        init_default_scope(cfg.default_scope)
    store = FolderStore(hook.cache_dir)
    loader: Any = Runner.build_dataloader(cfg.train_dataloader, seed=0)
    dataset = loader.dataset
    namespace = hook.namespace(dataset, 0)
    if not any(namespace.splits):
        raise AdaptError(f'There is nothing to fill for this dataset: {namespace.obstacles[0]}.')

    runs = [
        job
        for job in store.peek_jobs()
        if job.family == namespace.family and not job.is_filler and job.is_alive()
    ]
    try:
        seed, first_epoch = _seed_and_epoch(cfg, runs)
    except AdaptError:
        if not namespace.format.traits.makes_proxies:
            raise
        seed, first_epoch = 0, 0  # Proxies serve every seed.
    run = max((job for job in runs if job.seed == seed), key=lambda job: job.progress, default=None)
    if has_known_order(loader):
        loader.sampler.seed = run.sampler_seed if run else seed
    job = Job(hook.max_size, is_filler=True, seed=seed)
    job.progress = job.first_epoch = run.epoch if run else first_epoch
    job.end_epoch = cfg.train_cfg.get('max_epochs') or epochs_in(cfg.train_cfg.max_iters, loader)

    budget = Budget(store, job)
    if run and run.world_size and has_known_order(loader):
        job.ranks, job.world_size, job.end_epoch = run.ranks, run.world_size, run.end_epoch
        budget.visits = Visits(job, loader)
    val = _val_namespace(cfg, hook, seed)
    return Filler(
        build_cache(hook.namespace(dataset, seed), budget, num_workers),
        build_cache(val, budget, num_workers) if val else None,
        loader,
    )


def _configured_hook(cfg: Config) -> FrameCacheHook:
    for _, entry in hook_specs(cfg):
        if type_name(entry) == FrameCacheHook.__name__:
            options = {key: value for key, value in entry.items() if key != 'priority'}
            return HOOKS.build(options)
    raise AdaptError(
        f'{cfg.filename} has no FrameCacheHook. Add this to its custom_hooks: '
        "dict(type='mmadapt.FrameCacheHook', cache_dir='/nvme/cache', max_size='200GiB')"
    )


def _seed_and_epoch(cfg: Config, runs: list[Job]) -> tuple[int, int]:
    """The seed that the run has or will have, and the first epoch that it will read."""
    if cfg.get('resume') and (path := cfg.get('load_from') or find_latest_checkpoint(cfg.work_dir)):
        # As in the Runner, the checkpoint's seed wins over the config's.
        meta = CheckpointLoader.load_checkpoint(path, map_location='cpu').get('meta', {})
        if meta.get('seed') is not None:
            return int(meta['seed']), int(meta.get('epoch', 0))
    if (seed := (cfg.get('randomness') or {}).get('seed')) is not None:
        return int(seed), 0
    here = [job for job in runs if job.work_dir == os.path.abspath(cfg.work_dir)]
    seeds = sorted({job.seed for job in here or runs})
    if len(seeds) == 1:
        return seeds[0], 0
    found = f'runs with the seeds {seeds} are' if seeds else 'no run of it is'
    raise AdaptError(
        f'Records depend on the seed, but the config fixes none, and {found} using the folder. '
        'Add --cfg-options randomness.seed=N here and to the run, or start the run first.'
    )


def _val_namespace(cfg: Config, hook: FrameCacheHook, seed: int) -> Namespace | None:
    if cfg.get('val_dataloader') is None:
        return None
    loader: Any = Runner.build_dataloader(cfg.val_dataloader, seed=seed)
    namespace = hook.namespace(loader.dataset, seed, for_val=True)
    return namespace if any(namespace.splits) else None
