"""Upstream configs, shrunk until they train in a second on the tiny digit sets."""

from pathlib import Path

from mmengine import Config

from mmadapt._engine.packages import package_folder

CLASSES = tuple('0123456789')
LOAD = dict(type='LoadImageFromFile')
NARROW_RESNET = dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None)


def upstream(toolbox, name, **overrides):
    cfg = Config.fromfile(Path(package_folder(toolbox)) / '.mim/configs' / name)
    for stage in ('val', 'test'):
        cfg.update({f'{stage}_{part}': None for part in ('cfg', 'dataloader', 'evaluator')})
    cfg.merge_from_dict(overrides)
    cfg.train_dataloader.update(batch_size=4, num_workers=0, persistent_workers=False)
    cfg.default_hooks.checkpoint.save_best = None
    cfg.randomness = dict(seed=5)
    return Config(cfg.to_dict(), format_python_code=False)


def scenes(digits, pipeline):
    return dict(
        type='CocoDataset',
        data_root=str(digits / 'scenes'),
        ann_file='train.json',
        data_prefix=dict(img='images/train/'),
        metainfo=dict(classes=CLASSES),
        pipeline=pipeline,
    )


def resnet(digits):
    cfg = upstream(
        'mmpretrain',
        'resnet/resnet18_8xb16_cifar10.py',
        model=dict(backbone=NARROW_RESNET, head=dict(in_channels=64)),
        train_cfg=dict(max_epochs=2),
        param_scheduler=dict(milestones=[1]),
    )
    cfg.train_dataloader.dataset = dict(
        type='CustomDataset',
        data_prefix=str(digits / 'images/train'),
        pipeline=[LOAD, *cfg.train_pipeline],
        indices=32,
    )
    cfg.train_dataloader.dataset.pipeline[1].crop_size = 28
    cfg.train_dataloader.collate_fn = dict(type='default_collate')
    return cfg


def mask_rcnn(digits):
    roi = dict(out_channels=8, roi_layer=dict(sampling_ratio=1))
    cfg = upstream(
        'mmdet',
        'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
        model=dict(
            backbone=NARROW_RESNET,
            neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
            rpn_head=dict(in_channels=8, feat_channels=8),
            roi_head=dict(
                bbox_roi_extractor=roi,
                mask_roi_extractor=roi,
                bbox_head=dict(in_channels=8, fc_out_channels=16, num_classes=10),
                mask_head=dict(in_channels=8, conv_out_channels=8, num_convs=1, num_classes=10),
            ),
            train_cfg=dict(
                rpn_proposal=dict(nms_pre=20, max_per_img=10), rcnn=dict(sampler=dict(num=8))
            ),
        ),
        train_cfg=dict(max_epochs=1),
    )
    cfg.train_pipeline[2].scale = (64, 64)
    cfg.train_dataloader.dataset = scenes(digits, cfg.train_pipeline)
    cfg.param_scheduler[0].end = 4
    return cfg


def yolox(digits):
    cfg = upstream(
        'mmdet',
        'yolox/yolox_s_8xb8-300e_coco.py',
        model=dict(
            backbone=dict(widen_factor=0.125),
            neck=dict(in_channels=[32, 64, 128], out_channels=16),
            bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1, num_classes=10),
        ),
        train_cfg=dict(max_epochs=3),
    )
    cfg.model.data_preprocessor.batch_augments[0].update(random_size_range=(64, 96), interval=2)
    mix = cfg.train_dataloader.dataset
    mix.dataset = dict(scenes(digits, mix.dataset.pipeline), indices=16)
    for transform in mix.pipeline:
        smaller = dict(img_scale=(64, 64), scale=(64, 64), border=(-32, -32))
        transform.update({key: value for key, value in smaller.items() if key in transform})
    warmup, cosine, constant = cfg.param_scheduler
    warmup.end = 1
    cosine.update(begin=1, T_max=1, end=2)
    constant.update(begin=2, end=3)
    cfg.custom_hooks[0].num_last_epochs = 0
    cfg.custom_hooks[2].update(momentum=0.1, gamma=8)
    return cfg


