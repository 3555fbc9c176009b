"""FrameCacheHook against stock mmaction2, side by side from a cold start.

    python tools/benchmarks/video/speed.py [ROW ...] [--pipeline NAME ...] [--clips FOLDER]

Stock costs the same in every epoch, so it runs for fewer epochs than the cache does.
The cached run's figures include its first epoch, in which every video is decoded.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from rig import RECIPES, WORKERS, find_clips, make_clip, timed_run, upstream_pipeline, video_dataset


class Row(NamedTuple):
    height: int
    budget: float  # in epochs' worth of raw samples
    videos: int
    epochs: int
    stock_epochs: int = 1
    format: str = 'raw'
    accelerator_ms: float = 0.0


ROWS = {
    '256p': Row(256, 3.5, videos=48, epochs=64, stock_epochs=4),
    '720p': Row(720, 3.5, videos=40, epochs=44),
    'jpeg': Row(256, 0.5, videos=48, epochs=48, stock_epochs=4, format='jpeg'),
    'accelerator': Row(720, 4, videos=40, epochs=44, accelerator_ms=50),
    'hit': Row(256, 40, videos=48, epochs=16),
}
SHAPES = {
    'tsn': (8, 3, 224, 224),
    'slowonly': (1, 3, 8, 224, 224),
    'slowfast': (1, 3, 32, 224, 224),
}
BATCH_SIZE = 8
# Shorter runs for the costliest pairs, so that none takes more than three minutes.
SHORTER = {
    ('256p', 'slowfast'): dict(epochs=48),
    ('720p', 'slowfast'): dict(videos=32, epochs=40),
    ('accelerator', 'slowfast'): dict(videos=32, epochs=36),
}


class ConstantDataset(torch.utils.data.Dataset):
    """A sample that costs nothing to make. It is copied because sending it moves its storage."""

    def __init__(self, shape: tuple[int, ...], length: int) -> None:
        self.pixels = torch.ones(shape, dtype=torch.uint8).numpy()
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict:
        return dict(inputs=torch.from_numpy(self.pixels))


def measure(name: str, row: Row, pipeline: str, clips: list[Path], folder: Path) -> str:
    dataset = video_dataset(folder, clips, row.videos, upstream_pipeline(pipeline))
    epoch_bytes = row.videos * torch.Size(SHAPES[pipeline]).numel()
    cache = dict(cache_dir=folder / 'cache', max_size=row.budget * epoch_bytes, format=row.format)
    if name == 'hit':
        constant = ConstantDataset(SHAPES[pipeline], row.videos)
        timed_run(folder, dataset, row.epochs, BATCH_SIZE, cache)  # The budget keeps all of it.
        floors, hits = [], []
        for _ in range(3):
            floors.append(timed_run(folder, constant, row.epochs, BATCH_SIZE))
            hits.append(timed_run(folder, dataset, row.epochs, BATCH_SIZE, cache))
        floor, hit = (mean(run.cpu_ms for run in runs) for runs in (floors, hits))
        return (
            f'constant tensor {floor:.2f} ms, hit {hit:.2f} ms of CPU: {hit / floor:.2f}x '
            f'(hit rate {mean(run.hit_rate for run in hits):.0%})'
        )

    seconds = row.accelerator_ms / 1000
    stock = timed_run(folder, dataset, row.stock_epochs, BATCH_SIZE)
    cached = timed_run(folder, dataset, row.epochs, BATCH_SIZE, cache, seconds, unbroken=True)
    cpu = stock.cpu_ms
    # The best that stock could do: its workers never idle, and the accelerator never holds them up.
    wall = max(min(stock.wall_ms, cpu / WORKERS), row.accelerator_ms)
    line = f'stock {cpu:.0f} ms, cached {cached.cpu_ms:.1f} ms of CPU: {cpu / cached.cpu_ms:.1f}x'
    line += f'; decodes avoided {cached.decodes_avoided:.1%}'
    if row.format == 'raw':
        line += f' of {2 * row.budget / (2 * row.budget + 1):.1%}'
    if seconds:
        line += (
            f'; emulated utilisation {row.accelerator_ms / wall:.1%} -> '
            f'{row.accelerator_ms / cached.wall_ms:.1%}: {wall / cached.wall_ms:.1f}x, '
            f'time saved {1 - cached.wall_ms / wall:.1%}'
        )
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('rows', nargs='*', metavar='ROW', help=f'{", ".join(ROWS)} (default: all)')
    parser.add_argument('--pipeline', nargs='+', choices=RECIPES, default=list(RECIPES))
    parser.add_argument('--clips', type=Path, help='a folder of videos (default: synthetic ones)')
    parser.add_argument('--videos', type=int, help="the dataset's length, instead of the row's")
    parser.add_argument('--epochs', type=int, help="the cached run's length, instead of the row's")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f'there is no row {unknown.pop()}')
    chosen = {key: getattr(args, key) for key in ('videos', 'epochs') if getattr(args, key)}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.rows or ROWS:
            row = ROWS[name]
            own = Path(scratch, f'{row.height}.mp4')
            if args.clips:
                clips = find_clips(args.clips, row.height)
            else:
                clips = [own if own.exists() else make_clip(own, row.height)]
            for pipeline in args.pipeline:
                run = row._replace(**{**SHORTER.get((name, pipeline), {}), **chosen})
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    line = measure(name, run, pipeline, clips, Path(folder))
                print(f'{name} {pipeline}: {line}', flush=True)


if __name__ == '__main__':
    main()
