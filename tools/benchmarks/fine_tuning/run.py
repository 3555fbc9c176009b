"""Four ways to fine-tune the ResNet, ConvNeXt and RTMDet recipes on 300 and 3,000 images.

The user's config inherits a recipe from this folder, and sets the data, the head and max_epochs. It
trains with no hook, under ``auto``, under ``finetune``, and rewritten as an experienced user would:
a batch for the data set, a short warmup, a cosine, no EMA, and the best of three LRs on seed 0.

ResNet and ConvNeXt start from timm's ImageNet weights. No published weights fit the shrunk RTMDet,
so it is first trained here on other classes. The classifiers learn Fashion-MNIST (Zalando Research,
MIT; Debian's dataset-fashion-mnist), and the detector the digits 5 to 9 of MNIST (LeCun, Cortes and
Burges).

Each result is kept in the folder, so a run that is stopped goes on where it was.

Usage: python tools/benchmarks/fine_tuning/run.py [RECIPE ...] [--folder D] [--data FOLDER]
"""

from __future__ import annotations

import argparse
import gzip
import importlib
import io
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.runner import Runner
from safetensors.torch import load_file

import mmadapt.compat  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[3]))
from tools import make_demo_data as demo

WEIGHTS = dict(resnet='timm/resnet18.a1_in1k', convnext='timm/convnext_atto.d2_in1k')
# timm's names for ConvNeXt's parameters, and mmpretrain's.
CONVNEXT_NAMES = {
    r'^stem': 'downsample_layers.0',
    r'^stages\.(\d)\.downsample': r'downsample_layers.\1',
    r'^head\.norm': 'norm3',
    r'\.blocks': '',
    r'conv_dw': 'depthwise_conv',
    r'mlp\.fc': 'pointwise_conv',
}
SEEDS = (0, 1, 2)
# By the number of images.
BATCH_SIZES = {300: 16, 3000: 32}
EPOCHS = dict(resnet={300: 12, 3000: 4}, convnext={300: 24, 3000: 4}, rtmdet={300: 8, 3000: 1})
LRS = dict(resnet=(0.01, 0.03, 0.1), convnext=(1e-4, 3e-4, 1e-3), rtmdet=(3e-4, 1e-3, 3e-3))
WAYS = ('no hook', 'auto', 'finetune', 'rewritten')


