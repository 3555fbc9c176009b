"""``mmadapt probe``: the hook's decision without the training, and what the run will wait for."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmadapt import AutoBatchSizeHook
from mmadapt._cli.config import add_config_arguments, build_runner, load_config
from mmadapt._cli.launcher import close_process_group
from mmadapt._cli.quiet import Progress, within_lines
from mmadapt._cli.training_flags import add_training_arguments, apply_training_arguments
from mmadapt._core.errors import AdaptError
from mmadapt._engine.loader import stop_train_workers
from mmadapt._engine.view import RunnerView
from mmadapt._video.forecast import forecast

_MOST_LINES = 38  # The progress and a blank line come before them.


def add_parser(subparsers: Any) -> None:
    summary = 'choose the batch size without training, and find the bottleneck'
    parser = subparsers.add_parser('probe', help=summary, description=summary)
    add_config_arguments(parser)
    add_training_arguments(parser)
    parser.add_argument('--json', action='store_true', help='print the answer as one JSON object')
    parser.add_argument(
        '--verbose', action='store_true', help="also print the Runner's log (to stderr with --json)"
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
    progress = Progress(is_verbose=args.verbose)
    with redirect_stdout(sys.stderr) if args.json else nullcontext(), progress.hiding_output():
        result, sections = _probe(_configure(args), progress)
    if is_main_process():
        warnings = [text.splitlines() for text in progress.warnings]
        if args.json:
            print(json.dumps(result, indent=2))
            sys.stderr.writelines(f'{line}\n' for lines in warnings for line in lines)
        elif args.verbose:
            print('', *(line for lines in sections for line in lines), sep='\n')
        else:
            print('', *within_lines([*warnings, *sections], _MOST_LINES), sep='\n')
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


def _probe(cfg: Config, progress: Progress) -> tuple[dict[str, Any], list[list[str]]]:
    """The findings, as plain values and as sections of text."""
    progress.say('Building the model')
    runner = build_runner(cfg)
    runner.register_hook(_StopBeforeTraining())
    progress.say(', loading the data, measuring')
    with suppress(_Decided), progress.following(runner.logger):
        runner.train()
    stop_train_workers(runner)
    hook = next(iter(RunnerView(runner).hooks(AutoBatchSizeHook)), None)
    if hook is None or hook.choice is None or hook.estimate is None:
        raise AdaptError(
            'Nothing was measured. Give probe the original config, and not one with StepPlanHook, '
            'and run it on a CUDA device or on the CPU under Linux.'
        )
    path = os.path.join(runner.work_dir, 'adapted_config.py')
    result = {
        **hook.choice.decision.to_plain(),
        'adapted_config': path,
        'device_samples_per_second': hook.estimate.device_samples_per_second,
        'loader_samples_per_second': hook.estimate.loader_samples_per_second,
        'estimated_seconds': hook.estimate.seconds,
        'estimated_validation_seconds': hook.estimate.validation_seconds,
        'bottleneck': hook.estimate.bottleneck,
        'advice': hook.estimate.advice,
    }
    sections = [*hook.summary]
    if cache := forecast(runner):
        result['frame_cache'] = cache.data
        sections.append(cache.lines)
    sections.append([f'To train with these settings and no probe, use {path}'])
    return result, sections
