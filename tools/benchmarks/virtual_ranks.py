"""What keeping a recipe costs a model that needs none of its safeguards, and what lockstep costs.

Usage: python tools/benchmarks/virtual_ranks.py {step,checks,memory,lockstep} [MODEL ...]

    step      An update in pieces, against the same plan under an earlier commit.
    checks    The share of a run that auto's comparisons take, when its piece is the larger one.
    memory    The resident memory that 1,024 virtual ranks on a million samples add.
    lockstep  An update of a model with SyncBatchNorm in lockstep, against one in a single piece.

It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import plans
import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, PARAM_SCHEDULERS
from torch import nn

from mmadapt._batch.plan import comparison
from mmadapt._batch.plan.checks import _is_scheduled
from mmadapt._memory.host import resident_bytes
from mmadapt._memory.limit import trim_heap

ROOT = Path(__file__).parents[2]
MOST_STEP_RATIO, MOST_CHECKS_SHARE, MOST_MIB = 1.02, 0.01, 200
RECOVERY = dict(type='mmadapt.OOMRecoveryHook')


def plan(total: int, size: int, **options: Any) -> list[dict]:
    hook = dict(type='mmadapt.StepPlanHook', global_batch_size=total, piece_size=size, **options)
    return [hook, RECOVERY]


def median_ratio(first: plans.Process, second: plans.Process, rounds: int) -> float:
    """They take turns, and swap places, so that the machine's drift falls on both alike."""
    ratios = []
    for turn in range(rounds + 1):
        seconds = {run: run.update() for run in (first, second)[:: (-1) ** turn]}
        ratios.append(seconds[first] / seconds[second])
    first.close()
    second.close()
    return statistics.median(ratios[1:])


def importer_of(commit: str, folder: Path) -> Callable[[], None]:
    """Gives what makes a forked process use that commit's mmadapt."""
    archive = folder / 'code.tar'
    subprocess.run(['git', '-C', ROOT, 'archive', '-o', archive, commit, 'mmadapt'], check=True)
    subprocess.run(['tar', '-xf', archive, '-C', folder], check=True)

    def use_it() -> None:
        for registry in (HOOKS, PARAM_SCHEDULERS):
            for name, kind in [*registry.module_dict.items()]:
                if kind.__module__.startswith('mmadapt'):
                    del registry.module_dict[name]
        for name in [name for name in sys.modules if name.partition('.')[0] == 'mmadapt']:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        assert Path(importlib.import_module('mmadapt').__file__).is_relative_to(folder)

    return use_it


def step(name: str, folder: Path, args: argparse.Namespace) -> bool:
    cfg, devices, size = plans.recipe(name, folder)
    hooks = plan(devices * size, size)
    then = plans.Process(cfg, hooks, first=importer_of(args.commit, folder))
    ratio = median_ratio(plans.Process(cfg, hooks), then, args.rounds)
    print(f'{name}, {devices} x {size}: an update takes {ratio:.3f} times that of {args.commit}')
    return ratio <= MOST_STEP_RATIO


def checks(name: str, folder: Path, args: argparse.Namespace) -> bool:
    cfg, devices, size = plans.recipe(name, folder)
    runner, _ = plans.prepare(cfg, plan(devices * size, devices * size, recipe_batch_size=size))
    compare, comparisons, updates = comparison.Comparison.difference, [], []

    def timed(*given: Any) -> str:
        start = time.perf_counter()
        compare(*given)
        comparisons.append(time.perf_counter() - start)
        return ''  # A run that goes back to the recipe's pieces compares no more.

    comparison.Comparison.difference = timed
    for batch in itertools.islice(runner.train_dataloader, 4):
        before, start = sum(comparisons), time.perf_counter()
        runner.train_loop.run_iter(0, batch)
        updates.append(time.perf_counter() - start - (sum(comparisons) - before))
    comparison.Comparison.difference = compare
    cost = statistics.median(comparisons) / statistics.median(updates)
    shares = {
        length: cost * sum(_is_scheduled(at, length) for at in range(length)) / length
        for length in (1000, 10_000, 100_000)
    }
    listed = ', '.join(f'{share:.2%} of {length:,} iterations' for length, share in shares.items())
    print(f'{name}, {devices} x {size}: a comparison takes {cost:.2f} updates, which is {listed}')
    return shares[10_000] < MOST_CHECKS_SHARE


def lockstep(name: str, folder: Path, args: argparse.Namespace) -> bool:
    cfg, devices, size = plans.recipe(name, folder)
    cfg.sync_bn, total = 'torch', devices * size
    together = plans.Process(cfg, plan(total, size, lockstep=True))
    ratio = median_ratio(together, plans.Process(cfg, plan(total, total)), args.rounds)
    print(f'{name}, {devices} x {size}: lockstep takes {ratio:.2f} times as long as one piece')
    return True


class Million:
    metainfo: Any = {}  # noqa: RUF012

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> dict:
        return dict(inputs=torch.randn(8))


class Small(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict:
        return dict(loss=self.layers(inputs).square().mean())


class Batches(torch.utils.data.BatchSampler):
    """With a batch sampler of its own, a recipe needs a sampler for each virtual rank."""


def memory(folder: Path) -> bool:
    loader = dict(
        batch_size=2,
        dataset=dict(type=f'{__name__}.Million'),
        sampler=dict(type='DefaultSampler'),
        batch_sampler=dict(type=f'{__name__}.Batches', drop_last=False),
        collate_fn=dict(type='default_collate'),
    )
    settings = dict(
        model=dict(type=f'{__name__}.Small'),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        work_dir=str(folder),
        log_level='ERROR',
    )
    for ranks in (1, 1024):  # The first run only loads the libraries.
        trim_heap()
        before, resident = resident_bytes(), []
        runner, _ = plans.prepare(Config(settings), plan(2 * ranks, 2))
        for batch in itertools.islice(runner.train_dataloader, 2):
            runner.train_loop.run_iter(0, batch)
            resident.append(resident_bytes())
    added = (max(resident) - before) / 2**20
    print(f'1,024 virtual ranks on a million samples add {added:.0f} MiB of resident memory')
    return added < MOST_MIB


def main() -> None:
    timed = {each.__name__: each for each in (step, checks, lockstep)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('what', choices=[*timed, 'memory'])
    parser.add_argument('models', nargs='*', default=['resnet'], metavar='MODEL')
    parser.add_argument('--rounds', type=int, default=16)
    parser.add_argument('--commit', default='b53afea')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == 'memory':
            sys.exit(not memory(Path(folder)))
        folders = [Path(tempfile.mkdtemp(dir=folder)) for _ in args.models]
        met = [timed[args.what](name, own, args) for name, own in zip(args.models, folders)]
    sys.exit(not all(met))


if __name__ == '__main__':
    main()
