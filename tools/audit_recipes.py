"""Rescale every training config of the four toolboxes, and check the LR that comes out.

Each recipe is rescaled at k = 1/4 and k = 4, and its real schedulers are stepped through the whole
run. It is right if the run sees as many samples, and if at every step the LR is sqrt(k) times the
original's at the same number of samples seen, within 1% and two steps of the coarser run.

Usage: python tools/audit_recipes.py [--sample N] [--out FILE]
"""

from __future__ import annotations

import argparse
import functools
import math
import random
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.registry import DefaultScope
from scipy.ndimage import maximum_filter1d, minimum_filter1d

import mmadapt.compat  # noqa: F401
from mmadapt._cli.lr_trace import trace_lrs
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import check_supported, configured_batch_size
from mmadapt._core.rescale import rescale
from mmadapt._engine.config import lineage, read_recipe
from mmadapt._engine.packages import package_folder

TOOLBOXES = ('mmpretrain', 'mmdet', 'mmseg', 'mmaction')
SCALES = (0.25, 4.0)
TOLERANCE = 0.01
VERDICTS = ('right', 'refused', 'wrong')


def config_files() -> dict[str, Path]:
    folders = {name: Path(str(package_folder(name))) / '.mim/configs' for name in TOOLBOXES}
    return {
        f'{name}::{path.relative_to(folder)}': path
        for name, folder in folders.items()
        for path in sorted(folder.rglob('*.py'))
        if '_base_' not in path.parts
    }


def audit(path: Path) -> tuple[str, str]:
    """One of VERDICTS and the reason, or 'skipped' for a file that cannot train as it is."""
    try:
        recipe = read_recipe(Config.fromfile(path, import_custom_modules=False))
    except Exception as error:
        return 'skipped', f'mmengine cannot read it: {type(error).__name__}'
    if not all(recipe.get(key) for key in ('train_dataloader', 'train_cfg', 'optim_wrapper')):
        return 'skipped', 'it does not train'
    try:
        check_supported(recipe)
        with DefaultScope.overwrite_default_scope(recipe.get('default_scope')):
            problems = [problem for scale in SCALES if (problem := compare(recipe, scale))]
    except AdaptError as error:
        return 'refused', str(error)
    except Exception as error:
        return 'wrong', repr(error)
    return ('wrong', '; '.join(problems)) if problems else ('right', '')


def compare(recipe: dict[str, Any], scale: float) -> str | None:
    # Without the data, an epoch is as long as keeps the run near 20,000 iterations.
    epochs = recipe['train_cfg'].get('max_epochs') or 1
    length = 4 * min(max(5000 // epochs, 25), 500)
    new_length = round(length / scale)
    factor = math.sqrt(scale)
    # Where a rank's batch cannot shrink by 4, fewer ranks make up for it.
    size = max(round(configured_batch_size(recipe) * scale), 1)
    ranks = scale * configured_batch_size(recipe) / size
    run_length = (epochs * length, epochs * new_length)
    adapted = rescale(recipe, size, scale, factor, run_length=run_length, lineage=lineage).config
    for name, original in trace(recipe, length, 1).items():
        if problem := difference(original, trace(adapted, new_length, ranks)[name] / factor, scale):
            return f'k = {scale:g}: {problem}'
    return None


def difference(original: np.ndarray, adapted: np.ndarray, scale: float) -> str | None:
    if abs(len(adapted) * scale - len(original)) > max(scale, 1) / 2:
        return f'{len(adapted)} steps do not see the samples of {len(original)}'
    window = 2 * math.ceil(2 * max(scale, 1)) + 1
    same_samples = np.minimum((np.arange(len(adapted)) * scale).astype(int), len(original) - 1)
    low = minimum_filter1d(original, window, mode='nearest')[same_samples]
    high = maximum_filter1d(original, window, mode='nearest')[same_samples]
    # A curve that starts or ends near 0 gets nearer in finer steps: by at most one step's change.
    edges = [abs(original[1] - original[0]), abs(original[-1] - original[-2])]
    low[same_samples < window // 2] -= edges[0]
    low[same_samples >= len(original) - window // 2] -= edges[1]
    off = (adapted < low * (1 - TOLERANCE)) | (adapted > high * (1 + TOLERANCE)) | np.isnan(adapted)
    if not off.any():
        return None
    step = int(off.argmax())
    return f'step {step} has LR / f = {adapted[step]:.4g}, not {original[same_samples[step]]:.4g}'


class Schedule(dict):
    """The part of a recipe that decides its LR. Hundreds of recipes share each."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


def trace(recipe: dict[str, Any], epoch_length: int, ranks: float) -> dict[str, np.ndarray]:
    lengths = {key: recipe['train_cfg'].get(key) for key in ('max_epochs', 'max_iters')}
    schedule = Schedule(
        train_cfg=lengths,
        optim_wrapper=dict(optimizer=recipe['optim_wrapper']['optimizer']),
        param_scheduler=recipe.get('param_scheduler'),
        default_scope=recipe.get('default_scope'),
    )
    if (recipe.get('auto_scale_lr') or {}).get('enable'):
        loader = dict(batch_size=configured_batch_size(recipe))
        schedule.update(auto_scale_lr=recipe['auto_scale_lr'], train_dataloader=loader)
    else:
        ranks = 1
    return _trace(schedule, epoch_length, ranks)


@functools.lru_cache(maxsize=256)
def _trace(schedule: Schedule, epoch_length: int, ranks: Any) -> dict[str, np.ndarray]:
    traces = trace_lrs(schedule, epoch_length, world_size=ranks)
    return {name: np.fromiter(lrs, float) for name, lrs in traces.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--sample', type=int, metavar='N', help='a seeded sample of N files')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/recipe-audit.tsv'))
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    files = config_files()
    names = random.Random(0).sample(sorted(files), args.sample) if args.sample else files
    counts: Counter[str] = Counter()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open('w', buffering=1) as out:
        for name in names:
            verdict, reason = audit(files[name])
            counts[verdict] += 1
            print(verdict, name, reason, sep='\t', file=out)
            if verdict in ('refused', 'wrong'):
                print(f'{verdict}: {name}: {reason}', flush=True)
    total = sum(counts[verdict] for verdict in VERDICTS)
    shares = ', '.join(f'{counts[v]} {v} ({counts[v] / total:.1%})' for v in VERDICTS)
    print(f'{total} training configs: {shares}. Each is listed in {args.out}.')
    return 1 if counts['wrong'] else 0


if __name__ == '__main__':
    sys.exit(main())
