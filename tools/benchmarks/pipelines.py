"""CPU per sample of upstream training pipelines: stock, with FastPipelineHook, and albumentations.

Each side is a real DataLoader with one worker, and the time is that of the worker and the main
process together, so it includes the transfer. The sides take turns. Prints a Markdown table, and
exits with 1 if the hook misses a target or any of its batches differs from stock's.

Usage: python tools/benchmarks/pipelines.py [NAME ...] [--data FOLDER] [--rounds N] [--no-peer]
"""

from __future__ import annotations

import argparse
import gc
import importlib
import logging
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmengine import Config, DefaultScope
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from pipelines_data import make_data
from pipelines_peer import install_peer, peer_transform
from torch.utils.data import DataLoader

import mmadapt.compat  # noqa: F401
from mmadapt import FastPipelineHook
from mmadapt._engine.packages import package_folder
from mmadapt._loading.check import fingerprint


class Recipe(NamedTuple):
    toolbox: str
    config: str
    batches: int  # in one round
    must: float
    aim: float


RECIPES = {
    'RTMDet': Recipe('mmdet', 'rtmdet/rtmdet_s_8xb32-300e_coco.py', 1, 3, 5),
    'Mask R-CNN': Recipe('mmdet', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py', 12, 2.5, 4),
    'YOLOX': Recipe('mmdet', 'yolox/yolox_s_8xb8-300e_coco.py', 2, 1.7, 3),
    'ADE20K': Recipe('mmseg', 'pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py', 8, 2, 3),
    'Faster R-CNN': Recipe('mmdet', 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', 16, 1.15, 1.4),
    'Cityscapes': Recipe(
        'mmseg', 'pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py', 3, 1.15, 1.4
    ),
    'ResNet-50': Recipe('mmpretrain', 'resnet/resnet50_8xb32_in1k.py', 4, 1, 1.2),
    'Swin-T': Recipe('mmpretrain', 'swin_transformer/swin-tiny_16xb64_in1k.py', 1, 1, 1.2),
}
WARM_ROUNDS = 2


class Side:
    """A loader, and the CPU time that its rounds have taken."""

    def __init__(self, loader: DataLoader, samples: int) -> None:
        self.loader, self._samples = loader, samples
        self._rng = np.random.default_rng(0)
        self.worker = self.main = 0.0

    def run_round(self, is_timed: bool) -> list[Any]:
        """Returns the fingerprints of the batches."""
        size = len(self.loader.dataset)
        self.loader.sampler[:] = self._rng.integers(size, size=self._samples).tolist()
        worker, main, prints = self._worker_seconds(), time.process_time(), []
        for batch in self.loader:
            paused = time.thread_time()
            prints.append(fingerprint(batch))
            main += time.thread_time() - paused
            del batch
        if is_timed:
            self.main += time.process_time() - main
            self.worker += self._worker_seconds() - worker
        return prints

    def _worker_seconds(self) -> float:
        if self.loader._iterator is None:
            return 0
        threads = Path(f'/proc/{self.loader._iterator._workers[0].pid}/task').iterdir()
        return sum(int((each / 'schedstat').read_text().split()[0]) for each in threads) / 1e9


def build_loader(recipe: Recipe, data: Path) -> DataLoader:
    """The recipe's loader, with one worker, and a list for a sampler."""
    importlib.import_module(f'{recipe.toolbox}.datasets')
    folder = Path(str(package_folder(recipe.toolbox))) / '.mim/configs'
    spec = Config.fromfile(folder / recipe.config).train_dataloader
    leaf = spec.dataset.get('dataset', spec.dataset)
    leaf.data_root = str(data / Path(leaf.data_root).relative_to('data'))
    if recipe.toolbox == 'mmpretrain':
        leaf.classes = sorted(path.name for path in Path(leaf.data_root, 'train').iterdir())
        spec.setdefault('collate_fn', dict(type='default_collate'))  # as its train.py does
    spec.update(num_workers=1, persistent_workers=True, pin_memory=False)
    spec.update(sampler=[], batch_sampler=None)
    with DefaultScope.overwrite_default_scope(recipe.toolbox):
        return Runner.build_dataloader(spec, seed=0)


def measure(name: str, data: Path, rounds: int, with_peer: bool) -> tuple[str, bool]:
    """A row of the table, and whether the target is met."""
    recipe = RECIPES[name]
    loaders = [build_loader(recipe, data) for _ in range(2)]
    FastPipelineHook().before_loop_starts(SimpleNamespace(logger=logging.getLogger()), loaders[1])
    if peer := with_peer and peer_transform(name):
        loaders.append(build_loader(recipe, data))
        steps = loaders[2].dataset.pipeline.transforms
        loads = [step for step in steps if type(step).__name__.startswith('Load')]
        steps[:] = [*loads, peer, steps[-1]]
    gc.collect()
    gc.freeze()  # Or each worker's first collection would copy the whole heap.
    samples = recipe.batches * loaders[0].batch_size
    sides, is_same = [Side(loader, samples) for loader in loaders], True
    for number in range(WARM_ROUNDS + rounds):
        order = sides[::-1] if number % 2 else sides
        prints = {side: side.run_round(is_timed=number >= WARM_ROUNDS) for side in order}
        is_same &= prints[sides[0]] == prints[sides[1]]
    scale = 1000 / (rounds * samples)
    stock, fast, *peers = (side.worker + side.main for side in sides)
    cells = [
        name,
        *(f'{side.worker * scale:.1f} + {side.main * scale:.1f}' for side in sides[:2]),
        f'{stock / fast:.2f}x',
        f'{recipe.must}x, {recipe.aim}x',
        'yes' if is_same else 'NO',
        f'{stock / peers[0]:.2f}x' if peers else '',
    ]
    return f'| {" | ".join(cells)} |', is_same and stock / fast >= recipe.must


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('names', nargs='*', metavar='NAME', help=', '.join(RECIPES))
    parser.add_argument(
        '--data', type=Path, help="a toolbox's data folder; stand-ins are made if it does not exist"
    )
    parser.add_argument('--rounds', type=int, default=4)
    parser.add_argument('--no-peer', action='store_true', help='leave albumentations out')
    options = parser.parse_args()
    if unknown := set(options.names) - set(RECIPES):
        parser.error(f'unknown: {", ".join(unknown)}. Choose from {", ".join(RECIPES)}')
    if not options.no_peer:
        install_peer()
    cv2.setNumThreads(0)  # as the recipes' env_cfg has it
    torch.set_num_threads(1)
    MMLogger.get_instance('benchmark', log_level='ERROR')
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or Path(folder, 'data')
        if not data.exists():
            make_data(data)
        names = options.names or RECIPES
        rows = [measure(name, data, options.rounds, not options.no_peer) for name in names]
    print('\nCPU ms per sample, of the worker + the main process\n')
    print('| Pipeline | Stock | Hook | Gain | Must, aim | Same batches | albumentations |')
    print('| --- ' * 7 + '|')
    print('\n'.join(row for row, _ in rows))
    return 0 if all(is_met for _, is_met in rows) else 1


if __name__ == '__main__':
    sys.exit(main())
