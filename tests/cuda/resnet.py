"""mmpretrain's ResNet-50 recipe at full size, on made-up images."""

import importlib.util
from pathlib import Path

from mmengine import Config


def resnet50(*hooks, iterations=10):
    configs = Path(importlib.util.find_spec('mmpretrain').origin).parent / '.mim/configs'
    cfg = Config.fromfile(configs / 'resnet/resnet50_8xb32_in1k.py')
    for stage in ('val', 'test'):
        cfg.update({f'{stage}_{part}': None for part in ('cfg', 'dataloader', 'evaluator')})
    cfg.train_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.train_dataloader.dataset = dict(type='tests.batch.test_gpu.Pictures', length=1024, side=224)
    cfg.train_dataloader.num_batch_per_epoch = iterations
    cfg.train_cfg.max_epochs = 1
    cfg.default_hooks.checkpoint = None
    cfg.randomness = dict(seed=0)
    cfg.custom_hooks = [*hooks]
    return cfg
