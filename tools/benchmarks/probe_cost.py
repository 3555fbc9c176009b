"""What AutoBatchSizeHook costs: the probe, each step afterwards, and the scan of annotations.

Usage: python tools/benchmarks/probe_cost.py [probe] [scan]
"""

from __future__ import annotations

import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from mmengine import Config
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmadapt._batch.probe.annotations import INSTANCES, scan_annotations
from mmadapt._batch.probe.heaviest import heaviest_draw


class Clock(Hook):
    """Times everything between the start of before_train and the first epoch, and each step."""

    priority = 'HIGHEST'

    def before_train(self, runner: Any) -> None:
        self.start = time.perf_counter()
        self.ticks: list[float] = []

    def before_train_epoch(self, runner: Any) -> None:
        self.setup_seconds = time.perf_counter() - self.start

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.ticks.append(time.perf_counter())

    def step_seconds(self) -> float:
        return statistics.median(np.diff(self.ticks))


def train(cfg: Config) -> Clock:
    runner, clock = Runner.from_cfg(cfg), Clock()
    runner.register_hook(clock)
    runner.train()
    return clock


def probe(folder: Path) -> None:
    cfg = workloads.resnet(folder, 256, 8)
    hook = dict(type='mmadapt.AutoBatchSizeHook', memory_limit='4GiB')
    cfg.update(work_dir=str(folder), custom_hooks=[hook])
    with_hook = train(cfg)
    adapted = Config.fromfile(folder / 'adapted_config.py')
    plain = train(adapted)
    size, step = adapted.train_dataloader.batch_size, plain.step_seconds()
    print(f'ResNet-50 under 4 GiB, batch 8 -> {size}')
    print(f'  the probe, the rescaling and the files: {with_hook.setup_seconds / step:.1f} steps')
    print(f'  a step afterwards: {with_hook.step_seconds() / step:.2f}x that of adapted_config.py')


def annotated_dataset(count: int) -> BaseDataset:
    """Serialised annotations shaped like COCO's: 7 instances on average, of 24 points each."""
    rng = np.random.default_rng(0)

    def sample() -> bytes:
        instances = [
            dict(
                bbox=rng.random(4).tolist(),
                bbox_label=1,
                ignore_flag=0,
                mask=[rng.random(48).tolist()],
            )
            for _ in range(1 + int(rng.lognormal(1.3, 1.1)))
        ]
        info = dict(img_path='train2017/000000000000.jpg', width=640, height=480)
        return pickle.dumps(dict(info, instances=instances), protocol=4)

    block = [sample() for _ in range(1000)]
    dataset = BaseDataset(lazy_init=True)
    dataset.data_bytes = np.tile(np.frombuffer(b''.join(block), np.uint8), count // 1000)
    dataset.data_address = np.cumsum([len(each) for each in block] * (count // 1000))
    dataset._fully_initialized = True
    return dataset


def scan() -> None:
    for count in (300_000, 1_200_000):
        dataset = annotated_dataset(count)
        start = time.perf_counter()
        instances = scan_annotations(dataset)[:, INSTANCES]
        np.argsort(-instances, kind='stable')
        heaviest_draw(instances, 16, count)
        seconds = time.perf_counter() - start
        print(f'Scan of {count:,} samples: {seconds:.1f} s, {1e6 * seconds / count:.1f} us each')


def main() -> None:
    parts = sys.argv[1:] or ['probe', 'scan']
    if 'probe' in parts:
        with tempfile.TemporaryDirectory() as folder:
            probe(Path(folder))
    if 'scan' in parts:
        scan()


if __name__ == '__main__':
    main()
