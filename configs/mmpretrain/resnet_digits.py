# A narrow ResNet that classifies digits. Data: python tools/make_demo_data.py --only images
_base_ = 'mmpretrain::resnet/resnet18_8xb16_cifar10.py'

custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook', mode='full')]

model = dict(
    backbone=dict(
        stem_channels=16,
        base_channels=16,
        num_stages=3,
        strides=(2, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(2,),
    ),
    head=dict(in_channels=64),
)
data_preprocessor = dict(mean=[33.3] * 3, std=[78.6] * 3)

load = dict(type='LoadImageFromFile')
pack = dict(type='PackInputs')
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        _delete_=True,
        type='CustomDataset',
        data_prefix='data/digits/images/train',
        pipeline=[load, dict(type='RandomCrop', crop_size=28, padding=2), pack],
    ),
)
val_dataloader = dict(
    batch_size=100,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        _delete_=True,
        type='CustomDataset',
        data_prefix='data/digits/images/val',
        pipeline=[load, pack],
    ),
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(_delete_=True, type='AdamW', lr=0.003, weight_decay=0.05))
param_scheduler = [dict(type='mmadapt.WarmupCosineLR', warmup=1, convert_to_iter_based=True)]
auto_scale_lr = None  # the inherited base batch size is not this recipe's
train_cfg = dict(max_epochs=8)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
randomness = dict(seed=0)
