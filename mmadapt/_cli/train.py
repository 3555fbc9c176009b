"""``mmadapt train``: one training command for every toolbox."""

from __future__ import annotations

import argparse
from typing import Any

from mmengine.config import Config

from mmadapt._cli.config import add_config_arguments, build_runner, load_config
from mmadapt._cli.launcher import (
    close_process_group,
)
from mmadapt._cli.resume import make_resumable, overridden_settings
from mmadapt._cli.training_flags import add_training_arguments, apply_training_arguments
from mmadapt._core.paths import expand_path
from mmadapt._core.recipe import hook_specs
from mmadapt._faults.hook import is_fault_tolerance
from mmadapt._faults.options import parse_max_time
from mmadapt._resume.newest import checkpoint_folders, newest_checkpoint


def add_parser(subparsers: Any) -> None:
    summary = "train a config of any toolbox, as the toolbox's own train.py would"
    parser = subparsers.add_parser('train', help=summary, description=summary)
    add_config_arguments(parser)
    add_training_arguments(parser)
    parser.add_argument('--work-dir', metavar='D', help='the folder for logs and checkpoints')
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='PATH',
        help='resume from PATH, or from the latest checkpoint in the work directory',
    )
    parser.add_argument(
        '--max-time',
        metavar='TIME',
        help='save and exit before this much time has passed, such as 11h30m or 11:30:00',
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    runner = build_runner(configure(args))
    make_resumable(runner, overridden_settings(args))
    try:
        runner.train()
    except SystemExit:  # FaultToleranceHook has stopped all ranks together.
        close_process_group()
        raise
    close_process_group()


def configure(args: argparse.Namespace) -> Config:
    """Load the config and apply the flags, which win over ``--cfg-options``."""
    cfg = load_config(args)
    apply_training_arguments(cfg, args)
    if args.max_time is not None:
        _set_max_time(cfg, args.max_time)
    if args.resume is not None:
        _resume(cfg, args.resume)
    return cfg


def _set_max_time(cfg: Config, max_time: str) -> None:
    parse_max_time(max_time, '--max-time')
    hooks: list[Any] = [spec for _, spec in hook_specs(cfg) if is_fault_tolerance(spec)]
    for hook in hooks:
        hook['max_time'] = max_time
    if not hooks:
        hook = dict(type='mmadapt.FaultToleranceHook', max_time=max_time)
        cfg.custom_hooks = [*(cfg.get('custom_hooks') or []), hook]


def _resume(cfg: Config, checkpoint: str) -> None:
    if checkpoint != 'auto':
        cfg.resume, cfg.load_from = True, expand_path(checkpoint)
    elif not cfg.get('load_from') or _has_checkpoint(cfg):
        # Otherwise this is the run's first start, which needs the weights in load_from.
        cfg.resume, cfg.load_from = True, None


def _has_checkpoint(cfg: Config) -> bool:
    out_dirs = (spec.get('out_dir') for _, spec in hook_specs(cfg))
    folders = checkpoint_folders(cfg.work_dir, out_dirs)
    # The Runner's log names the damaged ones.
    return newest_checkpoint(folders, lambda _: None, but=cfg.load_from) is not None
