# ConvNeXt's recipe of 300 epochs on 32 GPUs, with other data, a narrow model and 10 epochs.
_base_ = 'mmpretrain::convnext/convnext-tiny_32xb128_in1k.py'

default_hooks = dict(batch_size=dict(type='mmadapt.AutoBatchSizeHook', mode='finetune'))
train_cfg = dict(max_epochs=10)

model = dict(
    backbone=dict(arch=dict(_delete_=True, depths=[1, 1, 1, 1], channels=[16, 32, 48, 64])),
    head=dict(in_channels=64, num_classes=10),
)
data_preprocessor = dict(num_classes=10)

pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=32), dict(type='PackInputs')]
dataset = dict(_delete_=True, type='CustomDataset', pipeline=pipeline)
train_dataloader = dict(
    num_workers=0, dataset=dict(dataset, data_prefix='data/digits/images/train')
)
val_dataloader = dict(num_workers=0, dataset=dict(dataset, data_prefix='data/digits/images/val'))
test_dataloader = val_dataloader
randomness = dict(seed=0)
