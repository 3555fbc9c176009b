# ResNet-18's recipe, with the first two stages of the model and images of 32 pixels.
_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'

model = dict(
    backbone=dict(num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,)),
    head=dict(in_channels=128),
)
