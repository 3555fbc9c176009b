"""The hook on real models of the four toolboxes, against recipes that are rescaled by hand."""

import math

import pytest
from mmengine import Config

from tests.batch.toys import Run, assert_same_run, with_hook
from tests.integration import recipes


def by_hand(cfg, k):
    cfg = Config(cfg.to_dict())
    cfg.train_dataloader.batch_size = int(4 * k)
    cfg.optim_wrapper.optimizer.lr *= math.sqrt(k)
    return cfg


def mask_rcnn_by_hand(cfg, k):
    cfg = by_hand(cfg, k)
    cfg.param_scheduler[0].end = int(4 / k)
    return cfg


def yolox_by_hand(cfg, k):
    cfg = by_hand(cfg, k)
    cfg.param_scheduler[1].eta_min *= math.sqrt(k)
    cfg.custom_hooks[2].update(momentum=1 - 0.9**k, gamma=int(8 / k))
    return cfg


def segformer_by_hand(cfg, k):
    cfg = by_hand(cfg, k)
    warmup, length = int(4 / k), int(8 / k)
    cfg.train_cfg.update(max_iters=length, val_interval=length)
    cfg.default_hooks.checkpoint.interval = warmup
    cfg.param_scheduler[0].end = warmup
    cfg.param_scheduler[1].update(begin=warmup, end=length, eta_min=1e-6 * math.sqrt(k))
    return cfg


@pytest.mark.parametrize('workers', [0, 2], ids=['no_workers', 'workers'])
@pytest.mark.parametrize(
    ('k', 'options'),
    [(2, dict(mode='full', max_scale=2)), (0.5, dict(mode='safe', max_batch_size=2))],
    ids=['grow', 'shrink'],
)
@pytest.mark.parametrize(
    ('recipe', 'rescale'),
    [
        (recipes.resnet, by_hand),
        (recipes.mask_rcnn, mask_rcnn_by_hand),
        (recipes.yolox, yolox_by_hand),
        (recipes.segformer, segformer_by_hand),
        (recipes.tsn, by_hand),
    ],
    ids=['resnet', 'mask_rcnn', 'yolox', 'segformer', 'tsn'],
)
def test_it_matches_a_run_rescaled_by_hand(tmp_path, digits, recipe, rescale, k, options, workers):
    cfg = recipe(digits)
    cfg.train_dataloader.update(num_workers=workers, persistent_workers=workers > 0)
    run = Run(with_hook(cfg, **options), tmp_path / 'hook')
    assert run.trace.sizes[0] == 4 * k
    assert_same_run(run, Run(rescale(cfg, k), tmp_path / 'by_hand'))
