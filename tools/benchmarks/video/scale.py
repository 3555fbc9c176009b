"""The cache's planning and bookkeeping on a Kinetics-sized dataset, apart from any decoding.

    python tools/benchmarks/video/scale.py [--videos 240000]

The records that fill the folder are sparse stand-ins with the right names and sizes.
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
from rig import listed_dataset, upstream_pipeline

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
from mmadapt._video.storage.store import Address

BUDGET_EPOCHS = 3.5
RECORD_BYTES = 8 * 224 * 224 * 3
PROBES = 400


def peak_megabytes() -> float:
    status = Path('/proc/self/status').read_text()
    return int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e6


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
        memory, start = peak_megabytes(), time.perf_counter()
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
        seconds, memory = time.perf_counter() - start, peak_megabytes() - memory
        print(
            f'{videos} videos, {records} records: {seconds:.1f} s ({counted:.1f} s to count the '
            f'files) and {memory:.0f} MB; mean first window {planned:.1f} epochs'
        )
        many = record_life_ms(cache)
        print(f'One record: {few:.2f} ms of CPU in an empty folder, {many:.2f} ms in this one')


if __name__ == '__main__':
    main()
