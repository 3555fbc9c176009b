# RTMDet-tiny's recipe, with a third of its width, and scenes of 64 pixels with no mosaic.
_base_ = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'

model = dict(
    backbone=dict(widen_factor=0.125, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=32, stacked_convs=1),
    test_cfg=dict(nms_pre=100, max_per_img=20),
)
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
resize = dict(type='Resize', scale=(64, 64))
pack = dict(type='PackDetInputs')
jitter = [
    dict(type='RandomResize', scale=(64, 64), ratio_range=(0.8, 1.1), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(64, 64)),
    dict(type='Pad', size=(64, 64)),
]
train_dataloader = dict(dataset=dict(pipeline=[*load, *jitter, pack]))
val_dataloader = dict(dataset=dict(pipeline=[*load, resize, pack]))
_base_.custom_hooks[1].switch_pipeline = [*load, resize, pack]
