"""Trains upstream recipes as stock on four gloo ranks, and in exact mode on two and on one.

The ranks are forked, so that the toolboxes are imported once.
Usage: python -m tests.integration.four_ranks FOLDER DIGITS [RECIPE ...]
"""

import importlib
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from mmengine import Config
from mmengine.model.utils import _BatchNormXd
from torch.distributed.nn import all_reduce

import mmadapt.compat  # noqa: F401
from tests.batch.toys import Run, with_hook
from tests.forked_ranks import fork_ranks
from tests.integration import recipes

RANDOM = ('RandomFlip', 'Flip', 'RandomCrop', 'Expand', 'MinIoURandomCrop', 'PhotoMetricDistortion')
DETECT = [
    recipes.LOAD,
    dict(type='LoadAnnotations'),
    dict(type='Resize', scale=(64, 64)),
    dict(type='PackDetInputs'),
]
NARROW_FPN = dict(in_channels=[8, 16, 32, 64], out_channels=32)


def resnet(digits):
    cfg = recipes.resnet(digits)
    dataset = cfg.train_dataloader.dataset
    dataset.update(indices=30, pipeline=[t for t in dataset.pipeline if t.type not in RANDOM])
    cfg.train_dataloader.sampler.shuffle = True
    return cfg


def detector(digits, name, **model):
    cfg = recipes.upstream('mmdet', name, model=model, train_cfg=dict(max_epochs=2))
    cfg.train_dataloader.update(batch_size=2)
    # Two shapes, so that each rank groups and pads by itself.
    cfg.train_dataloader.dataset = dict(recipes.scenes(digits, DETECT), indices=22)
    cfg.train_dataloader.dataset.type = f'{__name__}.two_shapes'
    cfg.train_dataloader.dataset.pipeline[2] = dict(type=f'{__name__}.CutToSize')
    cfg.param_scheduler[0].end = 3
    return cfg


def two_shapes(**options):
    dataset = importlib.import_module('mmdet.datasets').CocoDataset(serialize_data=False, **options)
    for info in dataset.data_list:
        info.update(dict(width=32) if info['img_id'] % 3 else dict(height=32))
    return dataset


class CutToSize:
    def __call__(self, results):
        results['img'] = results['img'][: results['height'], : results['width']].copy()
        return dict(results, img_shape=results['img'].shape[:2])


def retinanet(digits):
    head = dict(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=10)
    name = 'retinanet/retinanet_r50_fpn_1x_coco.py'
    return detector(digits, name, backbone=recipes.NARROW_RESNET, neck=NARROW_FPN, bbox_head=head)


def fcos(digits):
    head = dict(in_channels=32, feat_channels=64, stacked_convs=1, num_classes=10)
    name = 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'
    cfg = detector(digits, name, backbone=recipes.NARROW_RESNET, neck=NARROW_FPN, bbox_head=head)
    cfg.model.data_preprocessor.std = [58.0] * 3  # Caffe's scale suits only Caffe's weights.
    cfg.model.neck.num_outs = 3
    cfg.model.bbox_head.update(strides=[8, 16, 32], regress_ranges=((-1, 16), (16, 32), (32, 1e8)))
    return cfg


def yolov3(digits):
    cfg = detector(
        digits,
        'yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
        backbone=dict(widen_factor=0.25, init_cfg=None),
        neck=dict(in_channels=[80, 24, 8], out_channels=[8, 8, 8]),
        bbox_head=dict(in_channels=[8, 8, 8], out_channels=[8, 8, 8], num_classes=10),
    )
    # At 64 pixels the last BatchNorms see 8 values, and magnify a sum's rounding a thousandfold.
    cfg.train_dataloader.dataset.pipeline[2] = dict(type='Resize', scale=(160, 160))
    cfg.train_cfg.max_epochs = 1
    cfg.param_scheduler[0].end = 400
    return cfg


def tsn(digits):
    cfg = recipes.tsn(digits)
    cfg.model.cls_head.dropout_ratio = 0
    cfg.train_dataloader.batch_size = 2
    dataset = cfg.train_dataloader.dataset
    dataset.pipeline = [t for t in dataset.pipeline if t.type not in (*RANDOM, 'MultiScaleCrop')]
    dataset.pipeline[1].test_mode = True
    return cfg


def pspnet_with_ohem(digits):
    cfg = recipes.pspnet(digits)
    cfg.model.decode_head.sampler = dict(type='OHEMPixelSampler', min_kept=300)
    cfg.model.backbone.update(num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(0, 1))
    cfg.model.decode_head.update(in_channels=16, in_index=1, pool_scales=(1, 2))
    cfg.model.auxiliary_head.update(in_channels=8, in_index=0)
    cfg.train_cfg.max_iters = 3
    return cfg


