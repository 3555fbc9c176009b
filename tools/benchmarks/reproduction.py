"""Whether one device reaches the accuracy of a recipe for several, on Fashion-MNIST.

It trains a small BatchNorm CNN on four real gloo ranks, and then on one process in each of the ways
that a user could. Fashion-MNIST is by Zalando Research (MIT); Debian packages it as
dataset-fashion-mnist.

Usage: python tools/benchmarks/reproduction.py [--seeds N] [--data FOLDER]
"""

from __future__ import annotations

import argparse
import functools
import gzip
import multiprocessing
import os
import statistics
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from mmengine.runner import Runner
from torch import nn
from torch.nn import functional

import mmadapt.compat  # noqa: F401

RANKS, BATCH_SIZE, IMAGES, EPOCHS = 4, 16, 15_360, 2
OPTIMIZERS = dict(
    SGD=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=5e-4),
    AdamW=dict(type='AdamW', lr=0.01, weight_decay=0.05),
)


@functools.cache
def read(folder: str, part: str) -> tuple[torch.Tensor, list[int]]:
    def array(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress(Path(folder, f'{part}-{name}-ubyte.gz').read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    images = torch.tensor(array('images-idx3', 16)).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, array('labels-idx1', 8).tolist()


@DATASETS.register_module()
class FashionMNIST(torch.utils.data.Dataset):
    def __init__(self, folder: str, count: int) -> None:
        (self.images, self.labels), self.count = read(folder, 'train'), count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(inputs=self.images[index], labels=self.labels[index])


@MODELS.register_module()
class Classifier(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.net = small_cnn()

    def forward(self, inputs: torch.Tensor, labels: Any = None, mode: str = 'tensor') -> Any:
        logits = self.net(inputs)
        return dict(loss=functional.cross_entropy(logits, labels)) if mode == 'loss' else logits


def small_cnn() -> nn.Module:
    layers = [
        layer
        for before, after in ((1, 16), (16, 32))
        for layer in (nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def config(data: str, count: int, seed: int, **settings: Any) -> dict[str, Any]:
    loader = dict(
        batch_size=BATCH_SIZE,
        dataset=dict(type='FashionMNIST', folder=data, count=count),
        sampler=dict(type='DefaultSampler', shuffle=True),
        collate_fn=dict(type='default_collate'),
    )
    quiet = dict(checkpoint=None, logger=None, timer=None)
    return dict(
        model=dict(type='Classifier'),
        train_dataloader=loader,
        default_hooks=quiet,
        log_level='ERROR',
        randomness=dict(seed=seed),
        **settings,
    )


def with_hook(mode: str) -> dict[str, Any]:
    return dict(custom_hooks=[dict(type='mmadapt.AutoBatchSizeHook', mode=mode)])


def train(cfg: Config, work_dir: str, test_images: int = 10_000) -> tuple[float, int]:
    """Top-1 in percent, and the number of updates."""
    cfg.update(work_dir=work_dir, experiment_name=uuid.uuid4().hex)
    runner = Runner.from_cfg(cfg)
    model = runner.train().eval()
    images, labels = read(cfg.train_dataloader.dataset.folder, 't10k')
    with torch.no_grad():
        net = getattr(model, 'module', model)
        predicted = torch.cat([net(part).argmax(1) for part in images[:test_images].split(250)])
    return 100 * float(np.mean(predicted.numpy() == labels[:test_images])), runner.max_iters


def train_rank(cfg: Config, folder: str, rank: int, results: Any) -> None:
    os.environ['LOCAL_RANK'] = str(rank)
    store = torch.distributed.FileStore(f'{folder}/store', RANKS)
    torch.distributed.init_process_group('gloo', store=store, rank=rank, world_size=RANKS)
    cfg.launcher = 'pytorch'
    result = train(cfg, folder, 10_000 if rank == 0 else 1)
    if rank == 0:
        results.put(result)


def train_on_ranks(cfg: Config, folder: str) -> tuple[float, int]:
    context = multiprocessing.get_context('fork')
    results = context.SimpleQueue()
    ranks = [
        context.Process(target=train_rank, args=(cfg, folder, n, results)) for n in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        raise RuntimeError('A rank failed.')
    return results.get()


def print_row(*names: str, results: list[tuple[float, int]]) -> None:
    scores = [score for score, _ in results]
    error = statistics.stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else 0
    top1 = f'{statistics.mean(scores):.2f} ± {error:.2f}'
    print('', *names, results[0][1], top1, '', sep=' | ', flush=True)


def recipe(data: str, seeds: int) -> None:
    base = dict(base_batch_size=RANKS * BATCH_SIZE)
    ways = {
        f'{RANKS} real ranks': {},
        **{f'`{mode}`': with_hook(mode) for mode in ('auto', 'full', 'safe')},
        '`--auto-scale-lr`': dict(auto_scale_lr=dict(base, enable=True)),
        'no hook': {},
    }
    schedule = [
        dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=50),
        dict(type='CosineAnnealingLR', convert_to_iter_based=True),
    ]
    for name, optimizer in OPTIMIZERS.items():
        settings = dict(
            optim_wrapper=dict(optimizer=optimizer),
            param_scheduler=schedule,
            train_cfg=dict(by_epoch=True, max_epochs=EPOCHS),
            auto_scale_lr=base,
        )
        for way, changes in ways.items():
            results = []
            for seed in range(seeds):
                cfg = Config(config(data, IMAGES, seed, **{**settings, **changes}))
                with tempfile.TemporaryDirectory() as folder:
                    results.append((train_on_ranks if 'ranks' in way else train)(cfg, folder))
            print_row(name, way, results=results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--seeds', type=int, default=5)
    parser.add_argument('--data', default='/usr/share/datasets/fashion-mnist')
    args = parser.parse_args()
    if not Path(args.data).is_dir():
        parser.error(f'{args.data} is no folder. Install dataset-fashion-mnist, or give --data.')
    torch.set_num_threads(1)
    read(args.data, 'train'), read(args.data, 't10k')  # once, before the ranks fork
    recipe(args.data, args.seeds)


if __name__ == '__main__':
    main()
