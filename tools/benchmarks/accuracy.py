"""Measure what changing the batch size does to accuracy and training time, on real digits.

A LeNet trains in real Runners at several multiples k of its batch size: through
AutoBatchSizeHook under each lr_scaling, and by hand, with only the batch size and LR changed.
Prints a Markdown table and draws a plot. The digits are MNIST's, by LeCun, Cortes and Burges.

Usage: python tools/benchmarks/accuracy.py [--plot FILE] [--stop-after SECONDS] [--resume]
"""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import math
import sys
import tempfile
import time
import uuid
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from mmengine.runner import Runner
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1]))
from make_demo_data import load_digits

BASE_BATCH = 16
EPOCHS = 5
WARMUP_ITERATIONS = 250  # one epoch at the base batch
# Each LR is the best at the base batch, in steps of 2x, with other seeds than those below.
OPTIMIZERS = {
    'SGD': dict(type='SGD', lr=0.02, momentum=0.9, weight_decay=5e-4),
    'AdamW': dict(type='AdamW', lr=0.008, weight_decay=0.05),
}
SCALES = (0.25, 1, 4, 8, 16)
METHODS = ('hook, sqrt', 'hook, linear', 'hook, none', 'by hand, sqrt', 'by hand, linear')
SEEDS = (0, 1, 2)


class Run(NamedTuple):
    optimizer: str
    scale: float
    method: str
    seed: int


class Result(NamedTuple):
    top1: float
    cpu_seconds: float


