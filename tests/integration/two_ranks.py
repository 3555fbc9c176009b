"""One of two gloo ranks. It plays each scenario of test_ranks.py and saves what happened."""

import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from mmengine.dist import barrier

import mmadapt.compat  # noqa: F401
from mmadapt import AutoBatchSizeHook
from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.conftest import install_device
from tests.batch.test_scripted import loader_of, script
from tests.batch.toys import MIB, Run, SimulatedDevice, with_hook
from tests.integration import recipes
from tests.stack import HAS_OPS

RANK = int(os.environ['RANK'])
FOLDER, DIGITS = map(Path, sys.argv[1:])


def train(cfg, name, **settings):
    env = dict(dist_cfg=dict(backend='gloo'))
    return Run(cfg, FOLDER / name, launcher='pytorch', env_cfg=env, **settings)


def outcome(run):
    barrier()
    parameters = [param.detach() for param in run.runner.model.parameters()]
    return dict(sizes=run.trace.sizes, lrs=run.trace.lrs, parameters=parameters)


class Talker(toys.Net):
    """Stands in for FCOS where mmdet does not import."""

    def forward(self, inputs, labels, mode):
        return self.loss(inputs, labels)

    def loss(self, inputs, labels):
        total = labels.sum().float()
        torch.distributed.all_reduce(total)
        return dict(loss_cls=super().forward(inputs, labels, 'loss')['loss'] * total / (total + 1))


def detector():
    """FCOS, whose loss averages the number of positives over the ranks with reduce_mean."""
    if not HAS_OPS:
        return toys.epoch_recipe(
            model=dict(type=f'{__name__}.Talker'),
            train_dataloader=toys.loader(2, length=24),
            train_cfg=dict(by_epoch=True, max_epochs=2),
            **dict.fromkeys(('val_cfg', 'val_dataloader', 'val_evaluator')),
        )
    cfg = recipes.upstream(
        'mmdet',
        'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
        model=dict(
            backbone=recipes.NARROW_RESNET,
            neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
            bbox_head=dict(in_channels=8, feat_channels=32, stacked_convs=1, num_classes=10),
        ),
        train_cfg=dict(max_epochs=2),
    )
    cfg.train_pipeline[2].scale = (64, 64)
    cfg.train_dataloader.dataset = recipes.scenes(DIGITS, cfg.train_pipeline)
    cfg.train_dataloader.batch_size = 2
    return cfg


def train_detector(name, failure=None):
    """Rank 1 has simulated memory for 6 samples and rank 0 for 80; rank 0 may fail from 5."""
    model_class = import_module('mmdet.models').FCOS if HAS_OPS else Talker
    loss = model_class.loss

    def fail(*_):
        raise KeyError('a bug') if failure == 'bug' else RuntimeError('out of memory (simulated)')

    def loss_on_simulated_device(model, inputs, data_samples):
        SimulatedDevice.allocate(len(inputs), training=True)
        fails = failure and RANK == 0 and len(inputs) >= 5
        if fails and failure != 'backward':
            fail()
        losses = loss(model, inputs, data_samples)
        if fails:
            losses['loss_cls'].register_hook(fail)
        return losses

    with pytest.MonkeyPatch.context() as patch:
        device = SimulatedDevice(lambda size: (10 + 10 * size) * MIB, (80 if RANK else 900) * MIB)
        install_device(patch, device)
        patch.setattr(model_class, 'loss', loss_on_simulated_device)
        return train(with_hook(detector()), name)


def error_of(work):
    try:
        work()
    except (AdaptError, KeyError, RuntimeError) as error:
        return repr(error)
    return None


def main():
    results = {}
    run = train_detector('unequal')
    results['unequal'] = outcome(run)
    results['adapted'] = outcome(train(run.adapted_config, 'adapted'))
    for failure in ('forward', 'backward'):
        results[failure] = outcome(train_detector(failure, failure))
    results['bug'] = error_of(lambda: train_detector('bug', 'bug'))

    static = toys.epoch_recipe(
        model_wrapper_cfg=dict(type='MMDistributedDataParallel', static_graph=True)
    )
    run = train(with_hook(static, max_scale=2), 'static')
    results['static'] = outcome(run)
    results['static_adapted'] = outcome(train(run.adapted_config, 'static_adapted'))

    def run_script(name, **settings):
        hook = AutoBatchSizeHook(mode='auto', base_batch_size=16, max_batch_size=4)
        settings.update(launcher='pytorch', env_cfg=dict(dist_cfg=dict(backend='gloo')))
        runner = script(FOLDER / name, hook, loader=loader_of('object'), **settings)
        results[name] = [param.detach() for param in runner.train().parameters()]
        barrier()

    run_script('script')
    run_script('resumed_script', resume=True, load_from=str(FOLDER / 'script/epoch_1.pth'))

    cfg = with_hook(toys.iteration_recipe())
    for name in ('even', 'odd'):
        checkpoint = dict(resume=True, load_from=str(FOLDER / f'{name}.pth'))

        def resume(name=name, checkpoint=checkpoint):
            results[name] = outcome(train(cfg, name, **checkpoint))

        results[f'{name}_error'] = error_of(resume)
    torch.save(results, FOLDER / f'rank{RANK}.pt')
    barrier()
    torch.distributed.destroy_process_group()


main()