def rtmdet(digits):
    cfg = recipes.rtmdet(digits, DETECT)
    cfg.train_dataloader.update(batch_size=2)
    cfg.train_dataloader.dataset.indices = 24
    return cfg


def moco(digits):
    name = 'mocov2/mocov2_resnet50_8xb32-coslr-200e_in1k.py'
    return two_views(recipes.self_supervised(digits, name, model=dict(queue_len=32)))


def simclr(digits):
    name = 'simclr/simclr_resnet50_16xb256-coslr-200e_in1k.py'
    return two_views(recipes.self_supervised(digits, name))


def two_views(cfg):
    crops = [
        [dict(type='CenterCrop', crop_size=size), dict(type='Resize', scale=24)]
        for size in (20, 28)
    ]
    cfg.train_dataloader.dataset.pipeline[1].update(num_views=[1, 1], transforms=crops)
    cfg.train_cfg.max_epochs = 1
    cfg.model.backbone.update(num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,))
    cfg.model.neck.in_channels = 8
    return cfg


def use_float64():
    torch.set_default_dtype(torch.float64)
    torch.Tensor.float = torch.Tensor.double
    wide = SimpleNamespace(**{**vars(torch), 'float': torch.float64, 'float32': torch.float64})
    for name in ('dense_heads.rtmdet_head', 'task_modules.assigners.dynamic_soft_label_assigner'):
        importlib.import_module(f'mmdet.models.{name}').torch = wide


def sync_batch_norm(norm, inputs):
    """By its definition, for the real ranks: torch's own layer needs accelerators."""
    if not norm.training:
        return torch.nn.BatchNorm2d.forward(norm, inputs)
    values = inputs.transpose(1, -1).flatten(0, -2)
    count = all_reduce(values.new_tensor(len(values)))
    mean = all_reduce(values.sum(0)) / count
    variance = all_reduce((values - mean).square().sum(0)) / count
    with torch.no_grad():
        norm.num_batches_tracked += 1
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
    normal = (inputs.transpose(1, -1) - mean) / (variance + norm.eps).sqrt()
    return (
        (normal * norm.weight + norm.bias if norm.affine else normal).transpose(1, -1).contiguous()
    )


IN_LOCKSTEP = [pspnet_with_ohem, rtmdet, moco, simclr]
RECIPES = {make.__name__: make for make in (resnet, retinanet, yolov3, fcos, tsn, *IN_LOCKSTEP)}
# They would take long, and show nothing new.
LEFT_OUT = [('rtmdet', 2), ('simclr', 2)]


def train(folder, configs, rank, world_size):
    if world_size == 4:  # On the CPU, mmengine leaves this class where a SyncBatchNorm was.
        _BatchNormXd.forward = sync_batch_norm
    results = {}
    for name, cfg in configs.items():
        if RECIPES[name] in IN_LOCKSTEP:  # They come last. Their tiny maps magnify rounding.
            use_float64()
        if world_size < 4 and name == 'rtmdet':  # With its many layers, the probe would take long.
            plan = dict(global_batch_size=8, piece_size=2, lockstep=True)
            cfg.custom_hooks = [dict(type='mmadapt.StepPlanHook', **plan)]
        elif world_size < 4:
            cfg = with_hook(cfg, mode='exact', base_batch_size=4 * cfg.train_dataloader.batch_size)
        launcher = 'pytorch' if world_size > 1 else 'none'
        run = Run(cfg, folder / f'{name}{world_size}', launcher=launcher, log_level='ERROR')
        model = getattr(run.runner.model, 'module', run.runner.model)
        results[name] = dict(weights=model.state_dict(), lrs=[lr['lr'][0] for lr in run.trace.lrs])
    if rank == 0:
        torch.save(results, folder / f'{world_size}.pt')


def main(folder, digits, *names):
    for toolbox in ('mmpretrain', 'mmdet', 'mmseg', 'mmaction'):
        for part in ('models', 'datasets', 'engine', 'visualization'):
            importlib.import_module(f'{toolbox}.{part}')
    importlib.import_module('torch._dynamo')
    importlib.import_module('mmengine.runner.runner').collect_env = dict
    configs = {name: RECIPES[name](digits) for name in names or RECIPES}
    for name, cfg in configs.items():
        cfg.default_hooks.checkpoint = None
        configs[name] = Config(cfg.to_dict(), format_python_code=False)
    for world_size in (4, 2, 1):
        chosen = {name: configs[name] for name in configs if (name, world_size) not in LEFT_OUT}
        fork_ranks(partial(train, folder, chosen), world_size, folder)


if __name__ == '__main__':
    importlib.import_module('tests.integration.four_ranks').main(
        *map(Path, sys.argv[1:3]), *sys.argv[3:]
    )
