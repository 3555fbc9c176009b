"""``mmadapt plot-lr``: draw a config's learning-rate schedule without building its model."""

from __future__ import annotations

import argparse
import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from mmadapt._cli.batch_size import batch_size_hooks
from mmadapt._cli.config import add_config_arguments, load_config
from mmadapt._cli.lr_hooks import HookCannotRunError, follow_hooks, lr_hook_specs
from mmadapt._cli.lr_trace import Follow, is_epoch_based, scheduler_cfgs, trace_lrs
from mmadapt._core.errors import AdaptError
from mmadapt._core.paths import expand_path
from mmadapt._core.recipe import type_name
from mmadapt._core.sizes import is_unset

_NOT_DRAWN = 'The real LR may differ from the drawn one:'


def add_parser(subparsers: Any) -> None:
    summary = "draw a config's learning-rate schedule, without building the model"
    parser = subparsers.add_parser('plot-lr', help=summary, description=summary)
    add_config_arguments(parser)
    parser.add_argument(
        '--out', required=True, metavar='FILE', help='the picture to write: .png, .svg, .pdf, ...'
    )
    parser.add_argument(
        '--epoch-length',
        type=_iterations,
        metavar='N',
        help='iterations in an epoch (default: counted from the data set, for one rank)',
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    out = Path(expand_path(args.out))
    figure = _blank_figure(out)
    cfg = load_config(args)
    by_epoch = is_epoch_based(cfg)
    needs_length = by_epoch or any(s.get('convert_to_iter_based') for s in scheduler_cfgs(cfg))
    known_length = args.epoch_length or (_count_batches(cfg) if needs_length else None)
    epoch_length = known_length or 1
    curves, hook_notes = _trace_with_hooks(cfg, known_length)

    axes = figure.subplots()
    for name, lrs in curves.items():
        # The last LR is repeated so that it too is drawn as lasting for one step.
        steps = np.arange(len(lrs) + 1) / (epoch_length if by_epoch else 1)
        axes.plot(steps, np.append(lrs, lrs[-1]), drawstyle='steps-post', label=name)
        print(
            f'{name}: first {lrs[0]:.4g}, highest {lrs.max():.4g}, last {lrs[-1]:.4g}, '
            f'over {len(lrs):,} iterations'
        )
    axes.set(
        title=Path(args.config).stem,
        xlabel=f'epoch ({epoch_length:,} iterations each)' if by_epoch else 'iteration',
        ylabel='learning rate',
        xlim=(0, steps[-1]),
        ylim=(0, None),
    )
    if any(note.startswith(_NOT_DRAWN) for note in hook_notes):
        axes.set_title(f'{axes.get_title()}\n(without the hooks that may set the LR)')
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        axes.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, format=_format(out), dpi=110)
    print(f'Wrote {out}', *hook_notes, *_caveats(cfg), sep='\n')


def _iterations(text: str) -> int:
    try:
        number = float(text.replace(',', ''))
    except ValueError:
        number = 0.0
    if number < 1 or not number.is_integer():
        raise argparse.ArgumentTypeError(f'{text!r} is not a whole number of 1 or more')
    return int(number)


def _format(out: Path) -> str:
    return out.suffix[1:].lower() or 'png'


def _blank_figure(out: Path) -> Any:
    """Made first, so that a picture that cannot be written fails before the data set is read."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise AdaptError('plot-lr needs matplotlib: pip install matplotlib') from None
    figure = Figure(figsize=(7, 3.6), layout='constrained')
    formats = figure.canvas.get_supported_filetypes()
    if _format(out) not in formats:
        raise AdaptError(f'--out {out} is not a picture. End it in one of: {", ".join(formats)}.')
    return figure


def _count_batches(cfg: Config) -> int:
    remedy = 'Give --epoch-length N to plot without the data.'
    if not cfg.get('train_dataloader'):
        raise AdaptError(f'The config has no train_dataloader. {remedy}')
    try:
        with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
            batches = len(Runner.build_dataloader(copy.deepcopy(cfg.train_dataloader), seed=0))
    except Exception as error:
        raise AdaptError(
            f'Cannot count the training batches ({type(error).__name__}: {error}). {remedy}'
        ) from error
    if batches == 0:
        raise AdaptError(f'The training loader has no batches. {remedy}')
    return batches


def _trace_with_hooks(cfg: Config, length: int | None) -> tuple[dict[str, np.ndarray], list[str]]:
    """The curves, and what there is to say about hooks that may set the LR."""
    curves = _trace(cfg, length or 1)
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        specs = lr_hook_specs(cfg)
        if specs is None:
            return curves, []
        names = ', '.join(name for name in map(type_name, specs) if name != 'ParamSchedulerHook')
        try:
            if len(curves) > 1 and names:
                raise HookCannotRunError('the config has several optimizers')
            curves = _trace(cfg, length or 1, partial(follow_hooks, specs, length))
        except HookCannotRunError as error:
            remedy = ' If it needs the length of an epoch, give --epoch-length.' * (length is None)
            problem = f'{names} may set the LR, and cannot run outside a real run ({error}).'
            return curves, [f'{_NOT_DRAWN} {problem}{remedy}']
    if not names:
        return curves, ['The config has no ParamSchedulerHook, so its schedulers never step.']
    return curves, [f'Drawn with {names}, run on one parameter group and without validation.']


def _trace(cfg: Config, epoch_length: int, follow: Follow | None = None) -> dict[str, np.ndarray]:
    try:
        traces = trace_lrs(cfg, epoch_length, follow=follow)
        curves = {name: np.fromiter(trace, dtype=float) for name, trace in traces.items()}
    except (ArithmeticError, AssertionError, TypeError, ValueError) as error:
        # Stock schedulers reject their options with any of these.
        raise AdaptError(f'The schedule cannot run: {error}') from error
    if not all(len(lrs) for lrs in curves.values()):
        raise AdaptError('The config trains for 0 iterations, so there is nothing to draw.')
    return curves


def _caveats(cfg: Config) -> list[str]:
    """The ways in which a real run of this config can leave the drawn curve."""
    modes = [hook.get('mode', 'full') for hook in batch_size_hooks(cfg)]
    notes = []
    if not all(map(is_unset, modes)):
        notes.append(
            "This is the schedule at the configured batch size. For AutoBatchSizeHook's choice, "
            'plot adapted_config.py from the work directory.'
        )
    if (cfg.get('auto_scale_lr') or {}).get('enable'):
        notes.append('auto_scale_lr is applied for one rank.')
    if any('ReduceOnPlateau' in str(each.get('type')) for each in scheduler_cfgs(cfg)):
        notes.append('ReduceOnPlateau depends on validation results, so its drops are not drawn.')
    return notes
