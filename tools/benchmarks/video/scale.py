"""The cache's planning and bookkeeping on a Kinetics-sized dataset, apart from any decoding.

    python tools/benchmarks/video/scale.py [--videos 240000]

The records that fill the folder are sparse stand-ins with the right names and sizes. A last part
follows the workers' memory through a real run of each format.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from clips import make_clip
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from rig import RUN_EPOCHS, listed_dataset, megabytes, timed_run, upstream_pipeline, video_dataset

from mmadapt._engine.keyed_loader import KeyedLoader, SampleKey
from mmadapt._video.cache import SampleCache
from mmadapt._video.dataset import CachedDataset
from mmadapt._video.loading.statistics import Counters
from mmadapt._video.namespace import Namespace
from mmadapt._video.policy.budget import Budget
from mmadapt._video.policy.windows import mean_window, window_length
from mmadapt._video.storage.folder import FolderStore
from mmadapt._video.storage.formats import Codec, Format
from mmadapt._video.storage.jobs import Job
from mmadapt._video.storage.layout import Address

BUDGET_EPOCHS = 3.5
RECORD_BYTES = 8 * 224 * 224 * 3
PROBES = 400


def add_stand_ins(store: FolderStore, namespace: str, videos: int) -> int:
    """Leave the folder as it is after a first epoch."""
    window, count = mean_window(BUDGET_EPOCHS), 0
    for epoch in range(int(window) + 1):
        os.makedirs(f'{store.root}/{namespace}/{epoch}', exist_ok=True)
    for sample in range(PROBES, videos):
        for epoch in range(1, window_length(sample, 0, window, cold=True)):
            descriptor = os.open(
                store.path(Address(namespace, epoch, sample)), os.O_CREAT | os.O_WRONLY
            )
            os.ftruncate(descriptor, RECORD_BYTES)
            os.close(descriptor)
            count += 1
    return count


def record_life_ms(cache: SampleCache) -> float:
    """CPU time to admit, write, read and free a record, for the best of five rounds."""
    budget, namespace = cache.budget, cache.namespace
    builder = namespace.builder(SampleKey(0, 1))
    clips = next(builder.make([SampleKey(0, 1)]))
    keys = [SampleKey(sample, 1) for sample in range(PROBES)]
    rounds = []
    for _ in range(5):
        start = time.process_time()
        for key in keys:
            budget.refresh(now=True)
            budget.make_room(1, RECORD_BYTES)
            if not budget.add(
                cache.address(key), cache.pack(namespace.builder(key), key, clips, Codec.NONE)
            ):
                raise SystemExit('The folder refused a record.')
            cache.sample(key)
        rounds.append((time.process_time() - start) / PROBES * 1000)
    return min(rounds)


def report_worker_memory(clips: list[Path], format: str, videos: int = 24) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        dataset = video_dataset(Path(scratch), clips, videos, upstream_pipeline('tsn'))
        cache = dict(max_size=videos * 2**20, format=format)
        sizes = timed_run(Path(scratch), dataset, RUN_EPOCHS, cache=cache).worker_megabytes
    quarters = ', '.join(f'{part.max():.0f}' for part in np.array_split(sizes, 4))
    print(f"A worker's peak in each quarter of {RUN_EPOCHS} epochs, {format}: {quarters} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--videos', type=int, default=240_000)
    videos = parser.parse_args().videos
    init_default_scope('mmaction')
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clips = [make_clip(folder / 'clip.mp4', 256)]
        dataset = listed_dataset(folder, clips * videos, upstream_pipeline('tsn'))
        settings = dict(dataset=dataset, batch_size=32, sampler=dict(type='DefaultSampler'))
        loader = Runner.build_dataloader(settings, seed=0)
        namespace = Namespace(loader.dataset, 0, Format())
        job = Job(
            int((BUDGET_EPOCHS + 1) * videos * RECORD_BYTES),
            namespace=namespace.name,
            end_epoch=100,
        )
        store = FolderStore(scratch)
        cache = SampleCache(namespace, Budget(store, job), Counters(0))
        cache.budget.announce(tidy=True)
        few = record_life_ms(cache)
        records = add_stand_ins(store, namespace.name, videos)

        # What a run that resumes on this folder does: identify the namespace, count every file, and
        # plan each key of an epoch.
        store.recount_soon()
        Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
        memory, start = megabytes('VmHWM'), time.perf_counter()
        cached = KeyedLoader(loader, CachedDataset(cache))
        cached.dataset.before_pass()
        cache.budget.announce(tidy=True)
        counted = time.perf_counter() - start
        window = mean_window(BUDGET_EPOCHS)
        planned = np.mean(
            [
                window_length(key.sample, key.epoch, window, cold=True)
                for batch in cached.indices
                for key in batch
            ]
        )
        seconds, memory = time.perf_counter() - start, megabytes('VmHWM') - memory
        print(
            f'{videos} videos, {records} records: {seconds:.1f} s ({counted:.1f} s to count the '
            f'files) and {memory:.0f} MB; mean first window {planned:.1f} epochs'
        )
        many = record_life_ms(cache)
        print(f'One record: {few:.2f} ms of CPU in an empty folder, {many:.2f} ms in this one')
        for format in ('raw', 'jpeg', 'proxy'):
            report_worker_memory(clips, format)


if __name__ == '__main__':
    main()
