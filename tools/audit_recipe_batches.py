"""Find the batch of every training config of the four toolboxes, however it is stored.

For each mode on 1, 2 and 8 devices, a config is right if the planned run has the global batch that
the config's files state, and at every step the LR that stock mmengine gives on the recipe's own
devices. No model is built, so what ``exact`` finds out by running one is not covered.

Each config is also stored in other ways (recipe_forms.py), and shortened under ``finetune``
(recipe_lengths.py).

Usage: python tools/audit_recipe_batches.py [--sample N] [--out FILE] [--resume]
"""

from __future__ import annotations

import argparse
import random
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.registry import DefaultScope

import mmadapt.compat  # noqa: F401
from mmadapt import AutoBatchSizeHook
from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._batch.plan.planned_recipe import planned_recipe
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import choose_target
from mmadapt._core.index import RecipeIndex
from mmadapt._core.origin import find_origin
from mmadapt._core.recipe import check_supported, configured_batch_size, with_batch_size
from mmadapt._core.recipe_batch import RecipeBatch, find_recipe_batch
from mmadapt._engine.config import read_recipe

sys.path.insert(0, str(Path(__file__).parents[1]))
from tools.audit_recipes import config_files, trace
from tools.recipe_forms import judge_forms, recognition_times
from tools.recipe_lengths import judge_lengths

CASES = {f'{mode} on {n}': (mode, n) for mode in ('auto', 'exact') for n in (1, 2, 8)}
EPOCH_LENGTH = 20
SCHEDULE_KEYS = (
    *('train_dataloader', 'train_cfg', 'optim_wrapper'),
    *('param_scheduler', 'auto_scale_lr', 'default_scope'),
)
Verdicts = dict[str, tuple[str, str]]


def audit(path: Path) -> tuple[RecipeBatch | None, Verdicts]:
    """The recipe's batch, and for each case 'right', 'stated' or 'wrong' with the reason."""
    try:
        cfg = Config.fromfile(path, import_custom_modules=False)
    except Exception:
        return None, {}
    recipe = read_recipe(cfg)
    if not all(recipe.get(key) for key in ('train_dataloader', 'train_cfg', 'optim_wrapper')):
        return None, {}
    try:
        check_supported(recipe)
    except AdaptError as error:
        return None, dict.fromkeys(CASES, ('stated', str(error)))
    # With no index, this is what the config's own files state.
    batch = find_recipe_batch(find_origin(layers_of(cfg), RecipeIndex([], [], [])), 1)
    verdicts = judge_forms(path, recipe, batch) if 'model' in recipe else {}
    # At k = 1 the other parts stay as they are, and walking them is most of the work.
    schedule = Config({key: cfg[key] for key in SCHEDULE_KEYS if key in cfg})
    with DefaultScope.overwrite_default_scope(recipe.get('default_scope')):
        verdicts.update(judge_lengths(cfg))
        for name, case in CASES.items():
            no_clue = 'stated', 'no clue, so the configured batch is used'
            verdicts[name] = judge(schedule, recipe, batch, *case) if batch.source else no_clue
    return batch, verdicts


def judge(
    cfg: Config, recipe: dict[str, Any], batch: RecipeBatch, mode: str, devices: int
) -> tuple[str, str]:
    target = choose_target(batch, None, devices)
    if target.reason != 'recipe':
        return 'stated', f'{batch}: {target.explanation}'
    if mode == 'exact' and batch.devices % devices and 'SyncBN' not in str(recipe['model']):
        return 'stated', f'{batch}: {devices} ranks split a device, which BatchNorm would notice'

    share = batch.global_batch_size // devices
    plan = dict(global_batch_size=batch.global_batch_size, piece_size=min(batch.batch_size, share))
    size = configured_batch_size(recipe)
    decision = Decision(mode, size, share, 1.0, 1.0, None, 'recipe', devices)
    decision.recipe, decision.plan = asdict(batch), plan
    options = AutoBatchSizeHook(mode=mode)._options
    runner = SimpleNamespace(cfg=cfg, hooks=[], model=torch.nn.Module())
    planned = planned_recipe(runner, Choice(decision, 1, False), options).config

    if configured_batch_size(planned) * devices != batch.global_batch_size:
        return 'wrong', f'the global batch is {configured_batch_size(planned) * devices}'
    if planned['optim_wrapper'] != recipe['optim_wrapper']:
        return 'wrong', 'the optimizer differs'
    loader = with_batch_size(recipe['train_dataloader'], batch.batch_size)
    expected = trace({**recipe, 'train_dataloader': loader}, EPOCH_LENGTH, batch.devices)
    found = trace(planned, EPOCH_LENGTH, devices)
    same = all(np.array_equal(found[name], lrs) for name, lrs in expected.items())
    return ('right', '') if same else ('wrong', 'the LR differs')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--sample', type=int, metavar='N', help='a seeded sample of N files')
    parser.add_argument('--out', type=Path, default=Path('work_dirs/recipe-batches.tsv'))
    parser.add_argument('--resume', action='store_true', help='skip the files that --out has')
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    files = config_files()
    names = random.Random(0).sample(sorted(files), args.sample) if args.sample else files
    args.out.parent.mkdir(parents=True, exist_ok=True)
    done = {row[2] for row in read_rows(args.out)} if args.resume else set()
    with args.out.open('a' if args.resume else 'w', buffering=1) as out:
        for name in (name for name in names if name not in done):
            batch, verdicts = audit(files[name])
            rows = (f'{v}\t{case}\t{name}\t{batch}\t{why}\n' for case, (v, why) in verdicts.items())
            out.write(''.join(rows))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for verdict, case, *_ in read_rows(args.out):
        counts[case][verdict] += 1
    for case, count in counts.items():
        total = sum(count.values())
        shares = (f'{count[v]} {v} ({count[v] / total:.1%})' for v in ('right', 'stated', 'wrong'))
        print(f'{case}: {", ".join(shares)}')
    print(f'Each case is listed in {args.out}. Recognising a config took {recognition_times()}.')
    return int(any(count['wrong'] for count in counts.values()))


def read_rows(path: Path) -> list[list[str]]:
    return [line.split('\t') for line in path.read_text().splitlines()] if path.exists() else []


if __name__ == '__main__':
    sys.exit(main())
