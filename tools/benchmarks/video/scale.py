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
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from rig import make_clip, upstream_pipeline, video_dataset

from mmadapt._engine.visits import Visit, VisitLoader
from mmadapt._video.budget import Budget
from mmadapt._video.dataset import CachedDataset
from mmadapt._video.jobs import Job
from mmadapt._video.plan import mean_window, window_length
from mmadapt._video.store import Store
from mmadapt._video.supply import Supply
from mmadapt._video.tally import Tally
from mmadapt._video.view import View

BUDGET_EPOCHS = 3.5
RECORD_BYTES = 8 * 224 * 224 * 3
PROBES = 400


def peak_megabytes() -> float:
    status = Path('/proc/self/status').read_text()
    return int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e6


def add_stand_ins(store: Store, view: str, videos: int) -> int:
    """Leave the folder as it is after a first epoch."""
    window, count = mean_window(BUDGET_EPOCHS), 0
    for epoch in range(int(window) + 1):
        os.makedirs(f'{store.root}/{view}/{epoch}', exist_ok=True)
    for sample in range(PROBES, videos):
        for epoch in range(1, window_length(sample, 0, window, cold=True)):
            descriptor = os.open(store.path(view, epoch, sample), os.O_CREAT | os.O_WRONLY)
            os.ftruncate(descriptor, RECORD_BYTES)
            os.close(descriptor)
            count += 1
    return count


def record_life_ms(supply: Supply) -> float:
    """CPU time to admit, write, read and free a record, for the best of five rounds."""
    budget, view = supply.budget, supply.view
    maker = view.maker(Visit(0, 1))
    clips = next(maker.make([Visit(0, 1)]))
    visits = [Visit(sample, 1) for sample in range(PROBES)]
    rounds = []
    for _ in range(5):
        start = time.process_time()
        for visit in visits:
            budget.refresh(now=True)
            budget.make_room(1, RECORD_BYTES)
            if not budget.add(view.name, visit, view.pack(view.maker(visit), visit, clips)):
                raise SystemExit('The folder refused a record.')
            supply.sample(visit)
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
        dataset = video_dataset(folder, clips, videos, upstream_pipeline('tsn'))
        settings = dict(dataset=dataset, batch_size=32, sampler=dict(type='DefaultSampler'))
        loader = Runner.build_dataloader(settings, seed=0)
        view = View(loader.dataset, 0, 'raw')
        job = Job(int((BUDGET_EPOCHS + 1) * videos * RECORD_BYTES), view=view.name, end_epoch=100)
        store = Store(scratch)
        supply = Supply(view, Budget(store, job), Tally(0))
        supply.budget.announce(tidy=True)
        few = record_life_ms(supply)
        records = add_stand_ins(store, view.name, videos)

        # What a run that resumes on this folder does: identify the view, count every file, and
        # plan each visit of an epoch.
        store.recount_soon()
        Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
        memory, start = peak_megabytes(), time.perf_counter()
        cached = VisitLoader(loader, CachedDataset(supply))
        cached.dataset.before_pass()
        supply.budget.announce(tidy=True)
        counted = time.perf_counter() - start
        window = mean_window(BUDGET_EPOCHS)
        planned = np.mean(
            [
                window_length(visit.sample, visit.epoch, window, cold=True)
                for batch in cached._index_sampler
                for visit in batch
            ]
        )
        seconds, memory = time.perf_counter() - start, peak_megabytes() - memory
        print(
            f'{videos} videos, {records} records: {seconds:.1f} s ({counted:.1f} s to count the '
            f'files) and {memory:.0f} MB; mean first window {planned:.1f} epochs'
        )
        many = record_life_ms(supply)
        print(f'One record: {few:.2f} ms of CPU in an empty folder, {many:.2f} ms in this one')


if __name__ == '__main__':
    main()
