"""What OOMRecoveryHook adds to a training step in which nothing fails.

Each model is a toolbox's own, fed random data. Steps with and without the hook take turns in one
Runner. Two figures come out:

    own time    the hook's time around the model's step, as a share of that step
    end to end  the median ratio of a step with the hook to its neighbour without, which also
                holds the checks of memory_limit inside the step, and all of the machine's noise

Usage: python tools/benchmarks/recovery_overhead.py [--rounds N] [MODEL ...]
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import platform
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.hub import get_config
from mmengine.runner import Runner
from mmengine.structures import InstanceData, PixelData

import mmadapt.compat  # noqa: F401
from mmadapt import OOMRecoveryHook

TARGET = 0.01


def pixels(*shape: int) -> torch.Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def image_meta(size: int) -> dict:
    shape = (size, size)
    return dict(img_path='random.jpg', ori_shape=shape, img_shape=shape, scale_factor=(1.0, 1.0))


def classified() -> dict:
    from mmpretrain.structures import DataSample

    sample = DataSample(metainfo=image_meta(224)).set_gt_label(1)
    return dict(inputs=pixels(3, 224, 224), data_samples=sample)


def detected() -> dict:
    from mmdet.structures import DetDataSample

    corners = torch.rand(8, 2) * 200
    sample = DetDataSample(metainfo=image_meta(416))
    sample.gt_instances = InstanceData(
        bboxes=torch.cat([corners, corners + 100], 1), labels=torch.arange(8)
    )
    return dict(inputs=pixels(3, 416, 416), data_samples=sample)


def segmented() -> dict:
    from mmseg.structures import SegDataSample

    sample = SegDataSample(metainfo=image_meta(512))
    sample.gt_sem_seg = PixelData(data=torch.randint(0, 19, (1, 512, 512)))
    return dict(inputs=pixels(3, 512, 512), data_samples=sample)


def recognised() -> dict:
    from mmaction.structures import ActionDataSample

    sample = ActionDataSample(metainfo=image_meta(224)).set_gt_label(1)
    return dict(inputs=pixels(3, 3, 224, 224), data_samples=sample)


RESNET = 'mmpretrain::resnet/resnet50_8xb32_in1k.py'
SEGFORMER = 'mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py'
TSN = 'mmaction::recognition/tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py'
# name: (config, a random sample, batch size, accumulative_counts)
MODELS: dict[str, tuple[str, Callable[[], dict], int, int]] = {
    'resnet50': (RESNET, classified, 8, 1),
    'resnet50-accumulating': (RESNET, classified, 8, 10**6),
    'retinanet-r18': ('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py', detected, 2, 1),
    'segformer-b0': (SEGFORMER, segmented, 2, 1),
    'tsn-r50': (TSN, recognised, 2, 1),
}


def build_runner(config: str, samples: list[dict], accumulation: int, work_dir: str) -> Runner:
    upstream = get_config(config)
    optimizer = dict(type='SGD', lr=1e-6, momentum=0.9)
    runner = Runner.from_cfg(
        Config(
            dict(
                model=upstream.model,
                data_preprocessor=upstream.get('data_preprocessor'),
                default_scope=config.partition('::')[0],
                work_dir=work_dir,
                experiment_name=f'overhead_{time.monotonic_ns()}',
                log_level='ERROR',
            )
        )
    )
    runner.optim_wrapper = runner.build_optim_wrapper(
        dict(optimizer=optimizer, accumulative_counts=accumulation)
    )
    loader = torch.utils.data.DataLoader(samples, len(samples), collate_fn=pseudo_collate)
    runner._train_dataloader, runner._train_loop = loader, dict(by_epoch=True, max_epochs=1)
    runner.model.train()
    return runner


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_step(runner: Runner, samples: list[dict], hook: Any) -> tuple[float, float]:
    """The seconds of one step: with the hook's work, and the model's alone."""
    model, inner = runner.model, []

    def timed_step(*args: Any, **kwargs: Any) -> Any:
        start = now()
        logs = type(model).train_step(model, *args, **kwargs)
        inner.append(now() - start)
        return logs

    model.train_step = timed_step
    batch = pseudo_collate(copy.deepcopy(samples))
    start = now()
    if hook is not None:
        hook.before_train_iter(runner, 0, batch)
    model.train_step(batch, optim_wrapper=runner.optim_wrapper)
    return now() - start, inner[0]


def measure(name: str, rounds: int) -> bool:
    config, make_sample, batch_size, accumulation = MODELS[name]
    samples = [make_sample() for _ in range(batch_size)]
    hooks = dict(none=None, hook=OOMRecoveryHook(), limit=OOMRecoveryHook(memory_limit='1 TB'))
    times: dict[str, list[tuple[float, float]]] = {mode: [] for mode in hooks}
    with tempfile.TemporaryDirectory() as work_dir:
        runner = build_runner(config, samples, accumulation, work_dir)
        for hook in filter(None, hooks.values()):
            hook.before_run(runner)
            time_step(runner, samples, hook)
        for index in range(rounds):
            for mode in list(hooks)[:: 1 if index % 2 else -1]:
                times[mode].append(time_step(runner, samples, hooks[mode]))

    def end_to_end(mode: str) -> str:
        ratios = [ours[0] / plain[0] for ours, plain in zip(times[mode], times['none'])]
        low, median, high = statistics.quantiles(ratios)
        return f'{median:.3f} ({low:.2f}-{high:.2f})'

    step = statistics.median(inner for _, inner in times['hook'])
    own = statistics.median(whole - inner for whole, inner in times['hook'])
    print(
        f'| {name} | {batch_size} | {step * 1e3:.0f} ms | {own * 1e3:.2f} ms, {own / step:.2%} '
        f'| {end_to_end("hook")} | {end_to_end("limit")} |',
        flush=True,
    )
    return own / step < TARGET


def keep_freed_memory() -> None:
    """Stop glibc from unmapping tensors: page faults make steps slower, and far less even."""
    if platform.libc_ver()[0] == 'glibc':
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('models', nargs='*', metavar='MODEL', help=f'any of {", ".join(MODELS)}')
    parser.add_argument('--rounds', type=int, default=6)
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f'unknown model {unknown.pop()!r}; choose from {", ".join(MODELS)}')
    if args.rounds < 2:
        parser.error('--rounds must be 2 or more')
    warnings.simplefilter('ignore')
    keep_freed_memory()
    print('| Model | Batch | Step | Own time | End to end (quartiles) | With `memory_limit` |')
    print('| --- | --- | --- | --- | --- | --- |')
    over = [name for name in args.models or MODELS if not measure(name, args.rounds)]
    if over:
        raise SystemExit(f'Own time is over {TARGET:.0%} for {", ".join(over)}.')


if __name__ == '__main__':
    main()
