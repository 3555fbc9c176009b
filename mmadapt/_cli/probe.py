"""``mmadapt probe``: the hook's decision without the training, and what the run will wait for."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt import AutoBatchSizeHook, FrameCacheHook
from mmadapt._cli.batch_size import batch_size_hooks, set_hook_mode
from mmadapt._cli.config import add_config_arguments, build_runner, load_config
from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import is_unset
from mmadapt._engine.config import buildable_recipe
from mmadapt._engine.loader import rebuild_loader, stop_train_workers
from mmadapt._engine.view import RunnerView

_LOADER_ROUNDS = 6
_LOADER_SECONDS = 15


def add_parser(subparsers: Any) -> None:
    summary = 'choose the batch size without training, and find the bottleneck'
    parser = subparsers.add_parser('probe', help=summary, description=summary)
    add_config_arguments(parser)
    parser.add_argument(
        '--json', action='store_true', help='print one JSON object, and log to stderr'
    )
    parser.add_argument(
        '--work-dir', metavar='D', help="the folder for the results (default: probe/ in the run's)"
    )
    parser.set_defaults(run=run)


class _Decided(Exception):
    pass


class _StopBeforeTraining(Hook):
    priority = 'LOWEST'

    def before_train(self, runner: Runner) -> None:
        raise _Decided


def run(args: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        result = _probe(_configure(args))
    if args.json:
        print(json.dumps(result, indent=2))
        return
    print(
        f'\nBatch size {result["configured_batch_size"]} -> {result["batch_size"]}, limited by '
        f'{result["limited_by"]}. The recipe for it is {result["adapted_config"]}\n'
        f'The device takes {result["device_samples_per_second"]:.1f} samples/s and the loader '
        f'gives {result["loader_samples_per_second"]:.1f}.\n'
        f'The bottleneck is the {result["bottleneck"]}. {result["advice"]}'
    )


def _configure(args: argparse.Namespace) -> Config:
    cfg = load_config(args)
    if args.work_dir is None:
        # The run's own folder may hold the decision of a run that is under way.
        cfg.work_dir = os.path.join(cfg.work_dir, 'probe')
    if cfg.get('resume'):
        cfg.resume = False
    if all(is_unset(hook.get('mode', 'full')) for hook in batch_size_hooks(cfg)):
        set_hook_mode(cfg, 'full')
    return cfg


def _probe(cfg: Config) -> dict[str, Any]:
    runner = build_runner(cfg)
    runner.register_hook(_StopBeforeTraining())
    with suppress(_Decided):
        runner.train()
    choice = RunnerView(runner).hooks(AutoBatchSizeHook)[0].choice
    if choice is None:
        raise AdaptError('Memory cannot be measured here. It needs CUDA, or the CPU under Linux.')

    decision, device_speed = choice.decision, choice.samples_per_second
    stop_train_workers(runner)
    spec = buildable_recipe(runner.cfg)['train_dataloader']
    loader = rebuild_loader(runner, spec, runner.train_dataloader)
    loader_speed = decision.batch_size * _batches_per_second(loader)
    starved = loader_speed < device_speed
    return {
        **decision.to_plain(),
        'adapted_config': os.path.join(runner.work_dir, 'adapted_config.py'),
        'device_samples_per_second': device_speed,
        'loader_samples_per_second': loader_speed,
        'bottleneck': 'loader' if starved else 'device',
        'advice': _advice(runner, loader, spec, starved),
    }


def _batches_per_second(loader: DataLoader) -> float:
    """The loader's pace over whole rounds of its workers, after the round that starts them."""
    workers = max(loader.num_workers, 1)
    times = [time.perf_counter()]
    for count, _ in enumerate(loader, start=1):
        times.append(time.perf_counter())
        rounds, partial = divmod(count, workers)
        long_enough = rounds >= _LOADER_ROUNDS or times[-1] - times[0] > _LOADER_SECONDS
        if rounds >= 2 and not partial and long_enough:
            break
    steady = times[workers:] if len(times) > 2 * workers else times
    return (len(steady) - 1) / (steady[-1] - steady[0])


def _advice(runner: Runner, loader: DataLoader, spec: dict[str, Any], starved: bool) -> str:
    if not starved and loader.num_workers:
        return 'A faster loader would not help; mixed precision or more devices would.'
    remedies = []
    if starved and 'DecordDecode' in str(spec['dataset']):
        cached = RunnerView(runner).hooks(FrameCacheHook)
        remedies.append(
            'This was measured without the cache: `mmadapt cache fill` makes every read a hit.'
            if cached
            else 'The pipeline decodes video, which mmadapt.FrameCacheHook does far less often.'
        )
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    )
    if loader.num_workers < cores:
        remedies.append(f'Raise num_workers from {loader.num_workers}; there are {cores} cores.')
    else:
        remedies.append(
            f'All {cores} cores have a worker, so use more cores or cheaper transforms.'
        )
    return ' '.join(remedies)
