"""``mmadapt train``: one training command for every toolbox."""

from __future__ import annotations

import argparse
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from mmadapt._cli.batch_size import add_batch_size_arguments, apply_batch_size_arguments
from mmadapt._cli.config import add_config_arguments, build_runner, load_config
from mmadapt._cli.launcher import (
    add_launcher_arguments,
    apply_launcher_arguments,
    close_process_group,
)
from mmadapt._cli.lr_trace import scheduler_cfgs
from mmadapt._cli.resume import make_resumable, overridden_settings
from mmadapt._core.errors import AdaptError
from mmadapt._core.paths import expand_path
from mmadapt._core.recipe import hook_specs, type_name
from mmadapt._faults.hook import is_fault_tolerance
from mmadapt._faults.options import parse_max_time
from mmadapt._resume.newest import checkpoint_folders, newest_checkpoint


def add_parser(subparsers: Any) -> None:
    summary = "train a config of any toolbox, as the toolbox's own train.py would"
    parser = subparsers.add_parser('train', help=summary, description=summary)
    add_config_arguments(parser)
    add_batch_size_arguments(parser)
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
    parser.add_argument('--amp', action='store_true', help='train with mixed precision')
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help="scale the LR linearly from the config's auto_scale_lr.base_batch_size",
    )
    parser.add_argument('--no-validate', action='store_true', help='train without validating')
    add_launcher_arguments(parser)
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
    apply_launcher_arguments(cfg, args)
    apply_batch_size_arguments(cfg, args)
    if args.max_time is not None:
        _set_max_time(cfg, args.max_time)
    if args.no_validate:
        _disable_validation(cfg)
    if args.amp:
        _enable_amp(cfg)
    if args.auto_scale_lr:
        _enable_auto_scale_lr(cfg)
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


def _disable_validation(cfg: Config) -> None:
    if any('ReduceOnPlateau' in type_name(each) for each in scheduler_cfgs(cfg)):
        raise AdaptError('With --no-validate, ReduceOnPlateau would never act. Drop one of them.')
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None


def _enable_amp(cfg: Config) -> None:
    wrapper = cfg.get('optim_wrapper') or {}
    kind = type_name(wrapper) or 'OptimWrapper'
    if kind not in ('OptimWrapper', 'AmpOptimWrapper') or 'optimizer' not in wrapper:
        found = kind if 'optimizer' in wrapper else 'no optim_wrapper.optimizer'
        raise AdaptError(
            f'--amp needs one optimizer in a plain OptimWrapper, and the config has {found}. '
            'Set up mixed precision in the config instead.'
        )
    if get_device() in ('cpu', 'mps'):
        raise AdaptError(f'--amp needs a GPU or an NPU, and the device is {get_device()}.')
    wrapper['type'] = 'AmpOptimWrapper'
    wrapper.setdefault('loss_scale', 'dynamic')


def _enable_auto_scale_lr(cfg: Config) -> None:
    if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
        raise AdaptError(
            '--auto-scale-lr needs the global batch size that the LR was tuned for. '
            'Add --cfg-options auto_scale_lr.base_batch_size=N.'
        )
    cfg.auto_scale_lr.enable = True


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