@cache
def digit_tensors(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = zip(*load_digits()[split])
    return (torch.tensor(np.stack(pixels))[:, None] / 255 - 0.13) / 0.31, torch.tensor(labels)


@DATASETS.register_module()
class DigitsInMemory(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.images, self.labels = digit_tensors('train')

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(inputs=self.images[index].clone(), labels=int(self.labels[index]))


@MODELS.register_module()
class SmallLeNet(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor, mode: str) -> dict[str, Any]:
        return dict(loss=nn.functional.cross_entropy(self.layers(inputs), labels))


class EpochTimer(Hook):
    """Adds up the process's CPU time in training epochs, which leaves out set-up and the probe."""

    seconds = 0.0

    def before_train_epoch(self, runner: Runner) -> None:
        self.seconds -= time.process_time()

    def after_train_epoch(self, runner: Runner) -> None:
        self.seconds += time.process_time()


def recipe(run: Run, work_dir: str) -> Config:
    cfg = Config(
        dict(
            model=dict(type='SmallLeNet'),
            train_dataloader=dict(
                batch_size=BASE_BATCH,
                dataset=dict(type='DigitsInMemory'),
                sampler=dict(type='DefaultSampler', shuffle=True),
                collate_fn=dict(type='default_collate'),
            ),
            train_cfg=dict(by_epoch=True, max_epochs=EPOCHS),
            optim_wrapper=dict(optimizer=dict(OPTIMIZERS[run.optimizer])),
            param_scheduler=[
                dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=WARMUP_ITERATIONS),
                dict(type='CosineAnnealingLR', convert_to_iter_based=True),
            ],
            default_hooks=dict(checkpoint=None, logger=None),
            randomness=dict(seed=run.seed),
            log_level='ERROR',
            work_dir=work_dir,
            # Runners of one name share their message hub.
            experiment_name=uuid.uuid4().hex,
        )
    )
    size = round(BASE_BATCH * run.scale)
    how, rule = run.method.split(', ')
    if how == 'hook':
        bounds = dict(min_batch_size=size, max_batch_size=size, max_scale=None)
        cfg.custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook', lr_scaling=rule, **bounds)]
    else:
        cfg.train_dataloader.batch_size = size
        cfg.optim_wrapper.optimizer.lr *= math.sqrt(run.scale) if rule == 'sqrt' else run.scale
    return cfg


def train(run: Run) -> Result:
    with tempfile.TemporaryDirectory() as work_dir:
        runner, timer = Runner.from_cfg(recipe(run, work_dir)), EpochTimer()
        runner.register_hook(timer)
        # The benchmark is of the CPU even on a machine with a GPU.
        runner.model.cpu()
        model = runner.train()
    images, labels = digit_tensors('val')
    if runner.iter != EPOCHS * math.ceil(len(DigitsInMemory()) / (BASE_BATCH * run.scale)):
        sys.exit(f'{run} did not train at its batch size.')
    with torch.no_grad():
        correct = model.layers(images).argmax(1) == labels
    return Result(100 * correct.sum().item() / len(labels), timer.seconds)


def canonical(run: Run) -> Run:
    """At k = 1 all the methods are one and the same run."""
    return run._replace(method=METHODS[0]) if run.scale == 1 else run


def collect(log: Path, stop_after: float) -> dict[Run, Result]:
    """Train the runs that the log lacks, and add each to it."""
    rows = map(json.loads, log.read_text().splitlines())
    results = {Run(**row['run']): Result(**row['result']) for row in rows}
    # Every k comes up in turn, so that a change in the machine's load touches all alike.
    grid = itertools.product(SEEDS, OPTIMIZERS, METHODS, SCALES)
    runs = dict.fromkeys(canonical(Run(opt, k, method, seed)) for seed, opt, method, k in grid)
    start = time.monotonic()
    for run in runs:
        if run in results:
            continue
        if time.monotonic() - start > stop_after:
            sys.exit(f'Stopped after {len(results)} of {len(runs)} runs. Go on with --resume.')
        result = results[run] = train(run)
        with log.open('a') as file:
            print(json.dumps(dict(run=run._asdict(), result=result._asdict())), file=file)
        print(f'{len(results)}/{len(runs)}', *run, f'{result.top1:.1f}%', file=sys.stderr)
    return results


def accuracies(
    results: dict[Run, Result], optimizer: str, scale: float, method: str
) -> list[float]:
    return [results[canonical(Run(optimizer, scale, method, seed))].top1 for seed in SEEDS]


def relative_time(results: dict[Run, Result], optimizer: str, scale: float) -> float:
    def seconds(k: float) -> float:
        return median(
            each.cpu_seconds for run, each in results.items() if run[:2] == (optimizer, k)
        )

    return seconds(scale) / seconds(1)


def scale_label(scale: float) -> str:
    return f'{scale}' if scale >= 1 else f'1/{round(1 / scale)}'


def print_table(results: dict[Run, Result]) -> None:
    header = ['Optimizer', 'k', *(method.capitalize() for method in METHODS), 'Time']
    rows = [header, ['---'] * len(header)]
    for optimizer, scale in itertools.product(OPTIMIZERS, SCALES):
        cells = [accuracies(results, optimizer, scale, method) for method in METHODS]
        scores = [f'{mean(cell):.1f} ± {(max(cell) - min(cell)) / 2:.1f}' for cell in cells]
        ratio = f'{relative_time(results, optimizer, scale):.2f}'
        rows.append([optimizer, scale_label(scale), *scores, ratio])
    print('Top-1 in %: the mean of the seeds ± half their range. Time: CPU time against k = 1.\n')
    for row in rows:
        print(f'| {" | ".join(row)} |')


def plot(results: dict[Run, Result], path: Path) -> None:
    figure = Figure(figsize=(10.5, 3.5), layout='constrained')
    *panels, timing = figure.subplots(1, len(OPTIMIZERS) + 1)
    colours = dict(sqrt='C0', linear='C1', none='C7')
    for axes, optimizer, marker in zip(panels, OPTIMIZERS, 'os'):
        for method in METHODS:
            how, rule = method.split(', ')
            means = [mean(accuracies(results, optimizer, scale, method)) for scale in SCALES]
            style = 'o-' if how == 'hook' else 'x--'
            axes.plot(SCALES, means, style, color=colours[rule], label=method, markersize=4)
        axes.set(title=optimizer, ylabel='top-1 (%)', ylim=(80, 98))
        ratios = [relative_time(results, optimizer, scale) for scale in SCALES]
        timing.plot(SCALES, ratios, f'k{marker}-', label=optimizer, fillstyle='none')
    timing.set(title='Training time', ylabel='CPU time against k = 1', ylim=(0, None))
    for axes in (*panels, timing):
        axes.set_xscale('log', base=2)
        axes.set_xticks(SCALES, [scale_label(scale) for scale in SCALES])
        axes.set_xlabel(f'k (batch size / {BASE_BATCH})')
        axes.grid(alpha=0.3)
    panels[-1].legend(loc='lower left')
    timing.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    folder = Path('work_dirs/benchmarks')
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--plot', type=Path, default=folder / 'accuracy.png', metavar='FILE')
    parser.add_argument('--log', type=Path, default=folder / 'accuracy.jsonl', metavar='FILE')
    parser.add_argument('--resume', action='store_true', help='keep the runs that are in the log')
    parser.add_argument('--stop-after', type=float, default=math.inf, metavar='SECONDS')
    args = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # Each probe collects garbage; spare it a walk over all that is imported.
    args.log.parent.mkdir(parents=True, exist_ok=True)
    if not (args.resume and args.log.exists()):
        args.log.write_text('')
    results = collect(args.log, args.stop_after)
    print_table(results)
    plot(results, args.plot)


if __name__ == '__main__':
    main()
