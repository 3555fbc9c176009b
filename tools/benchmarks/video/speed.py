"""FrameCacheHook, stock mmaction2 and the usual workarounds, side by side.

    python tools/benchmarks/video/speed.py [TABLE ...] [--pipeline NAME ...] [--clips FOLDER]

Each figure is stock's CPU time per sample over the variant's, as the median of several runs.
"Steady" leaves out the first epoch. "Cold" is a run of 100 epochs that starts with nothing: it adds
a hundredth of what the first epoch, and any preparation, took more.
"""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import clips as making
import torch
from rig import RECIPES, WORKERS, Result, timed_run, upstream_pipeline, video_dataset

KINETICS_BYTES_PER_VIDEO = 200 * 2**30 // 240_000
SAMPLE_BYTES = {'tsn': 8 * 224**2 * 3, 'slowonly': 8 * 224**2 * 3, 'slowfast': 32 * 224**2 * 3}
ACCELERATOR_MS = 20.0


class Variant(NamedTuple):
    """How long to run one variant. Those without windows need few videos to be steady."""

    videos: int
    epochs: int
    repeats: int = 1


TABLES = {
    '256p': dict(
        stock=Variant(6, 5),
        raw=Variant(24, 13),
        jpeg=Variant(24, 24),
        proxy=Variant(12, 3, 4),
        frames=Variant(6, 3, 8),
        short_gop=Variant(6, 3, 2),
    ),
    '720p': dict(
        stock=Variant(2, 5),
        proxy=Variant(4, 2, 36),
        frames=Variant(2, 3, 24),
        short_gop=Variant(2, 3, 6),
    ),
    '720p-records': dict(stock=Variant(2, 5), raw=Variant(12, 6), jpeg=Variant(12, 16)),
    'kinds': dict(stock=Variant(6, 4), raw=Variant(12, 13)),
}
DEFAULT_TABLES = ('256p', '720p', 'kinds')
# SlowFast's samples are four times as large, so its windows are a quarter as long.
SLOWFAST_EPOCHS = {'raw': 5, 'jpeg': 7}


class Prepared(NamedTuple):
    paths: list[Path]
    cpu_ms: float  # per video
    bytes_per_video: float


def prepare(clips: list[Path], make: Callable[[Path, Path], Path], folder: Path) -> Prepared:
    start = time.process_time()
    folder.mkdir(parents=True)
    paths = [make(clip, folder / f'{at}.mp4') for at, clip in enumerate(clips)]
    size = sum(path.stat().st_size for path in folder.rglob('*') if path.is_file())
    return Prepared(paths, 1000 * (time.process_time() - start) / len(clips), size / len(clips))


def frames_dataset(folder: Path, paths: list[Path], videos: int, pipeline: list) -> dict:
    lines = [f'{path} {len(list(path.iterdir()))} 0\n' for path in paths]
    (folder / 'list.txt').write_text(''.join(lines[at % len(lines)] for at in range(videos)))
    steps = [pipeline[1], dict(type='RawFrameDecode'), *pipeline[3:]]
    return dict(type='RawframeDataset', ann_file=str(folder / 'list.txt'), pipeline=steps)


def run_variant(
    table: str, name: str, pipeline: str, clips: list[Path], peer: Prepared | None, seed: int
) -> Result:
    videos, epochs, repeats = TABLES[table][name]
    videos = math.ceil(videos / len(clips)) * len(clips)
    if pipeline == 'slowfast':
        epochs = min(epochs, SLOWFAST_EPOCHS.get(name, epochs) * (2 if table == 'kinds' else 1))
    budget, accelerator_ms = KINETICS_BYTES_PER_VIDEO, 0.0
    if table == 'kinds':
        budget = 3.5 * SAMPLE_BYTES[pipeline]
    elif (table, name) == ('720p', 'proxy'):
        budget, accelerator_ms = mean(clip.stat().st_size for clip in clips), ACCELERATOR_MS
    cache = None if peer or name == 'stock' else dict(max_size=budget * videos, format=name)
    with tempfile.TemporaryDirectory() as scratch:
        build = frames_dataset if name == 'frames' else video_dataset
        paths = peer.paths if peer else clips
        dataset = build(Path(scratch), paths, videos, upstream_pipeline(pipeline))
        options = dict(repeats=repeats, cache=cache, accelerator_ms=accelerator_ms, seed=seed)
        result = timed_run(Path(scratch), dataset, epochs, **options)
    if peer:
        return result._replace(cpu=result.cpu._replace(first_extra=peer.cpu_ms))
    return result


