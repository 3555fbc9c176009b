"""How much longer an iteration-based run takes to reach its first step when it resumes.

Usage: python tools/benchmarks/resume.py [--iteration N]

Each case times a Runner from its construction to its first batch, on the examples' tiny data. The
checkpoint is that of one real step, with its iteration rewritten. The exit status is 1 if resuming
takes 5 s longer than starting.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

import mmadapt.compat  # noqa: F401
from mmadapt._engine.loader import stop_train_workers

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / 'tools'))
from make_demo_data import make_demo_data  # noqa: E402

TARGET_SECONDS = 5
# Loading every past batch is too slow to time at the full length.
RELOADED_ITERATIONS = 500
CACHE = dict(type='mmadapt.FrameCacheHook', cache_dir='cache', max_size='8MiB')
CASES = {
    'FCN, no hook': ('mmseg/fcn_digits.py', []),
    'FCN, AutoBatchSizeHook': (
        'mmseg/fcn_digits.py',
        [dict(type='mmadapt.AutoBatchSizeHook', mode='safe')],
    ),
    'TSN, FrameCacheHook': ('mmaction2/tsn_digits.py', [CACHE]),
}


class Reached(Exception):
    pass


class StopAfterOneStep(Hook):
    priority = 'LOWEST'

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.first_batch_at = time.perf_counter()

    def after_train_iter(self, runner: Any, **arguments: Any) -> None:
        runner.save_checkpoint(runner.work_dir, 'one_step.pth', by_epoch=False)
        raise Reached


def recipe(example: str, hooks: list[dict], iterations: int) -> Config:
    cfg = Config.fromfile(ROOT / 'configs' / example)
    cfg.train_dataloader.update(batch_size=16, num_workers=2, sampler=dict(type='InfiniteSampler'))
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2 * iterations)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = cfg.param_scheduler = None
    cfg.custom_hooks, cfg.work_dir, cfg.log_level = hooks, uuid.uuid4().hex, 'ERROR'
    cfg.default_hooks.checkpoint = None
    return cfg


def seconds_to_first_batch(cfg: Config, checkpoint: str | None = None) -> float:
    cfg.resume, cfg.load_from = checkpoint is not None, checkpoint
    cfg.experiment_name = uuid.uuid4().hex
    start, stop = time.perf_counter(), StopAfterOneStep()
    runner = Runner.from_cfg(cfg)
    runner.register_hook(stop)
    with contextlib.suppress(Reached):
        runner.train()
    stop_train_workers(runner)
    del runner
    gc.collect()
    return stop.first_batch_at - start


def seconds_to_resume(cfg: Config, checkpoint: dict, iteration: int) -> float:
    checkpoint['meta']['iter'] = iteration
    torch.save(checkpoint, 'resumed.pth')
    return seconds_to_first_batch(cfg, 'resumed.pth')


def measure(iteration: int) -> float:
    """Print the table, and return the largest delay."""
    make_demo_data(parts=['scenes', 'clips'], tiny=True)
    print(f'| Run | Start | Resume at {iteration:,} | Longer by |', '| --- ' * 4 + '|', sep='\n')
    delays, reloaded = [], None
    for name, (example, hooks) in CASES.items():
        cfg = recipe(example, hooks, iteration)
        seconds_to_first_batch(cfg)  # This one pays for the imports.
        start = seconds_to_first_batch(cfg)
        checkpoint = torch.load(Path(cfg.work_dir, 'one_step.pth'))
        resume = seconds_to_resume(cfg, checkpoint, iteration)
        delays.append(resume - start)
        print(f'| {name} | {start:.1f} s | {resume:.1f} s | {resume - start:.1f} s |', flush=True)
        if not hooks:
            with mock.patch.dict(os.environ, MMADAPT_RELOAD_ON_RESUME='1'):
                reloaded = seconds_to_resume(cfg, checkpoint, RELOADED_ITERATIONS) - start
    print(f'\nLoading the past batches, as mmengine does, FCN takes {reloaded:.1f} s longer to')
    print(f'resume at iteration {RELOADED_ITERATIONS:,}.')
    return max(delays)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--iteration', type=int, default=100_000)
    iteration = parser.parse_args().iteration
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            return int(measure(iteration) >= TARGET_SECONDS)
        finally:
            os.chdir(ROOT)


if __name__ == '__main__':
    sys.exit(main())
