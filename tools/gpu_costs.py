"""What mmadapt costs on a card, with mmpretrain's ResNet-50 recipe. gpu_report.py calls it.

A time is the mean of a run's later iterations, each waited for and without loading. The software
device runs through all of it, but its times mean nothing, so it gives the pinned memory instead.

Usage: python -m tools.gpu_costs
"""

from __future__ import annotations

import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from mmengine.hooks import Hook

import mmadapt.compat  # noqa: F401
from mmadapt._step.remedies import exact_remedies
from mmadapt._torch import empty_pinned_cache
from tests.batch.toys import MIB, Run
from tests.cuda.resnet import resnet50
from tests.softgpu import card

# The first ones autotune, and check each recomputed block at once.
UNTIMED, TIMED = (1, 1) if card.IS_SOFTWARE else (8, 24)
DEVICES = 2 if card.IS_SOFTWARE else 8


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    pinned_bytes: int
    run_record: dict[str, Any] | None


class StopWatch(Hook):
    """Times each iteration with all of its hooks."""

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.pinned_bytes = 0

    def before_train(self, runner: Any) -> None:
        run_iter = runner.train_loop.run_iter

        def timed(*arguments: Any) -> None:
            if runner.iter == UNTIMED:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            run_iter(*arguments)
            torch.cuda.synchronize()
            self.seconds.append(time.perf_counter() - start)
            self.pinned_bytes = max(self.pinned_bytes, card.state.pinned_bytes)

        runner.train_loop.run_iter = timed


class SaveOnCpu(Hook):
    def before_train_iter(self, runner: Any, **_: Any) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        self._stack.close()


def measure(*hooks: dict[str, Any], iterations: int = UNTIMED + TIMED, **options: Any) -> Cost:
    gc.collect()
    torch.cuda.empty_cache()
    empty_pinned_cache()
    cfg = resnet50(dict(type=StopWatch), *hooks, iterations=iterations)
    cfg.merge_from_dict({'train_dataloader.dataset.length': 2**15, **options})
    with tempfile.TemporaryDirectory() as folder, card.without_values():
        run = Run(cfg, folder, log_level='ERROR')
        record = run.record if (run.folder / 'auto_batch_size.json').exists() else None
    watch = next(hook for hook in run.runner.hooks if isinstance(hook, StopWatch))
    accumulation = cfg.optim_wrapper.get('accumulative_counts', 1)
    seconds = statistics.mean(watch.seconds[-TIMED * accumulation :])
    return Cost(seconds, torch.cuda.max_memory_reserved(), watch.pinned_bytes, record)


def row(name: str, cost: Cost, plain_seconds: float) -> str:
    share = f'{cost.seconds / plain_seconds:.3f}'
    last = f'{cost.pinned_bytes / MIB:,.0f}' if card.IS_SOFTWARE else share
    return f'| {name} | {cost.peak_bytes / MIB:,.0f} | {last} |'


def header(subject: str, baseline: str) -> str:
    last = 'Pinned MiB' if card.IS_SOFTWARE else f'Time, against {baseline}'
    return f'| {subject} | Peak reserved MiB | {last} |\n| --- | --- | --- |'


def report() -> Iterator[str]:
    """The lines of a section in Markdown."""
    yield header('ResNet-50 at 32', 'the plain step')
    plain = measure()
    yield row('Plain', plain, plain.seconds)
    for name in ('OOMRecoveryHook', 'FaultToleranceHook'):
        yield row(f'Idle {name}', measure(dict(type=f'mmadapt.{name}')), plain.seconds)
    for (remedy,) in exact_remedies(torch.device('cuda')):
        plan = dict(global_batch_size=32, piece_size=32, remedies=str(remedy))
        yield row(str(remedy), measure(dict(type='mmadapt.StepPlanHook', **plan)), plain.seconds)
    yield row('with_cp=True', measure(**{'model.backbone.with_cp': True}), plain.seconds)
    yield row('save_on_cpu', measure(dict(type=SaveOnCpu)), plain.seconds)

    yield '\n' + header(f'An update of {DEVICES} x 32', 'accumulation')
    options = {'optim_wrapper.accumulative_counts': DEVICES}
    by_hand = measure(iterations=DEVICES * (UNTIMED + TIMED), **options)
    yield row('Hand-written accumulation', by_hand, by_hand.seconds)
    probe = dict(type='mmadapt.AutoBatchSizeHook')
    auto = measure(dict(probe, mode='auto', base_batch_size=32 * DEVICES))
    size = auto.run_record['plan']['piece_size']
    yield row(f'auto, in micro-batches of {size}', auto, DEVICES * by_hand.seconds)

    iterations = DEVICES * (UNTIMED + TIMED)
    options = {'env_cfg.cudnn_benchmark': True}
    full = measure(dict(probe, max_scale=DEVICES), iterations=iterations, **options)
    size = full.run_record['batch_size']
    probed = next(t['peak_bytes'] for t in full.run_record['trials'] if t['batch_size'] == size)
    yield (
        f'\nWith cudnn_benchmark, the probe read {probed / MIB:,.0f} MiB at a batch of {size}, and '
        f'the run took {full.peak_bytes / MIB:,.0f} MiB.'
    )


if __name__ == '__main__':
    for line in report():
        print(line, flush=True)
