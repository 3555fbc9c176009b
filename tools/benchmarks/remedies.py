"""Memory against time for each exact remedy, beside with_cp=True and torch's save_on_cpu.

Each round runs every remedy, between two runs of the plain step. A figure is the median over the
rounds of its share of the plain step's:

    memory  how far the step's peak rises above what stays between steps, gradients included
    time    the mean of the two steps that follow the one whose memory was measured

with_cp is set on every module that has the option. save_on_cpu runs on a GPU only, since on the
CPU it moves nothing.

Usage: python tools/benchmarks/remedies.py [--rounds N] [MODEL ...]
"""

from __future__ import annotations

import argparse
import gc
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import step_models
import torch

from mmadapt._core.plan import StepPlan
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._memory.limit import uses_tcmalloc
from mmadapt._memory.meters import meter_for
from mmadapt._step.remedies import exact_remedies

MODELS = {
    'resnet50': step_models.RESNET,
    'yolox-s': step_models.YOLOX,
    'mask-rcnn': step_models.MASK_RCNN,
    'pspnet': step_models.PSPNET,
    'swin-t': step_models.SWIN,
    'slowfast': step_models.SLOWFAST,
}
MOST_TIME_AT_HALF_MEMORY = 1.5

Variant = Callable[[Any], AbstractContextManager[Any]]


@contextmanager
def with_cp(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, 'with_cp'):
                stack.enter_context(Patch(module, 'with_cp', True))
        yield


def variants_for(model: Any, device: torch.device) -> dict[str, Variant]:
    variants: dict[str, Variant] = {}
    for remedies in exact_remedies(device):
        variants[', '.join(map(str, remedies))] = StepPlan(remedies=remedies).remedies_applied
    if any(hasattr(module, 'with_cp') for module in model.modules()):
        variants['with_cp'] = with_cp
    if device.type == 'cuda':
        variants['save_on_cpu'] = lambda _: torch.autograd.graph.save_on_cpu(pin_memory=True)
    return variants


def measure(name: str, rounds: int, work_dir: str) -> bool:
    runner = MODELS[name].runner(work_dir)
    model, device = runner.model.train(), RunnerView(runner).device
    model.init_weights()
    optim_wrapper, meter = runner.build_optim_wrapper(runner.optim_wrapper), meter_for(device)
    variants = variants_for(model, device)

    def step(variant: Variant) -> float:
        batch = next(iter(runner.train_dataloader))
        start = time.perf_counter()
        with variant(model):
            model.train_step(batch, optim_wrapper)
        meter.synchronize()
        return time.perf_counter() - start

    def run(variant: Variant) -> tuple[int, float]:
        meter.release()
        meter.reset_peak()
        resting = meter.peak_bytes()
        step(variant)
        used_bytes = meter.peak_bytes() - resting
        return used_bytes, (step(variant) + step(variant)) / 2

    step(nullcontext)
    gc.freeze()
    plain = [run(nullcontext)]
    by_round: dict[str, list[np.ndarray]] = {label: [] for label in variants}
    for _ in range(rounds):
        # Several steps of each: one leaves the heap in a state that the next would pay for.
        results = {label: run(variant) for label, variant in variants.items()}
        plain.append(run(nullcontext))
        for label, result in results.items():
            by_round[label].append(result / np.mean(plain[-2:], axis=0))
    plain_bytes, plain_seconds = np.median(plain, axis=0)
    print(f'{name}: {plain_bytes / 2**20:.0f} MiB, {plain_seconds:.2f} s')
    shares = {label: np.median(each, axis=0) for label, each in by_round.items()}
    for label, (memory_share, time_share) in shares.items():
        times = [each[1] for each in by_round[label]]
        print(
            f'  {label:22} memory {memory_share:.2f}  time {time_share:.2f} '
            f'({min(times):.2f} to {max(times):.2f})'
        )
    return any(
        memory_share <= 0.5 and time_share <= MOST_TIME_AT_HALF_MEMORY
        for label, (memory_share, time_share) in shares.items()
        if label not in ('with_cp', 'save_on_cpu')
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('models', nargs='*', metavar='MODEL', help=f'any of {", ".join(MODELS)}')
    parser.add_argument('--rounds', type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f'unknown model {unknown.pop()!r}; choose from {", ".join(MODELS)}')
    if args.rounds < 1:
        parser.error('--rounds must be 1 or more')
    warnings.simplefilter('ignore')
    print('malloc:', 'tcmalloc' if uses_tcmalloc() else "the C library's")
    with tempfile.TemporaryDirectory() as folder:
        slow = [name for name in args.models or MODELS if not measure(name, args.rounds, folder)]
    if slow:
        raise SystemExit(f'No remedy halves the memory within 1.5x the time: {", ".join(slow)}.')


if __name__ == '__main__':
    main()
