# The digit classifier as a recipe for 8 GPUs with 8 samples each, which its name says.
_base_ = 'resnet_digits.py'

custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook', mode='auto')]

optim_wrapper = dict(optimizer=dict(lr=0.008))
