"""What the video benchmarks share: clips, the upstream pipelines, and one timed run."""

from __future__ import annotations

import gc
import itertools
import os
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmadapt.compat  # noqa: F401
from mmadapt._engine.loader import stop_train_workers

WORKERS = 2
RECIPES = {
    'tsn': 'tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x8-100e_kinetics400-rgb.py',
    'slowonly': 'slowonly/slowonly_r50_8xb16-8x8x1-256e_kinetics400-rgb.py',
    'slowfast': 'slowfast/slowfast_r50_8xb8-4x16x1-256e_kinetics400-rgb.py',
}
SIZES = {256: (340, 256), 720: (1280, 720)}


def upstream_pipeline(name: str) -> list[dict]:
    import mmaction

    path = Path(mmaction.__file__).parent / '.mim/configs/recognition' / RECIPES[name]
    return Config.fromfile(path).train_dataloader.dataset.pipeline


def find_clips(folder: Path, height: int) -> list[Path]:
    """The videos in ``folder`` whose short side is ``height``."""
    clips = []
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in ('.mp4', '.mkv', '.webm', '.avi', '.mov'):
            with av.open(str(path)) as container:
                stream = container.streams.video[0]
                if min(stream.width, stream.height) == height:
                    clips.append(path.resolve())
    if not clips:
        raise SystemExit(f'{folder} has no video whose short side is {height}.')
    return clips


def make_clip(path: Path, height: int) -> Path:
    """Ten seconds of a camera drifting over a texture, with x264's defaults."""
    width = SIZES[height][0]
    random = np.random.default_rng(0)
    octaves = [random.normal(size=(cells, cells, 3)).astype(np.float32) for cells in (6, 30, 200)]
    texture = sum(cv2.resize(octave, (2 * width, 2 * width)) for octave in octaves)
    texture = np.clip(128 + 35 * texture, 0, 255).astype(np.uint8)
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('libx264', rate=30)
        stream.width, stream.height, stream.pix_fmt = width, height, 'yuv420p'
        for number in range(300):
            camera = cv2.getRotationMatrix2D((width, width), number / 10, 1 + number / 1000)
            camera[:, 2] -= width / 2
            image = cv2.warpAffine(texture, camera, (width, height))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format='rgb24')))
        container.mux(stream.encode())
    return path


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


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class _Unbroken(InfiniteSampler):
    """Yields only what the timed run reads, so that workers decode nothing before or after it."""

    samples = 0

    def _infinite_indices(self) -> Iterator[int]:
        yield from itertools.islice(super()._infinite_indices(), self.samples)


class _Stopwatch(Hook):
    priority = 'HIGHEST'

    def before_train(self, runner: Runner) -> None:
        loader = runner.train_dataloader
        loader.sampler.samples = runner.max_iters * loader.batch_size
        stop_train_workers(runner)
        self.cpu, self.wall = _cpu_seconds(), time.perf_counter()

    def after_train(self, runner: Runner) -> None:
        self.wall = time.perf_counter() - self.wall
        # A child's CPU time counts only once it has exited.
        runner.train_loop.dataloader._iterator._shutdown_workers()
        self.cpu = _cpu_seconds() - self.cpu


@dataclass
class Result:
    cpu_ms: float  # per sample, this process and its workers
    wall_ms: float
    decodes_avoided: float
    hit_rate: float


def video_dataset(folder: Path, clips: list[Path], videos: int, pipeline: list) -> dict:
    """A dataset of ``videos`` entries that go through ``clips`` in turn. The cache shares nothing
    between two entries, even for the same file."""
    listing = folder / 'list.txt'
    listing.write_text(''.join(f'{clips[at % len(clips)]}\t0\n' for at in range(videos)))
    return dict(type='VideoDataset', ann_file=str(listing), delimiter='\t', pipeline=pipeline)


def timed_run(
    folder: Path,
    dataset: Any,
    epochs: int,
    batch_size: int,
    cache: dict | None = None,
    seconds_per_sample: float = 0.0,
    unbroken: bool = False,
) -> Result:
    """Train with a real Runner, and time everything from ``before_train`` on.

    With ``unbroken``, one epoch follows another with no restart of the loader. A restart empties
    its queue, which is nothing in an epoch of thousands of batches, but most of an epoch of six.
    """
    sampler, loop = dict(type='DefaultSampler'), dict(by_epoch=True, max_epochs=epochs)
    if unbroken:
        samples = epochs * len(Path(dataset['ann_file']).read_text().splitlines())
        sampler = dict(type=_Unbroken)
        loop = dict(by_epoch=False, max_iters=samples // batch_size)
    stopwatch = _Stopwatch()
    hooks = [dict(type='mmadapt.FrameCacheHook', **cache)] if cache else []
    runner = Runner(
        EmulatedAccelerator(seconds_per_sample),
        str(folder / 'run'),
        train_dataloader=dict(
            dataset=dataset,
            batch_size=batch_size,
            num_workers=WORKERS,
            persistent_workers=True,
            sampler=sampler,
        ),
        train_cfg=loop,
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(checkpoint=None, logger=None),
        custom_hooks=[stopwatch, *hooks],
        # As in mmaction2's default_runtime.py.
        env_cfg=dict(mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0), dist_cfg={}),
        randomness=dict(seed=0),
        default_scope='mmaction',
        log_level='ERROR',
        experiment_name=os.urandom(6).hex(),
    )
    gc.collect()
    runner.train()
    samples = runner.model.samples
    counts = dict(decodes=samples, hits=0)
    if cache:
        counts = runner.train_loop.dataloader.dataset.cache.counters.totals()
    return Result(
        cpu_ms=1000 * stopwatch.cpu / samples,
        wall_ms=1000 * stopwatch.wall / samples,
        decodes_avoided=1 - counts['decodes'] / samples,
        hit_rate=counts['hits'] / samples,
    )
