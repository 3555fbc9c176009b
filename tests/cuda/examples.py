"""The example of each toolbox for four iterations on CUDA. Run from the data's folder."""

import itertools

import torch

from tests.batch.toys import Run
from tests.recovery.examples import EXAMPLES, example

PRECISIONS = {
    'float32': dict(type='OptimWrapper'),
    # A scale at which no step of these short runs is skipped.
    'float16': dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=64.0, growth_interval=2)),
    'bfloat16': dict(type='AmpOptimWrapper', dtype='bfloat16', loss_scale=1.0),
}
MODES = ('full', 'safe', 'auto', 'exact', 'finetune')
RECOVERY = dict(type='mmadapt.OOMRecoveryHook')
# Activations must be most of a step's memory before a remedy can save much of it.
LARGE_SIDES = dict(mmpretrain=192, mmdet=192, mmseg=160, mmaction=128)
# These fail in stock code: mmcv's RoIAlign has no such kernel, and mmaction2's head calls numpy().
_UNSUPPORTED = [('mmdet', 'bfloat16'), ('mmaction', 'bfloat16')]
PAIRS = [each for each in itertools.product(EXAMPLES, PRECISIONS) if each not in _UNSUPPORTED]


def in_turn(choices):
    """Each toolbox with each choice, and the precisions by turns."""
    precisions, cases = itertools.cycle(PRECISIONS), []
    for toolbox, choice in itertools.product(EXAMPLES, choices):
        precision = next(each for each in precisions if (toolbox, each) in PAIRS)
        cases.append((toolbox, choice, precision))
    return cases


def recipe(toolbox, precision, *hooks, batch_size=2, is_large=False):
    cfg = example(toolbox, '', batch_size=batch_size, iterations=4, validate=False)
    cfg.optim_wrapper.update(PRECISIONS[precision])
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False, interval=2)
    cfg.custom_hooks = [*hooks]
    # Some of these models' ops refuse the whole of torch's deterministic mode.
    cfg.env_cfg.cudnn_benchmark, torch.backends.cudnn.deterministic = False, True
    if is_large:
        side, pipeline = LARGE_SIDES[toolbox], cfg.train_dataloader.dataset.pipeline
        resize = dict(type='Resize', scale=(side, side), keep_ratio=False)
        pipeline.insert(-2 if toolbox == 'mmaction' else -1, resize)
    return cfg


def with_mode(toolbox, mode, precision, world_size=1):
    """``full`` doubles the batch of 2, and the recipe of the last three has twice the devices."""
    options = (
        dict(max_scale=2) if mode in ('full', 'safe') else dict(base_batch_size=4 * world_size)
    )
    if mode in ('auto', 'finetune'):  # Speed would choose, and that differs between runs.
        options['max_batch_size'] = 2
    cfg = recipe(toolbox, precision, dict(type='mmadapt.AutoBatchSizeHook', mode=mode, **options))
    if mode == 'full':
        cfg.train_cfg.max_iters, cfg.default_hooks.checkpoint.interval = 8, 4
    return cfg


def resumed(cfg, run, folder):
    return Run(cfg, folder, resume=True, load_from=str(run.folder / 'iter_2.pth'))


def weights_of(run):
    return {name: value.detach().cpu() for name, value in run.runner.model.named_parameters()}