def compare(
    table: str, label: str, clips: list[Path], peers: dict[str, Prepared], args: argparse.Namespace
) -> None:
    names = [name for name in TABLES[table] if name in ('stock', *(args.only or [name]))]
    for pipeline in args.pipeline:
        runs = [
            {
                name: run_variant(table, name, pipeline, clips, peers.get(name), seed)
                for name in names
            }
            for seed in range(args.runs)
        ]
        stock = median(run['stock'].cpu.steady for run in runs)
        print(f'{label} {pipeline} stock: {stock:.0f} ms', flush=True)
        for name in names[1:]:
            pairs = [(run['stock'], run[name]) for run in runs]
            steady = sorted(theirs.cpu.steady / ours.cpu.steady for theirs, ours in pairs)
            cold = median(theirs.cpu.steady / ours.cpu.cold for theirs, ours in pairs)
            ms = median(ours.cpu.steady for _, ours in pairs)
            line = (
                f'{label} {pipeline} {name}: {ms:.1f} ms, '
                f'steady {median(steady):.1f}x ({steady[0]:.1f} to {steady[-1]:.1f}), '
                f'cold {cold:.1f}x'
            )
            if name in peers:
                line += f', {peers[name].bytes_per_video / 1000:.0f} KB a video'
            else:
                line += f', hits {median(ours.hit_rate for _, ours in pairs):.1%}'
            if (table, name) == ('720p', 'proxy'):
                line += _utilisation(pairs)
            print(line, flush=True)


def _utilisation(pairs: list[tuple[Result, Result]]) -> str:
    # The best that stock could do: its workers never idle, and the accelerator never holds them up.
    stock = median(max(theirs.cpu.steady / WORKERS, ACCELERATOR_MS) for theirs, _ in pairs)
    steady, cold = (
        median(getattr(ours.wall, of) for _, ours in pairs) for of in ('steady', 'cold')
    )
    return (
        f'; emulated utilisation {ACCELERATOR_MS / stock:.1%} -> {ACCELERATOR_MS / steady:.0%} '
        f'({stock / steady:.1f}x), cold {ACCELERATOR_MS / cold:.0%} ({stock / cold:.1f}x)'
    )


def measure(table: str, scratch: Path, args: argparse.Namespace) -> None:
    height = 720 if table.startswith('720') else 256
    if args.clips:
        clips = making.find_clips(args.clips, height)
    else:
        clips = [making.make_clip(scratch / 'clip.mp4', height)]
    if table == 'kinds':
        compare(table, 'h264', clips, {}, args)
        for kind, make in (('hevc', making.as_hevc), ('cut', making.as_cut)):
            compare(table, kind, prepare(clips, make, scratch / kind).paths, {}, args)
        return
    makers = dict(frames=making.as_frames, short_gop=making.as_short_gop)
    wanted = set(makers) & set(TABLES[table]) & set(args.only or makers)
    peers = {name: prepare(clips, makers[name], scratch / name) for name in wanted}
    compare(table, table, clips, peers, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument(
        'tables',
        nargs='*',
        metavar='TABLE',
        help=f'{", ".join(DEFAULT_TABLES)}, or on request 720p-records',
    )
    parser.add_argument('--pipeline', nargs='+', choices=RECIPES, default=list(RECIPES))
    parser.add_argument('--only', nargs='+', choices=TABLES['256p'], help='variants beside stock')
    parser.add_argument('--clips', type=Path, help='a folder of videos (default: synthetic ones)')
    parser.add_argument('--runs', type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f'there is no table {unknown.pop()}')
    torch.set_num_threads(1)
    for table in args.tables or DEFAULT_TABLES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(table, Path(scratch), args)


if __name__ == '__main__':
    main()
