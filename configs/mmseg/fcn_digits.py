# A narrow FCN that labels each pixel. Data: python tools/make_demo_data.py --only scenes
_base_ = 'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py'

custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook', mode='full')]

# Strokes are thin, so the head also reads the finest features. Most pixels are background.
model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(64, 64)),
    backbone=dict(
        stem_channels=16,
        base_channels=32,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(0, 1),
    ),
    decode_head=dict(
        in_channels=[32, 64],
        in_index=[0, 1],
        input_transform='resize_concat',
        channels=32,
        num_convs=1,
        concat_input=False,
        dropout_ratio=0,
        num_classes=11,
        loss_decode=dict(class_weight=[0.5] + [1.0] * 10),
    ),
    auxiliary_head=None,
)

scenes = dict(
    type='BaseSegDataset',
    data_root='data/digits/scenes',
    img_suffix='.png',
    metainfo=dict(classes=('background', *'0123456789')),
    pipeline=[
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='PackSegInputs'),
    ],
)
train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(scenes, data_prefix=dict(img_path='images/train', seg_map_path='masks/train')),
)
val_dataloader = dict(
    batch_size=20,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(scenes, data_prefix=dict(img_path='images/val', seg_map_path='masks/val')),
)
test_dataloader = val_dataloader

# Every length here is in iterations of batch 2. The hook divides them as it grows the batch.
optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.003, weight_decay=0.05))
param_scheduler = [
    dict(type='mmadapt.WarmupExponentialLR', warmup=400, step_size=800, gamma=0.7, by_epoch=False)
]
train_cfg = dict(max_iters=6400, val_interval=1600)
default_hooks = dict(checkpoint=dict(interval=1600, max_keep_ckpts=1))
randomness = dict(seed=0)
