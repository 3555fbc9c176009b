"""Find the batch of every training config of the four toolboxes, as ``auto`` and ``exact`` do.

For each mode on 1, 2 and 8 devices, a config is right if the planned run has the global batch that
the config's files state, and at every step the LR that stock mmengine gives on the recipe's own
devices. No model is built, so what ``exact`` finds out by running one is not covered.

Usage: python tools/audit_recipe_batches.py [--sample N] [--out FILE]
"""

from __future__ import annotations

import argparse
import random
import sys
import warnings
from collections import Counter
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
from mmadapt._batch.plan.inheritance import read_inheritance
from mmadapt._batch.plan.planned_recipe import planned_recipe
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import choose_target
from mmadapt._core.origin import RecipeBatch, find_recipe_batch
from mmadapt._core.recipe import check_supported, configured_batch_size, with_batch_size
from mmadapt._engine.config import read_recipe

sys.path.insert(0, str(Path(__file__).parents[1]))
from tools.audit_recipes import config_files, trace

CASES = [(mode, devices) for mode in ('auto', 'exact') for devices in (1, 2, 8)]
EPOCH_LENGTH = 20
SCHEDULE_KEYS = (
    *('train_dataloader', 'train_cfg', 'optim_wrapper'),
    *('param_scheduler', 'auto_scale_lr', 'default_scope'),
)
Verdicts = dict[tuple[str, int], tuple[str, str]]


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
    batch = find_recipe_batch(recipe, read_inheritance(str(path)), 1)
    if not batch.source:
        return batch, dict.fromkeys(CASES, ('stated', 'no clue, so the configured batch is used'))
    # At k = 1 the other parts stay as they are, and walking them is most of the work.
    cfg = Config({key: cfg[key] for key in SCHEDULE_KEYS if key in cfg})
    with DefaultScope.overwrite_default_scope(recipe.get('default_scope')):
        return batch, {case: judge(cfg, recipe, batch, *case) for case in CASES}


def judge(
    cfg: Config, recipe: dict[str, Any], batch: RecipeBatch, mode: str, devices: int
) -> tuple[str, str]:
    target = choose_target(batch, recipe, None, devices)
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
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    files = config_files()
    names = random.Random(0).sample(sorted(files), args.sample) if args.sample else files
    counts: dict[tuple[str, int], Counter[str]] = {case: Counter() for case in CASES}
    conflicts = 0
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open('w', buffering=1) as out:
        for name in names:
            batch, verdicts = audit(files[name])
            if batch and batch.source and batch.note:
                conflicts += 1
                print(f'conflict: {name}: {batch} by {batch.source}, though {batch.note}')
            for case, (verdict, reason) in verdicts.items():
                counts[case][verdict] += 1
                print(verdict, *case, name, batch, reason, sep='\t', file=out)
    for (mode, devices), count in counts.items():
        total = sum(count.values())
        shares = ', '.join(
            f'{count[v]} {v} ({count[v] / total:.1%})' for v in ('right', 'stated', 'wrong')
        )
        print(f'{mode} on {devices}: {shares}')
    print(f'{conflicts} configs have clues that conflict. Each case is listed in {args.out}.')
    return int(any(count['wrong'] for count in counts.values()))


if __name__ == '__main__':
    sys.exit(main())
