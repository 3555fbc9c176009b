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
import ctypes
import platform
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from typing import Any

import step_models
import torch
from mmengine.runner import Runner

from mmadapt import OOMRecoveryHook
from mmadapt._resume.draws import Draws

TARGET_SHARE, TARGET_SECONDS = 0.01, 1e-3
# All of ResNet-50's modules with next to no arithmetic, as the host sees a run on a GPU.
HOST_ONLY = replace(
    step_models.RESNET,
    size=32,
    changes={
        'model.backbone': dict(stem_channels=4, base_channels=2),
        'model.head.in_channels': 64,
    },
)


# name: (workload, accumulative_counts, whether gradients of earlier pieces are in place)
MODELS: dict[str, tuple[step_models.Workload, int, bool]] = {
    'resnet50': (step_models.RESNET, 1, False),
    'resnet50-host': (HOST_ONLY, 1, False),
    'resnet50-host-in-pieces': (HOST_ONLY, 1, True),
    'resnet50-accumulating': (step_models.RESNET, 10**6, False),
    'retinanet-r18': (step_models.RETINANET, 1, False),
    'segformer-b0': (step_models.SEGFORMER, 1, False),
    'tsn-r50': (step_models.TSN, 1, False),
}


def build_runner(name: str, work_dir: str) -> Runner:
    workload, accumulation, in_pieces = MODELS[name]
    runner = workload.runner(work_dir)
    optimizer = dict(type='SGD', lr=1e-6, momentum=0.9)
    runner.optim_wrapper = runner.build_optim_wrapper(
        dict(optimizer=optimizer, accumulative_counts=accumulation)
    )
    if in_pieces:
        runner.optim_wrapper.should_update = lambda: False
    runner.model.train()
    return runner


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_step(runner: Runner, hook: Any) -> tuple[float, float]:
    """The seconds of one step: with the hook's work, and the model's alone."""
    model, inner = runner.model, []

    def timed_step(*args: Any, **kwargs: Any) -> Any:
        start = now()
        logs = type(model).train_step(model, *args, **kwargs)
        inner.append(now() - start)
        return logs

    model.train_step = timed_step
    batch = next(iter(runner.train_dataloader))
    start = now()
    if hook is not None:
        hook.before_train_iter(runner, 0, batch)
    # Held, since freeing the logs frees the graph, which is none of the hook's work.
    _logs = model.train_step(batch, optim_wrapper=runner.optim_wrapper)
    if hook is not None:
        Draws(runner)  # what ResumeHook notes after each step, for this hook's sake
    return now() - start, inner[0]


def measure(name: str, rounds: int) -> bool:
    workload = MODELS[name][0]
    batch_size, rounds = workload.batch_size, rounds * (20 if workload is HOST_ONLY else 1)
    hooks = dict(none=None, hook=OOMRecoveryHook(), limit=OOMRecoveryHook(memory_limit='1 TB'))
    times: dict[str, list[tuple[float, float]]] = {mode: [] for mode in hooks}
    with tempfile.TemporaryDirectory() as work_dir:
        runner = build_runner(name, work_dir)
        for hook in filter(None, hooks.values()):
            hook.before_run(runner)
            time_step(runner, hook)
        for index in range(rounds):
            for mode in list(hooks)[:: 1 if index % 2 else -1]:
                times[mode].append(time_step(runner, hooks[mode]))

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
    is_quick = own < TARGET_SECONDS or name not in ('resnet50', 'resnet50-host')
    return is_quick and (own / step < TARGET_SHARE or workload is HOST_ONLY)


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
        raise SystemExit(f'Own time is over 1%, or 1 ms on ResNet-50, for {", ".join(over)}.')


if __name__ == '__main__':
    main()
