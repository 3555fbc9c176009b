"""What the video benchmarks share: the upstream pipelines, and one timed run."""

from __future__ import annotations

import gc
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import mmengine.runner.runner
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmadapt.compat  # noqa: F401
from mmadapt._video import hook
from mmadapt._video.estimate import Timings

RUN_EPOCHS = 100
WORKERS = 2
RECIPES = {
    'tsn': 'tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x8-100e_kinetics400-rgb.py',
    'slowonly': 'slowonly/slowonly_r50_8xb16-8x8x1-256e_kinetics400-rgb.py',
    'slowfast': 'slowfast/slowfast_r50_8xb8-4x16x1-256e_kinetics400-rgb.py',
}


def upstream_pipeline(name: str) -> list[dict]:
    import mmaction

    path = Path(mmaction.__file__).parent / '.mim/configs/recognition' / RECIPES[name]
    return Config.fromfile(path).train_dataloader.dataset.pipeline


class EmulatedAccelerator(BaseModel):
    """Sleeps for each sample, as a process does while it waits for a device."""

    def __init__(self, seconds_per_sample: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seconds_per_sample = seconds_per_sample
        self.samples = 0

    def forward(self, *args: Any) -> None:
        raise NotImplementedError

    def train_step(self, data: dict, optim_wrapper: Any) -> dict:
        self.samples += len(data['inputs'])
        for inputs in data['inputs']:
            # A copy to the device would touch every page too.
            inputs.as_strided((inputs.numel() // 4096,), (4096,)).max()
        time.sleep(self.seconds_per_sample * len(data['inputs']))
        return {}


class _EnoughError(Exception):
    pass


class _Stopwatch(Hook):
    """Reads the clocks after each epoch, when the workers have nothing left to prefetch."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs
        self.readings: list[tuple[float, float, int, int]] = []
        self.worker_megabytes: list[float] = []

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.workers = runner.train_dataloader._iterator._workers

    def before_train(self, runner: Runner) -> None:
        self.readings.append((time.process_time(), time.perf_counter(), 0, 0))

    def after_train_epoch(self, runner: Runner) -> None:
        cpu = time.process_time() + sum(_cpu_seconds(worker.pid) for worker in self.workers)
        cache = getattr(runner.train_dataloader.dataset, 'cache', None)
        hits = cache.counters.totals()['hits'] if cache else 0
        self.readings.append((cpu, time.perf_counter(), runner.model.samples, hits))
        self.worker_megabytes.append(max(megabytes('RssAnon', each.pid) for each in self.workers))
        if runner.epoch + 1 == self.epochs:
            raise _EnoughError


def megabytes(field: str, pid: int | str = 'self') -> float:
    status = Path(f'/proc/{pid}/status').read_text()
    return int(status.partition(f'{field}:')[2].split()[0]) * 1024 / 1e6


def _cpu_seconds(pid: int) -> float:
    """User and system time, of all threads."""
    fields = Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf('SC_CLK_TCK')


class Cost(NamedTuple):
    """Milliseconds per sample after the first epoch, and what that one took more per video."""

    steady: float
    first_extra: float

    @property
    def cold(self) -> float:
        """Per sample, over a whole run that starts with nothing."""
        return self.steady + max(self.first_extra, 0) / RUN_EPOCHS


class Result(NamedTuple):
    cpu: Cost  # of this process and its workers
    wall: Cost
    hit_rate: float  # after the first epoch
    worker_megabytes: list[float]  # of the larger worker's heap, after each epoch


def video_dataset(folder: Path, clips: list[Path], videos: int, pipeline: list) -> dict:
    """A dataset of ``videos`` files, which are copies of ``clips`` in turn."""
    names = []
    for at in range(videos):
        clip = clips[at % len(clips)]
        names.append(shutil.copyfile(clip, folder / f'{at}{clip.suffix}'))
    return listed_dataset(folder, names, pipeline)


def listed_dataset(folder: Path, paths: list[Path], pipeline: list) -> dict:
    listing = folder / 'list.txt'
    listing.write_text(''.join(f'{path}\t0\n' for path in paths))
    return dict(type='VideoDataset', ann_file=str(listing), delimiter='\t', pipeline=pipeline)


def quiet_runner(model: BaseModel, folder: Path, **settings: Any) -> Runner:
    with mock.patch.object(mmengine.runner.runner, 'collect_env', dict):
        return Runner(
            model,
            str(folder / 'run'),
            default_hooks=dict(checkpoint=None, logger=None),
            default_scope='mmaction',
            log_level='ERROR',
            experiment_name=os.urandom(6).hex(),
            **{'optim_wrapper': dict(optimizer=dict(type='SGD', lr=0.1)), **settings},
        )


def without_estimate() -> Any:
    """The estimate in the log is a fixed cost, which a few videos would make look large."""
    return mock.patch.object(hook, 'time_formats', return_value=Timings([], ['it was left out']))


def timed_run(
    folder: Path,
    dataset: dict,
    epochs: int,
    *,
    repeats: int = 1,
    cache: dict | None = None,
    accelerator_ms: float = 0.0,
    seed: int = 0,
) -> Result:
    """Time the first ``epochs`` epochs of a real Runner that is set to run for 100.

    The loader starts afresh in each epoch, with persistent workers, as in mmaction2's configs.
    ``repeats`` makes an epoch go through the videos that many times.
    """
    videos = len(Path(dataset['ann_file']).read_text().splitlines())
    stopwatch = _Stopwatch(epochs)
    hooks = [dict(type='mmadapt.FrameCacheHook', cache_dir=folder, **cache)] if cache else []
    runner = quiet_runner(
        EmulatedAccelerator(accelerator_ms / 1000),
        folder,
        train_dataloader=dict(
            dataset=dict(type='RepeatDataset', dataset=dataset, times=repeats),
            batch_size=min(6, videos * repeats // WORKERS),
            num_workers=WORKERS,
            persistent_workers=True,
            sampler=dict(type='DefaultSampler'),
        ),
        train_cfg=dict(by_epoch=True, max_epochs=RUN_EPOCHS),
        custom_hooks=[stopwatch, *hooks],
        # As in mmaction2's default_runtime.py.
        env_cfg=dict(mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0), dist_cfg={}),
        randomness=dict(seed=seed),
    )
    gc.collect()
    with without_estimate(), suppress(_EnoughError):
        runner.train()
    runner.train_dataloader._iterator._shutdown_workers()
    start, first, *_, last = stopwatch.readings
    samples = last[2] - first[2]

    def cost(clock: int) -> Cost:
        steady = 1000 * (last[clock] - first[clock]) / samples
        return Cost(steady, (1000 * (first[clock] - start[clock]) - steady * first[2]) / videos)

    return Result(cost(0), cost(1), (last[3] - first[3]) / samples, stopwatch.worker_megabytes)