def segformer(digits):
    cfg = upstream(
        'mmseg',
        'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py',
        model=dict(
            data_preprocessor=dict(size=(64, 64)),
            backbone=dict(embed_dims=4, num_layers=[1, 1, 1, 1], init_cfg=None),
            decode_head=dict(in_channels=[4, 8, 20, 32], channels=8, num_classes=11),
        ),
        train_cfg=dict(max_iters=8, val_interval=8),
        default_hooks=dict(checkpoint=dict(interval=4)),
    )
    load, annotations, resize, crop, *rest = cfg.train_pipeline
    annotations.reduce_zero_label = False
    resize.scale, crop.crop_size = (96, 64), (64, 64)
    cfg.train_dataloader.dataset = dict(
        type='BaseSegDataset',
        data_root=str(digits / 'scenes'),
        img_suffix='.png',
        data_prefix=dict(img_path='images/train', seg_map_path='masks/train'),
        metainfo=dict(classes=('background', *CLASSES)),
        pipeline=[load, annotations, resize, crop, *rest],
    )
    cfg.param_scheduler[0].end = 4
    cfg.param_scheduler[1].update(begin=4, end=8, eta_min=1e-6)
    return cfg


def tsn(digits):
    stages = dict(num_stages=1, strides=(2,), dilations=(1,), out_indices=(0,))
    cfg = upstream(
        'mmaction',
        'recognition/tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py',
        model=dict(
            backbone=dict(pretrained=None, depth=18, **stages),
            cls_head=dict(in_channels=64, num_classes=10),
        ),
        train_cfg=dict(max_epochs=2),
    )
    dataset = cfg.train_dataloader.dataset
    dataset.update(
        ann_file=str(digits / 'clips/train.txt'),
        data_prefix=dict(video=str(digits / 'clips/train')),
        indices=16,
    )
    for transform in dataset.pipeline:
        if transform.type == 'Resize':
            transform.scale = (32, 32)
        if transform.type == 'MultiScaleCrop':
            transform.input_size = 32
    cfg.param_scheduler[0].milestones = [1]
    return cfg


def pspnet(digits):
    cfg = upstream(
        'mmseg',
        'pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py',
        model=dict(
            pretrained=None,
            data_preprocessor=dict(size=(64, 64)),
            backbone=dict(stem_channels=8, base_channels=8),
            decode_head=dict(in_channels=64, channels=8, num_classes=11),
            auxiliary_head=dict(in_channels=32, channels=8, num_classes=11),
        ),
        train_cfg=dict(max_iters=4, val_interval=4),
    )
    cfg.train_dataloader.update(batch_size=2)
    cfg.train_dataloader.dataset = segformer(digits).train_dataloader.dataset
    cfg.train_dataloader.dataset.pipeline[2:-1] = [dict(type='Resize', scale=(64, 64))]
    return cfg


def self_supervised(digits, name, **overrides):
    cfg = upstream('mmpretrain', name, train_cfg=dict(max_epochs=2), **overrides)
    cfg.model.backbone.update(NARROW_RESNET)
    cfg.model.neck.update(in_channels=64, hid_channels=16)
    views = dict(
        type='MultiView', num_views=2, transforms=[[dict(type='RandomCrop', crop_size=24)]]
    )
    cfg.train_dataloader.dataset = dict(
        type='CustomDataset',
        data_prefix=str(digits / 'images/train'),
        indices=48,
        pipeline=[LOAD, views, dict(type='PackInputs')],
    )
    return cfg


def rtmdet(digits, pipeline):
    cfg = upstream(
        'mmdet',
        'rtmdet/rtmdet_l_8xb32-300e_coco.py',
        model=dict(
            backbone=dict(widen_factor=0.125, deepen_factor=0.1),
            neck=dict(in_channels=[32, 64, 128], out_channels=16, num_csp_blocks=1),
            bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1, num_classes=10),
        ),
        train_cfg=dict(max_epochs=1),
    )
    cfg.train_dataloader.dataset = dict(scenes(digits, pipeline), indices=16)
    cfg.train_dataloader.pin_memory = False
    cfg.model.bbox_head.exp_on_reg = False  # as in RTMDet-s, whose first boxes are points
    cfg.custom_hooks, cfg.param_scheduler, cfg.auto_scale_lr = [], None, None
    return cfg
