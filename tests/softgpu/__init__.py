"""A software CUDA device, on which PyPI's CUDA build of torch runs with no GPU.

It is an emulation. docs/software-device.md says what it models and what it does not.
"""
