"""``mmadapt test``: one evaluation command for every toolbox."""

from __future__ import annotations

import argparse
import os
from typing import Any

from mmengine.config import Config
from mmengine.registry import METRICS

from mmadapt import OOMRecoveryHook
from mmadapt._cli.config import add_config_arguments, build_runner, load_config, toolbox_of
from mmadapt._cli.launcher import (
    add_launcher_arguments,
    apply_launcher_arguments,
    close_process_group,
)
from mmadapt._cli.paths import locate
from mmadapt._cli.tta import enable_tta
from mmadapt._core.errors import AdaptError
from mmadapt._core.paths import expand_path
from mmadapt._engine.view import RunnerView

_PICKLES = ('.pkl', '.pickle')


def add_parser(subparsers: Any) -> None:
    summary = "evaluate a checkpoint of any toolbox, as the toolbox's own test.py would"
    parser = subparsers.add_parser('test', help=summary, description=summary)
    add_config_arguments(parser)
    parser.add_argument('checkpoint', metavar='CHECKPOINT', help='a file or a URL')
    parser.add_argument(
        '--work-dir', metavar='D', help="the folder for the log (default: test/ in the run's)"
    )
    parser.add_argument(
        '--out',
        metavar='FILE',
        help='save the predictions in a .pkl file or, for mmseg, as pictures in a folder',
    )
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    add_launcher_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    cfg = _configure(args)
    out = expand_path(args.out) if args.out else None
    if out and not out.endswith(_PICKLES):
        _save_pictures(cfg, out)
    runner = build_runner(cfg, 'test')
    if not RunnerView(runner).hooks(OOMRecoveryHook):
        runner.register_hook(OOMRecoveryHook())
    if out and out.endswith(_PICKLES):
        # A folder that cannot be made should fail now, not after the last sample.
        os.makedirs(os.path.dirname(os.path.abspath(out)), exist_ok=True)
        # mmdet's own compresses the masks.
        kind = 'mmdet.DumpDetResults' if toolbox_of(cfg) == 'mmdet' else 'DumpResults'
        runner.test_evaluator.metrics.append(METRICS.build(dict(type=kind, out_file_path=out)))
    runner.test()
    close_process_group()


def _configure(args: argparse.Namespace) -> Config:
    cfg = load_config(args)
    apply_launcher_arguments(cfg, args)
    is_remote = '://' in args.checkpoint
    cfg.load_from = args.checkpoint if is_remote else str(locate(args.checkpoint, 'checkpoint'))
    # A resumed run's config says True, which would build the training loop.
    cfg.resume = False
    # The Runner writes its config into the work directory, over any file of the same name.
    dumped = os.path.join(cfg.work_dir, os.path.basename(cfg.filename))
    if args.work_dir is None or os.path.realpath(dumped) == os.path.realpath(cfg.filename):
        cfg.work_dir = os.path.join(cfg.work_dir, 'test')
    if args.tta and cfg.get('test_dataloader'):
        enable_tta(cfg)
    return cfg


def _save_pictures(cfg: Config, folder: str) -> None:
    if toolbox_of(cfg) != 'mmseg':
        raise AdaptError(f'--out {folder} must end in .pkl or .pickle.')
    evaluator = cfg.get('test_evaluator') or []
    for metric in evaluator if isinstance(evaluator, (list, tuple)) else [evaluator]:
        metric.update(output_dir=folder, keep_results=True)
