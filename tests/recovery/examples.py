"""The example of each toolbox, cut down to a few iterations. Run from the data's folder.

As a script, it trains each one in a process whose memory is really cut after two iterations:
python -m tests.recovery.examples WORK_DIR
"""

import gc
import importlib
import json
import multiprocessing
import sys
import uuid
import weakref
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from torch.nn.modules.batchnorm import _BatchNorm

import mmadapt.compat  # noqa: F401
from tests.recovery import toy

CONFIGS = Path(__file__).parents[2] / 'configs'
EXAMPLES = {
    'mmpretrain': 'mmpretrain/resnet_digits.py',
    'mmdet': 'mmdet/mask-rcnn_digits.py',
    'mmseg': 'mmseg/fcn_digits.py',
    'mmaction': 'mmaction2/tsn_digits.py',
}


def example(toolbox, work_dir, *, batch_size=5, iterations=3, validate=False):
    cfg = Config.fromfile(CONFIGS / EXAMPLES[toolbox])
    cfg.update(work_dir=str(work_dir), experiment_name=uuid.uuid4().hex)
    cfg.custom_hooks = [dict(type='mmadapt.OOMRecoveryHook', remedy='split')]
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=iterations)
    cfg.optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9))
    cfg.param_scheduler = cfg.default_hooks.checkpoint = None
    cfg.log_processor = dict(by_epoch=False)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.update(batch_size=batch_size, num_workers=0, persistent_workers=False)
    cfg.train_dataloader.update(sampler=dict(type='InfiniteSampler'), batch_sampler=None)
    if not validate:
        cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    return cfg


def build(cfg, *hooks):
    runner = toy.QuietRunner.from_cfg(cfg)
    runner.trace = toy.Trace()
    for hook in (*hooks, runner.trace):
        runner.register_hook(hook)
    return runner


class Squeeze(Hook):
    """Freezes BatchNorm, and simulates an OOM after the backbone above ``fits`` samples."""

    def __init__(self, fits=1000, too_large=lambda samples: False):
        self.fits, self.too_large = fits, too_large
        self.seen, self.iteration = [], None

    def before_run(self, runner):
        device = weakref.proxy(self)  # A retry winds back all that the model holds.
        runner.model.register_forward_pre_hook(lambda *call: device.note(*call), with_kwargs=True)
        runner.model.backbone.register_forward_hook(lambda *_: device.squeeze())

    def before_train_iter(self, runner, **_):
        self.iteration = runner.iter
        for module in runner.model.modules():
            if isinstance(module, _BatchNorm):
                module.eval()

    def note(self, model, args, kwargs):
        self.samples = kwargs['data_samples']

    def squeeze(self):
        if len(self.samples) > self.fits or self.too_large(self.samples):
            raise torch.cuda.OutOfMemoryError('simulated')
        self.seen += self.samples


class CutToTwoThirds(toy.Cut):
    """Measures what the second step needs, and leaves two thirds of that from the third on."""

    def __init__(self):
        super().__init__(2, 0)

    def before_train_iter(self, runner, **kwargs):
        if runner.iter == 1:
            self.resting_bytes = toy.host_bytes('VmRSS')
            Path('/proc/self/clear_refs').write_text('5')
        elif runner.iter == 2:
            self.spare_bytes = (toy.host_bytes('VmHWM') - self.resting_bytes) * 2 // 3
        super().before_train_iter(runner, **kwargs)


def train_with_cut(toolbox, work_dir):
    cfg = example(toolbox, work_dir, batch_size=6, iterations=4, validate=True)
    # Large inputs, so that activations are most of what a step allocates.
    pipeline = cfg.train_dataloader.dataset.pipeline
    size = dict(mmpretrain=192, mmdet=160, mmseg=160, mmaction=128)[toolbox]
    resize = dict(type='Resize', scale=(size, size), keep_ratio=False)
    pipeline.insert(-2 if toolbox == 'mmaction' else -1, resize)
    with CutToTwoThirds() as cut:
        runner = build(cfg, cut)
        runner.train()
    result = dict(
        steps=runner.trace.steps,
        lines=runner.trace.said('micro-batches'),
        validated=any(key.startswith('val/') for key in runner.message_hub.log_scalars),
        finite=all(bool(torch.isfinite(p).all()) for p in runner.model.parameters()),
    )
    (work_dir / 'result.json').write_text(json.dumps(result))


if __name__ == '__main__':
    for module in ('torch._dynamo', 'matplotlib.pyplot', 'mmcv.ops'):
        importlib.import_module(module)
    # The oneDNN of torch 2.1 crashes if the allocation that is refused is one of its own.
    torch.backends.mkldnn.enabled = False
    gc.freeze()
    for name in EXAMPLES:
        arguments = (name, Path(sys.argv[1], name))
        process = multiprocessing.get_context('fork').Process(target=train_with_cut, args=arguments)
        process.start()
        process.join()
