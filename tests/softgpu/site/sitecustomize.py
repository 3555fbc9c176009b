"""Python imports this in every process under ``python -m tests.softgpu``."""

import importlib

import wrapt


def _call(function):
    # Only now, since the module that has it imports torch.
    return lambda module: getattr(importlib.import_module('tests.softgpu.ops'), function)(module)


wrapt.register_post_import_hook(_call('set_up_torch'), 'torch')
wrapt.register_post_import_hook(_call('set_up_torchvision'), 'torchvision')
wrapt.register_post_import_hook(_call('set_up_mmcv'), 'mmcv._ext')
