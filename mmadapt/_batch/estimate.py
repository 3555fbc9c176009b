"""How long a run will take, what it will wait for, and what would help."""

from __future__ import annotations

import datetime
import math
from dataclasses import dataclass, replace

from mmadapt._batch.decision import Choice, Feeding
from mmadapt._core.pace import Pace
from mmadapt._engine.config import class_names
from mmadapt._engine.datasets import decodes_video, leaf_datasets
from mmadapt._engine.loader import SavesLoading, batch_size_of, index_sampler
from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.view import RunnerView
from mmadapt._loading.hook import FastPipelineHook

_MORE_WORKERS = {
    'host_memory': 'More workers would help, but they do not fit in host memory.',
    'shared_memory': "More workers would help. Enlarge /dev/shm (Docker's --shm-size) for them.",
    'open_files': 'More workers would help. Raise the limit on open files (ulimit -n) for them.',
}
# Under this share of the time, waiting for a loader with no workers is not worth a word.
_NOTABLE_WAIT = 0.1


@dataclass(frozen=True)
class Estimate:
    """It leaves out computing the metrics and saving checkpoints.

    Attributes:
        validation_seconds: A part of ``seconds``; None if validation could not be timed.
        loader_samples_per_second: None if the loader could not be timed.
    """

    seconds: float
    validation_seconds: float | None
    device_samples_per_second: float
    loader_samples_per_second: float | None
    bottleneck: str
    advice: str

    def describe(self) -> list[str]:
        time = f'The run will take about {_duration(self.seconds)}'
        if self.loader_samples_per_second is None:
            return [f'{time}, without loading and validation, which could not be timed.']
        if self.validation_seconds is None:
            time += ', without validation, which could not be timed'
        elif self.validation_seconds:
            time += f', of which {_duration(self.validation_seconds)} is validation'
        return [
            f'{time}.',
            f'The device takes {self.device_samples_per_second:.1f} samples/s, and the loader can '
            f'give {self.loader_samples_per_second:.1f}.',
            f'The bottleneck is the {self.bottleneck}. {self.advice}',
        ]


def estimate_run(run: RunnerView, choice: Choice) -> Estimate:
    """Call it once the run is adapted. It counts what is left of a resumed one."""
    runner, size, feeding = run.runner, choice.decision.batch_size, choice.feeding
    iterations = max(runner.max_iters - runner.iter, 0)
    if feeding.train is None:
        speed = choice.samples_per_second
        return Estimate(iterations * size / speed, None, speed, None, 'device', '')
    savers = [hook for hook in runner.hooks if isinstance(hook, SavesLoading)]
    share = math.prod(hook.loading_share(runner) for hook in savers)
    pace = replace(feeding.train, load=feeding.train.load.times(share))
    if run.counts_iterations:
        seconds = _pass_seconds(pace, iterations * size, size)
    else:
        batches = max(len(run.loader()), 1)
        samples = min(batches * size, len(index_sampler(run.loader())) or math.inf)
        seconds = iterations / batches * _pass_seconds(pace, samples, size)
    validation: float | None = 0.0 if runner.val_loop is None else None
    if feeding.val is not None:
        loader, val = run.loader('val'), replace(feeding.val, load=feeding.val.load.times(share))
        first = (batch_size_of(loader) or 1) * max(val.workers, 1)
        samples = len(index_sampler(loader))
        validation = count_validations(run) * _pass_seconds(val, samples, min(first, samples))
    return Estimate(
        seconds + (validation or 0),
        validation,
        1 / pace.step.seconds,
        1 / pace.loader_seconds,
        'loader' if pace.is_starved else 'device',
        _advice(run, pace, feeding, is_cached=bool(savers)),
    )


def _pass_seconds(pace: Pace, samples: float, first: int) -> float:
    """The device idles until the ``first`` samples have come. Without workers it always does."""
    idle = first * min(pace.loader_seconds, pace.step.seconds) if pace.workers else 0
    return samples * pace.seconds + idle


def count_validations(run: RunnerView) -> int:
    loop = run.runner.train_loop
    done, last = (
        (loop.iter, loop.max_iters) if run.counts_iterations else (loop.epoch, loop.max_epochs)
    )
    # From its milestone on, an interval applies to the epoch or iteration that has just ended.
    starts = [max(each - 1, 0) for each in loop.dynamic_milestones]
    count, ends_with_one = 0, False
    for start, stop, interval in zip(starts, [*starts[1:], math.inf], loop.dynamic_intervals):
        low, high = max(start, done + 1, loop.val_begin), min(stop - 1, last)
        if low <= high:
            count += int(high // interval - (low - 1) // interval)
            ends_with_one = high == last and not last % interval
    return count + (not ends_with_one and max(done + 1, loop.val_begin) <= last)


def _advice(run: RunnerView, pace: Pace, feeding: Feeding, is_cached: bool) -> str:
    wanted = min(pace.workers_needed, pace.workers_for_the_cores)
    more_workers = f'Set train_dataloader.num_workers={wanted}; it is {pace.workers} now.'
    if not pace.is_starved:
        if not pace.workers and pace.load.seconds > _NOTABLE_WAIT * pace.seconds:
            share = pace.load.seconds / pace.seconds
            return f'It also spends {share:.0%} of the time waiting for batches. {more_workers}'
        kinds = (class_names(type(each)) for each in wrappers_of(run.runner.optim_wrapper))
        if run.device.type == 'cpu':
            return 'A faster pipeline would not help, and a GPU would.'
        if any('AmpOptimWrapper' in names for names in kinds):
            return 'A faster pipeline would not help, and more devices would.'
        return 'A faster pipeline would not help. Mixed precision (--amp) or more devices would.'
    if wanted > pace.workers:
        ways = [_MORE_WORKERS.get(feeding.limit, more_workers)]
    else:
        cores = math.ceil((pace.load.cpu_seconds + pace.step.cpu_seconds) / pace.step.seconds)
        ways = [f'Keeping the device busy takes about {cores} cores, and it has {pace.cores:g}.']
    if pace.load.waiting_seconds > pace.load.cpu_seconds:
        ways.append('The workers mostly wait for their files, so faster storage would help.')
    elif any(map(decodes_video, leaf_datasets(run.loader().dataset))):
        ways.append(
            "A larger max_size for the frame cache, or its format='proxy', would help."
            if is_cached
            else 'The pipeline decodes video, which mmadapt.FrameCacheHook does far less often.'
        )
    elif not run.hooks(FastPipelineHook) and feeding.adds_fast_pipeline is None:
        ways.append('mmadapt.FastPipelineHook may make the same samples for less CPU.')
    return ' '.join(ways)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
