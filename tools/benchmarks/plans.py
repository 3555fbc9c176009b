"""How good ``auto``'s plan is, what finding it costs, and what running in pieces costs.

Each model's allowed plans, and hand-written accumulation in the recipe's pieces, take their
updates in turns, so that the machine's drift falls on all alike. Each has a process of its own, as
a real run does: on a CPU, the heap that others leave behind changes a step's time.

Usage: python tools/benchmarks/plans.py [MODEL ...] [--rounds N]
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import multiprocessing
import statistics
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import workloads
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmadapt import AutoBatchSizeHook


def resnet(folder: Path) -> tuple[Config, int]:
    """ResNet-18 at 96 pixels, for 4 x 16."""
    cfg = workloads.resnet(folder, 256, 16)
    cfg.model.backbone.depth, cfg.model.head.in_channels = 18, 512
    cfg.train_dataloader.dataset.pipeline[1].scale = 96
    return cfg, 4


def retinanet(folder: Path) -> tuple[Config, int]:
    """RetinaNet with a ResNet-18 and 64 channels at up to 160 pixels, for 8 x 2."""
    head = dict(in_channels=64, feat_channels=64, num_classes=10)
    model = dict(backbone=dict(init_cfg=None), neck=dict(out_channels=64), bbox_head=head)
    cfg = workloads.upstream('mmdet', 'retinanet/retinanet_r18_fpn_1x_coco.py', model=model)
    cfg.train_dataloader.dataset.update(workloads.write_scenes(folder, 256, 160))
    cfg.train_dataloader.dataset.pipeline[2].scale = (160, 128)
    return cfg, 8


def vit(folder: Path) -> tuple[Config, int]:
    """DeiT-tiny at 96 pixels, for 4 x 16."""
    cfg = workloads.resnet(folder, 256, 16)
    cfg.model = workloads.upstream('mmpretrain', 'deit/deit-tiny_4xb256_in1k.py').model
    cfg.model.backbone.img_size = cfg.train_dataloader.dataset.pipeline[1].scale = 96
    return cfg, 4


MODELS = dict(resnet=resnet, retinanet=retinanet, vit=vit)


class Ready(Exception):
    pass


class StopWatch(Hook):
    priority = 'HIGHEST'

    def before_train(self, runner: Runner) -> None:
        self.start = time.perf_counter()


class Stop(Hook):
    priority = 'LOWEST'

    def before_train_epoch(self, runner: Runner) -> None:
        raise Ready


def prepare(cfg: Config, hooks: list[dict], **wrapper: Any) -> tuple[Runner, float]:
    """A Runner just before its first iteration, and the seconds that its hooks took to set up."""
    cfg = Config(cfg.to_dict())
    cfg.update(custom_hooks=hooks, experiment_name=uuid.uuid4().hex)
    cfg.optim_wrapper.update(wrapper)
    runner, watch = Runner.from_cfg(cfg), StopWatch()
    runner.register_hook(watch)
    runner.register_hook(Stop())
    with suppress(Ready):
        runner.train()
    runner.model.train()
    return runner, time.perf_counter() - watch.start


def serve(connection: Any, cfg: Config, hooks: list[dict], accumulation: int, first: Any) -> None:
    """Send the set-up's seconds and the plan, and then each update's seconds without loading."""
    if first is not None:
        first()
    runner, seconds = prepare(cfg, hooks, accumulative_counts=accumulation)
    probes = (hook for hook in runner.hooks if isinstance(hook, AutoBatchSizeHook))
    connection.send((seconds, next((hook.choice.decision.plan for hook in probes), None)))
    batches = itertools.chain.from_iterable(itertools.repeat(runner.train_dataloader))
    while connection.recv():
        loaded = list(itertools.islice(batches, accumulation))
        start = time.perf_counter()
        for batch in loaded:
            runner.train_loop.run_iter(0, batch)
        connection.send(time.perf_counter() - start)


class Process:
    """A run that takes an update when it is told to. Its process calls ``first`` before all."""

    def __init__(
        self, cfg: Config, hooks: list[dict], accumulation: int = 1, first: Any = None
    ) -> None:
        context = multiprocessing.get_context('fork')
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=serve, args=(theirs, cfg, hooks, accumulation, first)
        )
        self._process.start()
        theirs.close()
        self.setup_seconds, self.plan = self._connection.recv()

    def update(self) -> float:
        self._connection.send(True)
        return self._connection.recv()

    def close(self) -> None:
        self._connection.send(False)
        self._process.join()


def recipe(name: str, folder: Path) -> tuple[Config, int, int]:
    """A model's config, with the recipe's devices and the samples of each."""
    cfg, devices = MODELS[name](folder)
    cfg.work_dir, cfg.train_cfg = str(folder), dict(by_epoch=True, max_epochs=1000)
    cfg.train_dataloader.sampler.shuffle = False
    for part in ('models', 'datasets', 'engine', 'visualization'):  # once, before the forks
        importlib.import_module(f'{cfg.default_scope}.{part}')
    importlib.import_module('torch._dynamo')
    return cfg, devices, cfg.train_dataloader.batch_size


def measure(name: str, folder: Path, rounds: int) -> None:
    cfg, devices, size = recipe(name, folder)
    total = devices * size
    auto = dict(type='mmadapt.AutoBatchSizeHook', mode='auto', base_batch_size=total)
    probe = Process(cfg, [auto])
    probe.close()
    chosen, probe_seconds = probe.plan['piece_size'], probe.setup_seconds

    runs: dict[Any, Process] = {'by hand': Process(cfg, [], devices)}
    for piece in (size * n for n in range(1, devices + 1) if devices % n == 0):
        plan = dict(type='mmadapt.StepPlanHook', global_batch_size=total, piece_size=piece)
        runs[piece] = Process(cfg, [plan, dict(type='mmadapt.OOMRecoveryHook')])
    turns = [{key: run.update() for key, run in runs.items()} for _ in range(rounds + 1)][1:]
    for run in runs.values():
        run.close()

    def ratio(first: Any, second: Any) -> float:
        return statistics.median(turn[first] / turn[second] for turn in turns)

    times = {piece: ratio(piece, 'by hand') for piece in runs if piece != 'by hand'}
    fastest = min(times, key=times.__getitem__)
    update_seconds = statistics.median(turn[chosen] for turn in turns)
    listed = ', '.join(f'{piece}: {value:.3f}' for piece, value in times.items())
    print(f'{name}, {devices} x {size}. An update against hand-written accumulation: {listed}')
    print(f'  auto takes micro-batches of {chosen}, at {ratio(chosen, fastest):.3f}x the fastest')
    print(f'  the probe costs {probe_seconds / update_seconds:.1f} updates', flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('models', nargs='*', default=list(MODELS), metavar='MODEL')
    parser.add_argument('--rounds', type=int, default=8)
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), args.rounds)


if __name__ == '__main__':
    main()
