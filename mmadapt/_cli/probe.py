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
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt import AutoBatchSizeHook, FrameCacheHook
from mmadapt._batch.plan import explanation
from mmadapt._cli.config import add_config_arguments, build_runner, load_config
from mmadapt._cli.launcher import close_process_group
from mmadapt._cli.training_flags import add_training_arguments, apply_training_arguments
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import with_batch_size
from mmadapt._core.recipe_batch import RecipeBatch
from mmadapt._engine.config import buildable_recipe
from mmadapt._engine.datasets import leaf_datasets
from mmadapt._engine.loader import rebuild_loader, stop_train_workers
from mmadapt._engine.view import RunnerView
from mmadapt._video.forecast import forecast
from mmadapt._video.pipeline.split import decodes_video

_LOADER_ROUNDS = 6
_LOADER_SECONDS = 15


def add_parser(subparsers: Any) -> None:
    summary = 'choose the batch size without training, and find the bottleneck'
    parser = subparsers.add_parser('probe', help=summary, description=summary)
    add_config_arguments(parser)
    add_training_arguments(parser)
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
        result, lines = _probe(_configure(args))
    if is_main_process():
        print(json.dumps(result, indent=2) if args.json else '\n'.join(['', *lines]))
    close_process_group()


def _configure(args: argparse.Namespace) -> Config:
    cfg = load_config(args)
    if args.work_dir is None:
        # The run's own folder may hold the decision of a run that is under way.
        cfg.work_dir = os.path.join(cfg.work_dir, 'probe')
    if cfg.get('resume'):
        cfg.resume = False
    apply_training_arguments(cfg, args, default_mode='full')
    return cfg


def _probe(cfg: Config) -> tuple[dict[str, Any], list[str]]:
    """The findings, as plain values and in words."""
    runner = build_runner(cfg)
    runner.register_hook(_StopBeforeTraining())
    with suppress(_Decided):
        runner.train()
    run = RunnerView(runner)
    choice = next((hook.choice for hook in run.hooks(AutoBatchSizeHook)), None)
    if choice is None:
        raise AdaptError(
            'Nothing was probed. The hook must be on, the config must have no StepPlanHook, and '
            'memory can be measured only on CUDA, and on the CPU under Linux.'
        )

    decision, device_speed = choice.decision, choice.samples_per_second
    stop_train_workers(runner)
    spec = buildable_recipe(runner.cfg)['train_dataloader']
    # The speed of a sample hardly depends on the batch, and a global batch can take minutes.
    size = decision.plan['piece_size'] if decision.plan else decision.batch_size
    loader = rebuild_loader(runner, with_batch_size(spec, size), run.loader())
    loader_speed = size * _batches_per_second(loader)
    starved = loader_speed < device_speed
    seconds = explanation.training_seconds(run, choice) * max(device_speed / loader_speed, 1)
    result = {
        **decision.to_plain(),
        'adapted_config': os.path.join(runner.work_dir, 'adapted_config.py'),
        'device_samples_per_second': device_speed,
        'loader_samples_per_second': loader_speed,
        'estimated_seconds': seconds,
        'bottleneck': 'loader' if starved else 'device',
        'advice': _advice(runner, loader, starved),
    }
    if decision.recipe:
        lines = [
            explanation.describe_origin(RecipeBatch(**decision.recipe)),
            *explanation.describe_plans(decision),
            f'{explanation.describe_plan(choice)} The config for it is {result["adapted_config"]}',
        ]
    else:
        lines = [
            f'Batch size {decision.configured_batch_size} -> {decision.batch_size}, limited by '
            f'{decision.limited_by}. The recipe for it is {result["adapted_config"]}'
        ]
    lines += [
        f'The device takes {device_speed:.1f} samples/s and the loader gives {loader_speed:.1f}. '
        f'Training will take about {explanation.format_duration(seconds)}, without validation.',
        f'The bottleneck is the {result["bottleneck"]}. {result["advice"]}',
    ]
    if cache := forecast(runner):
        result['frame_cache'] = cache.data
        lines += cache.lines
    return result, lines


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


def _advice(runner: Runner, loader: DataLoader, starved: bool) -> str:
    if not starved:
        # With no workers, the device waits for each batch however quickly that is made.
        waits = '' if loader.num_workers else ' With num_workers=0 it also waits for every batch.'
        return f'A faster pipeline would not help; mixed precision or more devices would.{waits}'
    remedies = []
    if any(map(decodes_video, leaf_datasets(loader.dataset))):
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
