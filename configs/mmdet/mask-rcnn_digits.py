# A narrow Mask R-CNN that finds digits. Data: python tools/make_demo_data.py --only scenes
_base_ = 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'

custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook', mode='full')]

# The digits are all of a similar size, so the boxes come from one pyramid level.
width = 32
model = dict(
    backbone=dict(
        depth=18,
        stem_channels=16,
        base_channels=width,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(0, 1),
        frozen_stages=-1,
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(in_channels=[width, 2 * width], out_channels=width, num_outs=2),
    rpn_head=dict(
        in_channels=width,
        feat_channels=width,
        anchor_generator=dict(scales=[4], ratios=[1.0, 1.6, 3.5], strides=[4, 8]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            roi_layer=dict(output_size=5, sampling_ratio=1), out_channels=width, featmap_strides=[4]
        ),
        bbox_head=dict(
            in_channels=width,
            roi_feat_size=5,
            fc_out_channels=128,
            num_classes=10,
            reg_class_agnostic=True,
        ),
        mask_roi_extractor=dict(
            roi_layer=dict(output_size=10, sampling_ratio=1),
            out_channels=width,
            featmap_strides=[4],
        ),
        mask_head=dict(
            num_convs=1,
            in_channels=width,
            conv_out_channels=16,
            num_classes=10,
            class_agnostic=True,
        ),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=50, max_per_img=24),
        rcnn=dict(sampler=dict(num=16, pos_fraction=0.5), mask_size=20),
    ),
    test_cfg=dict(rpn=dict(nms_pre=50, max_per_img=20), rcnn=dict(max_per_img=10)),
)

data_root = 'data/digits/scenes/'
scenes = dict(
    data_root=data_root,
    metainfo=dict(classes=tuple('0123456789')),
    pipeline=[
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_bbox=True, with_mask=True),
        dict(type='Resize', scale=(64, 64), keep_ratio=True),
        dict(type='PackDetInputs'),
    ],
)
train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(scenes, ann_file='train.json', data_prefix=dict(img='images/train/')),
)
val_dataloader = dict(
    batch_size=20,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(scenes, ann_file='val.json', data_prefix=dict(img='images/val/')),
)
test_dataloader = val_dataloader
val_evaluator = dict(ann_file=data_root + 'val.json')
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.0015, weight_decay=0.05))
param_scheduler = [dict(type='mmadapt.WarmupCosineLR', warmup=1, convert_to_iter_based=True)]
auto_scale_lr = None  # the inherited base batch size is not this recipe's
train_cfg = dict(max_epochs=4, val_interval=2)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
randomness = dict(seed=0)
