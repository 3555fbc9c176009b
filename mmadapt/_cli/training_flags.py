"""The flags that change what a run trains or takes. ``train`` and ``probe`` both have them."""

from __future__ import annotations

import argparse

from mmengine.config import Config
from mmengine.device import get_device

from mmadapt._cli.batch_size import add_batch_size_arguments, apply_batch_size_arguments
from mmadapt._cli.launcher import add_launcher_arguments, apply_launcher_arguments
from mmadapt._cli.lr_trace import scheduler_cfgs
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import type_name


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    add_batch_size_arguments(parser)
    parser.add_argument('--amp', action='store_true', help='train with mixed precision')
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help="scale the LR linearly from the config's auto_scale_lr.base_batch_size",
    )
    parser.add_argument('--no-validate', action='store_true', help='train without validating')
    add_launcher_arguments(parser)


def apply_training_arguments(
    cfg: Config, args: argparse.Namespace, default_mode: str | None = None
) -> None:
    apply_launcher_arguments(cfg, args)
    apply_batch_size_arguments(cfg, args, default_mode)
    if args.no_validate:
        _disable_validation(cfg)
    if args.amp:
        _enable_amp(cfg)
    if args.auto_scale_lr:
        _enable_auto_scale_lr(cfg)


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
