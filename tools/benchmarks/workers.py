"""Whether the chosen workers keep a device busy, and whether the run's estimate holds.

``busy`` is an emulation: the device is a sleep in the forward pass, and slow storage a sleep in the
data set. ``estimate`` trains the four examples, which need ``tools/make_demo_data.py``.

Usage: python tools/benchmarks/workers.py {busy,estimate}
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from mmengine.runner import Runner

from mmadapt import AutoBatchSizeHook
from mmadapt._cli import build_parser
from mmadapt._cli.config import build_runner
from mmadapt._cli.train import configure
from mmadapt._engine.loader import stop_train_workers
from mmadapt._engine.view import RunnerView

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ('mmpretrain/resnet', 'mmdet/mask-rcnn', 'mmseg/fcn', 'mmaction2/tsn')
# Milliseconds for each sample: on the device, of a worker's CPU, and waiting for storage.
CASES = ((4, 1, 0), (4, 5, 0), (4, 1, 12), (4, 3, 30), (3, 1, 60), (4, 12, 0))
LEAST_BUSY, MOST_ERROR = 0.9, 0.2
GLOBAL_BATCH, ITERATIONS, WARM_UP = 64, 20, 3


@DATASETS.register_module()
class EmulatedData:
    def __init__(self, cpu_ms: float, storage_ms: float) -> None:
        self.cpu_ms, self.storage_ms, self.metainfo = cpu_ms, storage_ms, dict[str, Any]()

    def __len__(self) -> int:
        return 10**5

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        share = 0.5 + float(torch.rand(()))  # Samples differ in cost.
        time.sleep(share * self.storage_ms / 1000)
        end = time.process_time() + share * self.cpu_ms / 1000
        while time.process_time() < end:
            pass
        return dict(inputs=torch.rand(3, 32, 32))


@MODELS.register_module()
class EmulatedDevice(BaseModel):
    def __init__(self, device_ms: float) -> None:
        super().__init__()
        self.device_ms, self.weight = device_ms, torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict[str, torch.Tensor]:
        time.sleep(len(inputs) * self.device_ms / 1000)
        return dict(loss=(self.weight * inputs).mean())


class Clock(Hook):
    priority = 'LOWEST'

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []
        self.began = 0.0

    def before_train_epoch(self, runner: Runner) -> None:
        self.began = self.began or time.perf_counter()

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        self.starts.append(time.perf_counter())

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        self.ends.append(time.perf_counter())


def busy_share(case: tuple[int, int, int], workers: int | str) -> tuple[int, float]:
    """The workers that a run had, and the share of its time that it spent in steps."""
    device_ms, cpu_ms, storage_ms = case
    recipe = dict(
        model=dict(type='EmulatedDevice', device_ms=device_ms),
        train_dataloader=dict(
            batch_size=8,
            num_workers=2,
            dataset=dict(type='EmulatedData', cpu_ms=cpu_ms, storage_ms=storage_ms),
            sampler=dict(type='InfiniteSampler'),
            collate_fn=dict(type='default_collate'),
        ),
        train_cfg=dict(by_epoch=False, max_iters=ITERATIONS),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        auto_scale_lr=dict(base_batch_size=GLOBAL_BATCH),
        log_level='ERROR',
    )
    with tempfile.TemporaryDirectory() as folder:
        # In a model index, the file counts as a published recipe, whose workers may be changed.
        path = Path(folder, 'configs', 'recipe.py')
        path.parent.mkdir()
        path.with_name('metafile.yml').write_text('Config: configs/recipe.py')
        Config(recipe).dump(path)
        cfg = Config.fromfile(path)
        hook = dict(type='mmadapt.AutoBatchSizeHook', mode='exact', num_workers=workers)
        cfg.update(work_dir=folder, custom_hooks=[hook])
        runner = Runner.from_cfg(cfg)
        runner.register_hook(clock := Clock())
        runner.train()
        stop_train_workers(runner)
    in_steps = sum(clock.ends[WARM_UP:]) - sum(clock.starts[WARM_UP:])
    return runner.train_dataloader.num_workers, in_steps / (
        clock.ends[-1] - clock.ends[WARM_UP - 1]
    )


def busy() -> bool:
    print('An emulation. Times are in ms a sample, and the recipe has 2 workers.')
    print('device  CPU  storage | workers  busy | with 2 | best of 2, 4 and 16')
    is_met = True
    for case in CASES:
        chosen, share = busy_share(case, 'auto')
        configured = share if chosen == 2 else busy_share(case, 'configured')[1]
        best = ''
        if share < LEAST_BUSY:
            shares = [configured, *(busy_share(case, n)[1] for n in (4, 16))]
            best, is_met = f'{max(shares):.0%}', is_met and max(shares) < LEAST_BUSY
        times = f'{case[0]:6} {case[1]:4} {case[2]:8}'
        print(f'{times} | {chosen:7} {share:5.0%} | {configured:6.0%} | {best}', flush=True)
    return is_met


def estimated_and_real(name: str) -> tuple[float, float]:
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, 'w') as sys.stdout:
        arguments = ['train', f'configs/{name}_digits.py', '--work-dir', folder]
        runner = build_runner(configure(build_parser().parse_args(arguments)))
        runner.register_hook(clock := Clock())
        runner.train()
        seconds = time.perf_counter() - clock.began
    estimate = RunnerView(runner).hooks(AutoBatchSizeHook)[0].estimate
    assert estimate is not None
    return estimate.seconds, seconds


def estimate(names: list[str]) -> bool:
    errors = []
    for name in names or EXAMPLES:
        with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
            estimated, real = pool.submit(estimated_and_real, name).result()
        errors.append(estimated / real - 1)
        print(f'{name:18} {estimated:6.1f} s for {real:6.1f} s: {errors[-1]:+.0%}', flush=True)
    return max(map(abs, errors)) <= MOST_ERROR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('part', choices=['busy', 'estimate'])
    parser.add_argument('examples', nargs='*', help='as in mmseg/fcn; by default, all four')
    args = parser.parse_args()
    return int(not (busy() if args.part == 'busy' else estimate(args.examples)))


if __name__ == '__main__':
    sys.exit(main())
