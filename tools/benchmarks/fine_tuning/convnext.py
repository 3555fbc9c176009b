# ConvNeXt-T's recipe, with a narrow model of one block in each stage.
_base_ = 'mmpretrain::convnext/convnext-tiny_32xb128_in1k.py'

model = dict(
    backbone=dict(arch=dict(_delete_=True, depths=[1, 1, 1, 1], channels=[16, 32, 48, 64])),
    head=dict(in_channels=64),
)
