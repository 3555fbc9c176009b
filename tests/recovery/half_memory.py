"""Upstream models, made narrow, each trained freely and then with half of its step's memory.

The limit is a real one on resident memory. Usage: python -m tests.recovery.half_memory FOLDER
"""

import gc
import hashlib
import importlib
import json
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path

import torch
from mmengine.hooks import Hook

from mmadapt import OOMRecoveryHook
from tests.recovery import toy
from tools.benchmarks import step_models


def narrow(workload, size, batch_size, **model):
    changes = {**workload.changes, **{f'model.{name}': part for name, part in model.items()}}
    return replace(workload, size=size, batch_size=batch_size, changes=changes)


BACKBONE = dict(stem_channels=8, base_channels=8)
ROI = dict(out_channels=16, roi_layer=dict(sampling_ratio=1))
MODELS = {
    'resnet50': narrow(step_models.RESNET, 224, 8, backbone=BACKBONE, head=dict(in_channels=256)),
    'yolox': narrow(
        step_models.YOLOX,
        256,
        6,
        backbone=dict(widen_factor=0.125),
        neck=dict(in_channels=[32, 64, 128], out_channels=32),
        bbox_head=dict(in_channels=32, feat_channels=32),
    ),
    'mask-rcnn': narrow(
        step_models.MASK_RCNN,
        256,
        6,
        backbone=BACKBONE,
        neck=dict(in_channels=[32, 64, 128, 256], out_channels=16),
        rpn_head=dict(in_channels=16, feat_channels=16),
        roi_head=dict(
            bbox_roi_extractor=ROI,
            mask_roi_extractor=ROI,
            bbox_head=dict(in_channels=16, fc_out_channels=64, num_classes=8),
            mask_head=dict(in_channels=16, conv_out_channels=16, num_classes=8),
        ),
        train_cfg=dict(rpn_proposal=dict(nms_pre=100), rcnn=dict(sampler=dict(num=64))),
    ),
    'pspnet': narrow(
        step_models.PSPNET,
        128,
        8,
        backbone=BACKBONE,
        decode_head=dict(in_channels=256, channels=16),
        auxiliary_head=dict(in_channels=128, channels=16),
    ),
    'swin': narrow(
        step_models.SWIN,
        224,
        6,
        backbone=dict(
            arch=dict(_delete_=True, embed_dims=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 2, 4])
        ),
        head=dict(in_channels=128),
    ),
    'slowfast': narrow(
        step_models.SLOWFAST,
        96,
        4,
        backbone=dict(slow_pathway=dict(base_channels=16), fast_pathway=dict(base_channels=2)),
        cls_head=dict(in_channels=576),
    ),
}


class SecondStep(Hook):
    """Measures it, since the first also makes the optimizer's state and compiles kernels."""

    def before_train_iter(self, runner, **_):
        self.resting_bytes = toy.host_bytes('VmRSS')
        Path('/proc/self/clear_refs').write_text('5')

    def after_train_iter(self, runner, **_):
        self.peak_bytes = toy.host_bytes('VmHWM')


def train(name, folder, memory_limit=None):
    second, trace = SecondStep(), toy.Trace()
    hooks = [OOMRecoveryHook(memory_limit=memory_limit)] if memory_limit else []
    runner = MODELS[name].runner(
        folder, 2, custom_hooks=[*hooks, second, trace], log_level='WARNING'
    )
    runner.train()
    state = b''.join(each.numpy().tobytes() for each in runner.model.state_dict().values())
    return dict(
        vars(second),
        state=hashlib.sha256(state).hexdigest(),
        is_finite=all(bool(torch.isfinite(each).all()) for each in runner.model.parameters()),
        lines=trace.said('Memory is short'),
    )


if __name__ == '__main__':
    for module in ('torch._dynamo', 'matplotlib.pyplot', 'mmcv.ops'):
        importlib.import_module(module)
    for toolbox in ('mmpretrain', 'mmdet', 'mmseg', 'mmaction'):
        importlib.import_module(f'{toolbox}.utils').register_all_modules(init_default_scope=False)
    gc.freeze()
    root, results = Path(sys.argv[1]), {}
    with multiprocessing.get_context('fork').Pool(1, maxtasksperchild=1) as pool:
        for name in MODELS:
            free = pool.apply(train, (name, str(root)))
            limit = (free['resting_bytes'] + free['peak_bytes']) // 2
            results[name] = free, pool.apply(train, (name, str(root), limit))
            (root / 'results.json').write_text(json.dumps(results))
