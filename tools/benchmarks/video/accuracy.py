"""What format='jpeg' does to the accuracy of the mmaction2 example.

    python tools/make_demo_data.py --only clips
    python tools/benchmarks/video/jpeg_accuracy.py [--seeds 0 1]

Both formats train on the same draws in the same order, and both validate on exact frames.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from mmengine.config import Config
from mmengine.runner import Runner

import mmadapt.compat  # noqa: F401

EXAMPLE = Path(__file__).resolve().parents[3] / 'configs/mmaction2/tsn_digits.py'


def top1(seed: int, format: str, folder: str) -> float:
    cfg = Config.fromfile(EXAMPLE)
    # In place of AutoBatchSizeHook, whose choice would depend on the machine.
    hook = dict(type='mmadapt.FrameCacheHook', cache_dir=folder, max_size='1GiB', format=format)
    cfg.custom_hooks = [hook]
    cfg.randomness = dict(seed=seed)
    cfg.default_hooks.checkpoint = None
    cfg.train_cfg.val_interval = cfg.train_cfg.max_epochs
    cfg.work_dir, cfg.log_level, cfg.experiment_name = folder, 'ERROR', f'{format}-{seed}'
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    runner = Runner.from_cfg(cfg)
    runner.train()
    return 100 * runner.message_hub.get_scalar('val/acc/top1').current()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1])
    seeds = parser.parse_args().seeds
    if not Path('data/digits/clips').is_dir():
        parser.error('run `python tools/make_demo_data.py --only clips` first')
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            raw, jpeg = (top1(seed, format, folder) for format in ('raw', 'jpeg'))
            print(f'seed {seed}: raw {raw:.1f}, jpeg {jpeg:.1f}', flush=True)
            results.append((raw, jpeg, jpeg - raw))
    for name, values in zip(('raw', 'jpeg', 'jpeg - raw'), zip(*results)):
        print(f'{name}: mean {mean(values):.1f}, from {min(values):.1f} to {max(values):.1f}')


if __name__ == '__main__':
    main()
