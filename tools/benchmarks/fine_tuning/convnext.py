# ConvNeXt-T's recipe, with the smallest published ConvNeXt (Atto) and images of 32 pixels.
_base_ = 'mmpretrain::convnext/convnext-tiny_32xb128_in1k.py'

model = dict(
    backbone=dict(arch='atto'),
    head=dict(in_channels=320),
)