def make_data(folder: Path, fashion: Path) -> None:
    def array(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress((fashion / f'{name}-ubyte.gz').read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    def read(part: str) -> list[demo.Digit]:
        images, labels = array(f'{part}-images-idx3', 16), array(f'{part}-labels-idx1', 8)
        return [*zip(images.reshape(-1, 28, 28), labels.tolist())]

    if (folder / 'complete').exists():
        return
    digits, clothes = demo.load_digits(), read('train')
    later = {s: [(p, n - 5) for p, n in each if n >= 5] for s, each in digits.items()}
    demo.write_images(folder / 'images', 'test', read('t10k'), 2000)
    demo.write_scenes(folder / 'scenes', 'source', [d for d in digits['train'] if d[1] < 5], 3000)
    demo.write_scenes(folder / 'scenes', 'test', later['val'], 300)
    for count in BATCH_SIZES:
        demo.write_images(folder / 'images', str(count), clothes, count)
        demo.write_scenes(folder / 'scenes', str(count), later['train'], count)
    (folder / 'complete').touch()


def data_and_head(recipe: str, folder: Path, split: str) -> dict[str, Any]:
    def loader(name: str, *transforms: dict[str, Any]) -> dict[str, Any]:
        if recipe == 'rtmdet':
            dataset = dict(
                data_root=f'{folder}/scenes/',
                ann_file=f'{name}.json',
                data_prefix=dict(img=f'images/{name}/'),
                metainfo=dict(classes=[*'01234']),
            )
        else:
            dataset = dict(
                _delete_=True,
                type='CustomDataset',
                data_prefix=f'{folder}/images/{name}',
                pipeline=[dict(type='LoadImageFromFile'), *transforms, dict(type='PackInputs')],
            )
        return dict(dataset=dataset, num_workers=0, persistent_workers=False, pin_memory=False)

    crop = dict(type='RandomResizedCrop', scale=32, crop_ratio_range=(0.7, 1.0))
    settings = dict(
        train_dataloader=loader(split, crop),
        val_dataloader=loader('test', dict(type='Resize', scale=32)),
        **dict.fromkeys(('test_dataloader', 'test_cfg', 'test_evaluator')),
    )
    if recipe == 'rtmdet':
        evaluator = dict(ann_file=f'{folder}/scenes/test.json')
        return dict(settings, model=dict(bbox_head=dict(num_classes=5)), val_evaluator=evaluator)
    classes = dict(num_classes=10)
    return dict(settings, model=dict(head=classes), data_preprocessor=classes)


def rewritten(batch_size: int, lr: float, iterations: int) -> dict[str, Any]:
    warmup = max(iterations // 20, 2)
    return {
        'train_dataloader.batch_size': batch_size,
        'optim_wrapper.optimizer.lr': lr,
        'param_scheduler': [
            dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=warmup),
            dict(type='CosineAnnealingLR', by_epoch=False, begin=warmup),
        ],
        'custom_hooks': [],
    }


def train(recipe: str, settings: dict[str, Any], options: dict[str, Any], weights: Path) -> float:
    """Top-1 or mAP in percent. ``weights`` are loaded if they exist, and written if not."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        settings = dict(settings, _base_=str(Path(__file__).with_name(f'{recipe}.py').resolve()))
        path = Path(folder, 'mine.py')
        path.write_text(''.join(f'{key} = {value!r}\n' for key, value in settings.items()))
        cfg = Config.fromfile(path)
        cfg.merge_from_dict({**options, 'work_dir': f'{folder}/run', 'log_level': 'ERROR'})
        cfg.default_hooks.checkpoint = None
        cfg.train_cfg.val_begin = cfg.train_cfg.max_epochs  # Only the last score counts.
        cfg.load_from = str(weights) if weights.exists() else None
        runner = Runner.from_cfg(cfg)
        try:
            state = runner.train().state_dict()
        except ValueError as error:
            if 'begin=' not in str(error):
                raise
            return -1  # The inherited decay would begin after the run, which mmengine refuses.
        if not weights.exists():
            state = {name: value for name, value in state.items() if 'rtm_cls' not in name}
            torch.save(dict(state_dict=state), weights)
            return 0
    scores = {name: log.current() for name, log in runner.message_hub.log_scalars.items()}
    return float(scores.get('val/accuracy/top1') or 100 * scores.get('val/coco/bbox_mAP', 0))


def in_a_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context('fork')) as pool:
        return pool.submit(train, *arguments).result()


def as_mmpretrains_convnext(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    renamed = {}
    for name, value in state.items():
        for pattern, replacement in CONVNEXT_NAMES.items():
            name = re.sub(pattern, replacement, name)
        # timm's 1x1 convolutions are linear layers in mmpretrain.
        renamed[name] = value.squeeze() if 'pointwise' in name else value
    return renamed


def pretrain(recipe: str, folder: Path) -> Path:
    weights = folder / f'{recipe}.pth'
    if weights.exists():
        return weights
    if recipe in WEIGHTS:
        url = f'https://huggingface.co/{WEIGHTS[recipe]}/resolve/main/model.safetensors'
        torch.hub.download_url_to_file(url, f'{folder}/timm', progress=False)
        state = load_file(f'{folder}/timm')
        if recipe == 'convnext':
            state = as_mmpretrains_convnext(state)
        state = {f'backbone.{name}': value for name, value in state.items()}
        torch.save(dict(state_dict=state), weights)
    else:
        settings = dict(data_and_head(recipe, folder, 'source'), train_cfg=dict(max_epochs=6))
        options = {**rewritten(32, 3e-3, 560), 'randomness.seed': 0}
        in_a_process(recipe, settings, options, weights)
    return weights


def compare(recipe: str, count: int, folder: Path) -> bool:
    weights, epochs = pretrain(recipe, folder), EPOCHS[recipe][count]
    settings = dict(data_and_head(recipe, folder, str(count)), train_cfg=dict(max_epochs=epochs))

    def score(way: str, seed: int, lr: float = 0) -> float:
        options: dict[str, Any] = {'randomness.seed': seed}
        if way == 'rewritten':
            options.update(rewritten(BATCH_SIZES[count], lr, epochs * count // BATCH_SIZES[count]))
        elif way != 'no hook':
            options['default_hooks.batch_size'] = dict(type='mmadapt.AutoBatchSizeHook', mode=way)
        kept = folder / f'{recipe}-{count}-{way}-{seed}-{lr}.json'
        if not kept.exists():
            kept.write_text(json.dumps(in_a_process(recipe, settings, options, weights)))
        return json.loads(kept.read_text())

    lr = max(LRS[recipe], key=lambda each: score('rewritten', 0, each))
    scores = {way: [score(way, n, lr * (way == 'rewritten') or 0) for n in SEEDS] for way in WAYS}
    means = {way: statistics.mean(each) for way, each in scores.items()}
    spreads = {way: max(each) - min(each) for way, each in scores.items()}
    cells = (
        f'{means[way]:.1f} ± {spreads[way] / 2:.1f}' if means[way] >= 0 else '-' for way in WAYS
    )
    print('|', ' | '.join((recipe, f'{count:,}', str(epochs), *cells, f'{lr:g}')), '|', flush=True)
    return all(
        means[way] - means['finetune'] <= max(1, spreads[way], spreads['finetune']) for way in WAYS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('recipes', nargs='*', default=[*EPOCHS], metavar='RECIPE')
    parser.add_argument('--folder', type=Path, default=Path('work_dirs/benchmarks/fine-tuning'))
    parser.add_argument('--data', type=Path, default=Path('/usr/share/datasets/fashion-mnist'))
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f'{args.data} is no folder. Install dataset-fashion-mnist, or give --data.')
    warnings.simplefilter('ignore')
    torch.set_num_threads(1)
    for name in ('mmdet.models', 'mmpretrain.models'):  # once, and not in each run's process
        importlib.import_module(name)
    folder = args.folder.resolve()
    make_data(folder, args.data)
    print('| Recipe | Images | Epochs |', ' | '.join(WAYS), '| Its LR |')
    cells = [(recipe, count) for recipe in args.recipes for count in BATCH_SIZES]
    if missed := [f'{recipe} on {n}' for recipe, n in cells if not compare(recipe, n, folder)]:
        sys.exit(f'finetune is behind by more than a point and the spread for {", ".join(missed)}.')


if __name__ == '__main__':
    main()
