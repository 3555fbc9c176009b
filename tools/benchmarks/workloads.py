"""Upstream models on synthetic data, for the benchmarks of memory and probe cost."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine import Config

import mmadapt.compat  # noqa: F401
from mmadapt._engine.packages import package_folder


def upstream(toolbox: str, name: str, **overrides: Any) -> Config:
    cfg = Config.fromfile(Path(str(package_folder(toolbox))) / '.mim/configs' / name)
    for stage in ('val', 'test'):
        cfg.update({f'{stage}_{part}': None for part in ('cfg', 'dataloader', 'evaluator')})
    cfg.merge_from_dict(overrides)
    cfg.train_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.default_hooks.checkpoint = None
    cfg.update(randomness=dict(seed=0), log_level='ERROR')
    return cfg


def write_scenes(folder: Path, count: int, long_side: int) -> dict[str, Any]:
    """Noise images of both orientations, with long-tailed box counts. Returns their data set."""
    rng = np.random.default_rng(0)
    images, boxes = [], []
    for image_id in range(count):
        short_side = int(long_side * rng.uniform(0.6, 0.8))
        width, height = (long_side, short_side)[:: 1 if rng.random() < 0.75 else -1]
        name = f'{image_id}.jpg'
        cv2.imwrite(str(folder / name), rng.integers(0, 255, (height, width, 3), dtype=np.uint8))
        images.append(dict(id=image_id, file_name=name, width=width, height=height))
        # About as in COCO: a median of 4, and a few images with ten times that.
        for _ in range(1 + int(rng.lognormal(1.2, 1.1))):
            w, h = rng.integers(12, short_side // 2, 2).tolist()
            x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
            outline = [x, y, x + w, y, x + w, y + h, x, y + h]
            box = dict(bbox=[x, y, w, h], area=w * h, segmentation=[outline], iscrowd=0)
            boxes.append(dict(box, id=len(boxes), image_id=image_id, category_id=1))
    coco = dict(images=images, annotations=boxes, categories=[dict(id=1, name='person')])
    (folder / 'boxes.json').write_text(json.dumps(coco))
    return dict(data_root=str(folder), ann_file='boxes.json', data_prefix=dict(img=''))


def resnet(folder: Path, count: int, batch_size: int) -> Config:
    """ResNet-50 at 224 pixels."""
    write_scenes(folder, count, 256)
    (folder / 'labels.txt').write_text(''.join(f'{n}.jpg {n % 10}\n' for n in range(count)))
    cfg = upstream('mmpretrain', 'resnet/resnet50_8xb32_in1k.py', train_cfg=dict(max_epochs=1))
    cfg.train_dataloader.update(batch_size=batch_size, collate_fn=dict(type='default_collate'))
    cfg.train_dataloader.dataset = dict(
        type='CustomDataset',
        data_root=str(folder),
        ann_file='labels.txt',
        pipeline=cfg.train_pipeline,
    )
    return cfg


def mask_rcnn(folder: Path, count: int, batch_size: int) -> Config:
    """Mask R-CNN with a ResNet-18 and 64 channels, at up to 320 pixels."""
    roi = dict(out_channels=64, roi_layer=dict(sampling_ratio=1))
    model = dict(
        backbone=dict(depth=18, init_cfg=None),
        neck=dict(in_channels=[64, 128, 256, 512], out_channels=64),
        rpn_head=dict(in_channels=64, feat_channels=64),
        roi_head=dict(
            bbox_roi_extractor=roi,
            mask_roi_extractor=roi,
            bbox_head=dict(in_channels=64, fc_out_channels=256),
            mask_head=dict(in_channels=64, conv_out_channels=64),
        ),
        train_cfg=dict(rpn_proposal=dict(nms_pre=300, max_per_img=300)),
    )
    name = 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'
    cfg = upstream('mmdet', name, model=model, train_cfg=dict(max_epochs=2))
    cfg.train_dataloader.batch_size = batch_size
    cfg.train_dataloader.dataset.update(write_scenes(folder, count, 320))
    cfg.train_dataloader.dataset.pipeline[2].scale = (320, 256)
    return cfg


def yolox(folder: Path, count: int, batch_size: int) -> Config:
    """YOLOX-tiny's width with mosaics of 256 pixels, resized to between 192 and 320."""
    model = dict(
        backbone=dict(widen_factor=0.375),
        neck=dict(in_channels=[96, 192, 384], out_channels=96),
        bbox_head=dict(in_channels=96, feat_channels=96),
    )
    cfg = upstream(
        'mmdet', 'yolox/yolox_s_8xb8-300e_coco.py', model=model, train_cfg=dict(max_epochs=3)
    )
    cfg.model.data_preprocessor.batch_augments[0].update(random_size_range=(192, 320), interval=1)
    cfg.train_dataloader.batch_size = batch_size
    mix = cfg.train_dataloader.dataset
    mix.dataset.update(write_scenes(folder, count, 256))
    smaller = dict(img_scale=(256, 256), scale=(256, 256), border=(-128, -128))
    for transform in mix.pipeline:
        transform.update({key: value for key, value in smaller.items() if key in transform})
    cfg.custom_hooks[0].num_last_epochs = 0
    return cfg
