"""Upstream models with random samples, for the benchmarks of one training step."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.runner import Runner
from mmengine.structures import InstanceData, PixelData

import mmadapt.compat  # noqa: F401


def pixels(*shape: int) -> torch.Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def image_meta(size: int) -> dict:
    shape = (size, size)
    return dict(img_path='random.jpg', ori_shape=shape, img_shape=shape, scale_factor=(1.0, 1.0))


def classified(size: int) -> dict:
    from mmpretrain.structures import DataSample

    sample = DataSample(metainfo=image_meta(size)).set_gt_label(int(torch.randint(10, ())))
    return dict(inputs=pixels(3, size, size), data_samples=sample)


def detected(size: int) -> dict:
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks

    corners = torch.rand(8, 2) * size / 2
    boxes = torch.cat([corners, corners + size / 4], 1)
    masks = np.zeros((8, size, size), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist()):
        mask[top:bottom, left:right] = 1
    sample = DetDataSample(metainfo=image_meta(size))
    sample.gt_instances = InstanceData(
        bboxes=boxes, labels=torch.arange(8), masks=BitmapMasks(masks, size, size)
    )
    return dict(inputs=pixels(3, size, size), data_samples=sample)


def segmented(size: int) -> dict:
    from mmseg.structures import SegDataSample

    sample = SegDataSample(metainfo=image_meta(size))
    sample.gt_sem_seg = PixelData(data=torch.randint(0, 19, (1, size, size)))
    return dict(inputs=pixels(3, size, size), data_samples=sample)


def recognised(size: int, shape: tuple[int, ...] = (3, 3)) -> dict:
    from mmaction.structures import ActionDataSample

    sample = ActionDataSample(metainfo=image_meta(size)).set_gt_label(int(torch.randint(10, ())))
    return dict(inputs=pixels(*shape, size, size), data_samples=sample)


class Samples(torch.utils.data.Dataset):
    """Each sample is made anew from its index, since some models write into theirs."""

    metainfo: dict = {}  # noqa: RUF012

    def __init__(self, make: Callable[[int], dict], size: int, length: int) -> None:
        self._make, self._size, self._length = make, size, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(index)
            return self._make(self._size)


class QuietRunner(Runner):
    def _log_env(self, env_cfg: dict) -> None:
        """Skip the survey of the machine."""


@dataclass(frozen=True)
class Workload:
    """A config's model, with ``changes`` to the config, on square samples of ``size`` pixels."""

    config: str
    sample: Callable[[int], dict]
    size: int
    batch_size: int
    changes: dict[str, Any] = field(default_factory=dict)

    def runner(self, work_dir: str, iterations: int = 1, **settings: Any) -> Runner:
        upstream = get_config(self.config)
        upstream.merge_from_dict(self.changes)
        _forget_pretraining(upstream.model)
        defaults = dict(
            data_preprocessor=upstream.get('data_preprocessor'),
            default_scope=self.config.partition('::')[0],
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-4, momentum=0.9)),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            default_hooks=dict(checkpoint=None, logger=None),
            randomness=dict(seed=0),
            log_level='ERROR',
            cfg=Config(),
        )
        loader = dict(
            dataset=Samples(self.sample, self.size, iterations * self.batch_size),
            batch_size=self.batch_size,
            sampler=dict(type='DefaultSampler', shuffle=False),
        )
        return QuietRunner(
            upstream.model,
            work_dir,
            train_dataloader=loader,
            experiment_name=f'step_{time.monotonic_ns()}',
            **{**defaults, **settings},
        )


def _forget_pretraining(config: Any) -> None:
    if isinstance(config, dict):
        if config.get('pretrained'):
            config['pretrained'] = None
        if isinstance(config.get('init_cfg'), dict) and 'checkpoint' in config['init_cfg']:
            config['init_cfg'] = None
        for value in config.values():
            _forget_pretraining(value)


_RECOGNITION = 'mmaction::recognition'
RESNET = Workload('mmpretrain::resnet/resnet50_8xb32_in1k.py', classified, 224, 8)
YOLOX = Workload(
    'mmdet::yolox/yolox_s_8xb8-300e_coco.py',
    detected,
    320,
    6,
    {'model.data_preprocessor.batch_augments': None},
)
MASK_RCNN = Workload(
    'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    detected,
    256,
    3,
    {'model.train_cfg.rcnn.sampler.num': 32},
)
PSPNET = Workload(
    'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py',
    segmented,
    128,
    4,
    {'model.data_preprocessor.size': (128, 128)},
)
SWIN = Workload('mmpretrain::swin_transformer/swin-tiny_16xb64_in1k.py', classified, 224, 6)
SLOWFAST = Workload(
    f'{_RECOGNITION}/slowfast/slowfast_r50_8xb8-4x16x1-256e_kinetics400-rgb.py',
    lambda size: recognised(size, (1, 3, 32)),
    128,
    3,
)
RETINANET = Workload('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py', detected, 416, 2)
SEGFORMER = Workload(
    'mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py', segmented, 512, 2
)
TSN = Workload(
    f'{_RECOGNITION}/tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py',
    recognised,
    224,
    2,
)
