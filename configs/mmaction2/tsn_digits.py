# A shallow TSN that names the digit in a clip. Data: python tools/make_demo_data.py --only clips
_base_ = 'mmaction::recognition/tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py'

custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook', mode='full')]

# For mmaction2's own train.py. `mmadapt train` applies the repairs by itself.
custom_imports = dict(imports=['mmadapt.compat'])

model = dict(
    backbone=dict(
        pretrained=None, depth=18, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,)
    ),
    cls_head=dict(in_channels=128, num_classes=10, dropout_ratio=0),
)

open_clip = dict(type='DecordInit', io_backend='disk')
sample = dict(type='SampleFrames', clip_len=1, frame_interval=1, num_clips=2)
prepare = [
    dict(type='DecordDecode'),
    dict(type='Resize', scale=(-1, 32)),
    dict(type='FormatShape', input_format='NCHW'),
    dict(type='PackActionInputs'),
]
train_dataloader = dict(
    batch_size=4,
    num_workers=1,
    dataset=dict(
        ann_file='data/digits/clips/train.txt',
        data_prefix=dict(video='data/digits/clips/train'),
        pipeline=[open_clip, sample, *prepare],
    ),
)
val_dataloader = dict(
    batch_size=50,
    num_workers=1,
    dataset=dict(
        ann_file='data/digits/clips/val.txt',
        data_prefix=dict(video='data/digits/clips/val'),
        pipeline=[open_clip, dict(sample, test_mode=True), *prepare],
    ),
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.001, weight_decay=0.05))
param_scheduler = [dict(type='mmadapt.WarmupCosineLR', warmup=1, convert_to_iter_based=True)]
auto_scale_lr = None  # the inherited base batch size is not this recipe's
train_cfg = dict(max_epochs=4, val_interval=2)
default_hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=1))
randomness = dict(seed=0)
