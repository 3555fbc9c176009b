"""What the lossy formats do to accuracy, on clips of moving Fashion-MNIST items.

    python tools/benchmarks/video/accuracy.py [--data FOLDER] [--seeds 0 1 2 3 4]

Fashion-MNIST is by Zalando Research (MIT licence); Debian's dataset-fashion-mnist installs it. The
items keep their own 28 pixels, so a codec's errors fall on the texture that tells them apart. All
formats train on the same draws in the same order, and all validate on exact frames.
"""

from __future__ import annotations

import argparse
import gzip
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import av
import cv2
import numpy as np
import torch
from clips import write_video
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from rig import quiet_runner, without_estimate
from torch import nn

CLIPS, FRAMES, SIDE, CROP, EPOCHS = 1000, 24, 64, 48, 5
FORMATS = ('raw', 'jpeg', 'proxy')


def moving_item(item: np.ndarray, random: np.random.Generator) -> Iterator[av.VideoFrame]:
    """A tinted item that drifts and turns over a dim, uneven background."""
    background = cv2.resize(random.uniform(0, 60, (6, 6, 3)), (SIDE, SIDE))
    tint = random.uniform(0.6, 1, 3)
    for angle, x, y in np.linspace(*random.uniform((-10, 15, 15), (10, 21, 21), (2, 3)), FRAMES):
        motion = cv2.getRotationMatrix2D((14, 14), angle, 1) + np.array([[0, 0, x], [0, 0, y]])
        image = np.maximum(background, cv2.warpAffine(item, motion, (SIDE, SIDE))[..., None] * tint)
        yield av.VideoFrame.from_ndarray(image.astype(np.uint8), format='rgb24')


def make_clips(data: Path, folder: Path, split: str) -> Path:
    listing = folder / f'{split}.txt'
    if not listing.exists():
        images, labels = (
            np.frombuffer(gzip.decompress((data / name).read_bytes()), np.uint8)
            for name in (f'{split}-images-idx3-ubyte.gz', f'{split}-labels-idx1-ubyte.gz')
        )
        random, lines = np.random.default_rng(len(split)), []
        for at, item in enumerate(images[16:].reshape(-1, 28, 28)[:CLIPS]):
            write_video(folder / f'{split}{at}.mp4', moving_item(item, random), crf='18')
            lines.append(f'{split}{at}.mp4 {labels[8 + at]}\n')
        listing.write_text(''.join(lines))
    return listing


class SmallTSN(BaseModel):
    """Scores each frame and takes the mean. It keeps its first batches, for the PSNR."""

    def __init__(self) -> None:
        super().__init__()
        widths = (3, 16, 32, 64)
        blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in zip(widths, widths[1:])
        ]
        self.net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * (CROP // 8) ** 2, 10))
        self.first_inputs: list[torch.Tensor] = []

    def forward(self, inputs: list, data_samples: list, mode: str) -> Any:
        clips = torch.stack(inputs).float()
        labels = torch.cat([sample.gt_label for sample in data_samples])
        scores = self.net(clips.flatten(0, 1) / 255).view(len(clips), -1, 10).mean(1)
        if mode == 'predict':
            return [dict(right=right) for right in (scores.argmax(1) == labels).tolist()]
        if len(self.first_inputs) < 20:
            self.first_inputs.append(clips)
        return dict(loss=nn.functional.cross_entropy(scores, labels))


class Top1(BaseMetric):
    default_prefix = 'acc'

    def process(self, data_batch: Any, data_samples: list) -> None:
        self.results.extend(sample['right'] for sample in data_samples)

    def compute_metrics(self, results: list) -> dict:
        return dict(top1=100 * mean(results))


def loader(listing: Path, *, training: bool) -> dict:
    crop = [dict(type='RandomCrop', size=CROP), dict(type='Flip')]
    pipeline = [
        dict(type='DecordInit'),
        dict(type='SampleFrames', clip_len=1, num_clips=2, test_mode=not training),
        dict(type='DecordDecode'),
        *(crop if training else [dict(type='CenterCrop', crop_size=CROP)]),
        dict(type='FormatShape', input_format='NCHW'),
        dict(type='PackActionInputs'),
    ]
    prefix = dict(video=str(listing.parent))
    dataset = dict(
        type='VideoDataset', ann_file=str(listing), data_prefix=prefix, pipeline=pipeline
    )
    return dict(
        dataset=dataset, batch_size=25, sampler=dict(type='DefaultSampler', shuffle=training)
    )


def train(folder: Path, format: str, seed: int) -> tuple[float, torch.Tensor]:
    torch.manual_seed(seed)
    model = SmallTSN()
    hook = dict(type='mmadapt.FrameCacheHook', cache_dir=folder, max_size='1GiB', format=format)
    runner = quiet_runner(
        model,
        folder,
        train_dataloader=loader(folder / 'train.txt', training=True),
        val_dataloader=loader(folder / 't10k.txt', training=False),
        train_cfg=dict(by_epoch=True, max_epochs=EPOCHS, val_interval=EPOCHS),
        val_cfg={},
        val_evaluator=dict(type=Top1),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=0.002)),
        param_scheduler=dict(type='mmadapt.WarmupCosineLR', warmup=0.5, convert_to_iter_based=True),
        custom_hooks=[hook],
        randomness=dict(seed=seed),
    )
    with without_estimate():
        runner.train()
    return runner.message_hub.get_scalar('val/acc/top1').current(), torch.cat(model.first_inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--data', type=Path, default='/usr/share/datasets/fashion-mnist')
    parser.add_argument('--seeds', type=int, nargs='+', default=range(5))
    parser.add_argument('--work-dir', type=Path, help='keeps the clips for another call')
    args = parser.parse_args()
    if not (args.data / 'train-images-idx3-ubyte.gz').is_file():
        parser.error(f'{args.data} does not hold Fashion-MNIST. Install dataset-fashion-mnist')
    torch.set_num_threads(1)
    scores: dict[str, list[float]] = {format: [] for format in FORMATS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.work_dir or Path(scratch)
        folder.mkdir(exist_ok=True)
        for split in ('train', 't10k'):
            make_clips(args.data, folder, split)
        for seed in args.seeds:
            runs = {format: train(folder, format, seed) for format in FORMATS}
            for format, (top1, inputs) in runs.items():
                scores[format].append(top1)
                psnr = 10 * torch.log10(255**2 / (inputs - runs['raw'][1]).square().mean())
                print(f'seed {seed} {format}: top-1 {top1:.1f}, PSNR {psnr:.1f} dB', flush=True)
    for format in FORMATS if len(args.seeds) > 1 else ():
        changes = [ours - exact for ours, exact in zip(scores[format], scores['raw'])]
        print(
            f'{format}: {mean(scores[format]):.1f} (sd {stdev(scores[format]):.1f}), '
            f'{mean(changes):+.1f} against raw (sd {stdev(changes):.1f})'
        )


if __name__ == '__main__':
    main()
