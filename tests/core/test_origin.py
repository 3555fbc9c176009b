"""Finding what a recipe was tuned for, from real files."""

from pathlib import Path

import pytest
from mmengine import Config

from mmadapt._batch.plan.inheritance import read_inheritance
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import choose_target
from mmadapt._core.origin import RecipeBatch, find_recipe_batch
from mmadapt._engine.packages import package_folder

FASTER = "_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'\n"
PSPNET = "_base_ = 'mmseg::pspnet/pspnet_r50-d8_4xb2-80k_cityscapes-512x1024.py'\n"
SCHEDULE = (
    'optim_wrapper = dict(optimizer=dict(type=SGD, lr=0.1))\n'
    'train_dataloader = dict(batch_size=32)\n'
)
RETUNED = 'optim_wrapper = dict(optimizer=dict(lr=0.0025))\n'


def find(path, options=None, world_size=1, base=None):
    cfg = Config.fromfile(path)
    cfg.merge_from_dict(options or {})
    return find_recipe_batch(cfg.to_dict(), read_inheritance(str(path)), world_size, base)


def shape(batch):
    return batch.devices, batch.batch_size, batch.accumulation


def write(folder, text, name='mine.py'):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize(
    ('name', 'expected', 'conflict'),
    [
        ('mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', (8, 2, 1), False),
        # Its authors set another LR than the schedule file's, for the same devices.
        ('mmdet::retinanet/retinanet_r50_fpn_1x_coco.py', (8, 2, 1), False),
        # The inherited base_batch_size of 16 is stale.
        ('mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py', (8, 32, 1), True),
        # In one file: the loader bears out the name, and then the declared value.
        ('mmpretrain::milan/milan_vit-base-p16_16xb256-amp-coslr-400e_in1k.py', (16, 256, 1), True),
        ('mmpretrain::edgenext/edgenext-base_8xb256_in1k.py', (64, 64, 1), True),
        # The loader's 32 is a slip: the LR is 0.3 * 4096 / 256.
        ('mmpretrain::simclr/simclr_resnet50_16xb256-coslr-800e_in1k.py', (16, 256, 1), False),
        ('mmseg::beit/beit-large_upernet_8xb1-amp-160k_ade20k-640x640.py', (8, 1, 2), False),
    ],
)
def test_upstream_recipes(name, expected, conflict):
    toolbox, _, relative = name.partition('::')
    batch = find(Path(package_folder(toolbox), '.mim/configs', relative))
    assert (shape(batch), bool(batch.note)) == (expected, conflict)


def test_a_pure_python_config(tmp_path):
    write(tmp_path, 'from torch.optim import SGD\n' + SCHEDULE, 'net_8xb32.py')
    text = 'from mmengine import read_base\nwith read_base():\n    from .net_8xb32 import *\n'
    assert shape(find(write(tmp_path, text))) == (8, 32, 1)
    assert not find(write(tmp_path, text + 'optim_wrapper.optimizer.lr = 0.01', 'tuned.py')).source


@pytest.mark.parametrize(
    ('text', 'name', 'expected', 'source'),
    [
        (FASTER, 'mine.py', (8, 2, 1), 'schedule_1x.py'),
        (FASTER + 'train_dataloader = dict(batch_size=1)', 'mine.py', (8, 2, 1), 'schedule_1x.py'),
        (FASTER + 'train_dataloader = dict(batch_size=4)', 'my_1xb4.py', (8, 2, 1), 'schedule_1x'),
        (FASTER + RETUNED, 'my_2xb4.py', (2, 4, 1), 'my_2xb4.py'),
        (FASTER + RETUNED + 'auto_scale_lr = dict(base_batch_size=16)', 'a.py', (8, 2, 1), 'a.py'),
        (FASTER + 'auto_scale_lr = dict(base_batch_size=32)', 'a.py', (16, 2, 1), 'a.py'),
        (PSPNET + 'optim_wrapper = dict(accumulative_counts=4)', 'a.py', (4, 2, 1), '4xb2'),
        # This user stretched the run to count micro-batches.
        (
            PSPNET + 'optim_wrapper = dict(accumulative_counts=4)\n'
            'train_cfg = dict(max_iters=320000)',
            'a.py',
            (1, 2, 4),
            '4xb2',
        ),
    ],
)
def test_a_users_config_inherits_its_clue(tmp_path, text, name, expected, source):
    batch = find(write(tmp_path, text, name))
    assert shape(batch) == expected
    assert source in batch.source


@pytest.mark.parametrize(
    'retuning',
    [RETUNED, '_base_.optim_wrapper.optimizer.lr = 0.0025', RETUNED + '# base_batch_size = 16'],
)
def test_a_retuned_lr_voids_the_clues(tmp_path, retuning):
    write(tmp_path, FASTER + retuning, 'retuned.py')
    batch = find(write(tmp_path, "_base_ = 'retuned.py'"), world_size=2)
    assert (shape(batch), batch.source) == ((2, 2, 1), '')
    assert 'says 16, but retuned.py sets another LR' in batch.note


def test_options_count_as_the_last_file(tmp_path):
    path, lr = write(tmp_path, FASTER), {'optim_wrapper.optimizer.lr': 0.001}
    assert 'an option or a script sets another LR' in find(path, lr).note
    assert shape(find(path, {**lr, 'auto_scale_lr.base_batch_size': 4})) == (2, 2, 1)
    assert shape(find(path, {'train_dataloader.batch_size': 1})) == (8, 2, 1)


def test_an_lr_that_yaml_leaves_as_text_is_not_a_retuned_one(tmp_path):
    text = 'optim_wrapper: {optimizer: {lr: 1e-2}}\r\ntrain_dataloader: {batch_size: 2}\r\n'
    path = write(tmp_path, text, 'net_8XB2.yaml')
    assert shape(find(path, {'optim_wrapper.optimizer.lr': 0.01})) == (8, 2, 1)


def test_a_clone_is_known_by_its_model_index(tmp_path):
    (tmp_path / 'net').mkdir()
    write(tmp_path, FASTER, 'base.py')
    path = write(tmp_path / 'net', "_base_ = '../base.py'\n" + RETUNED, 'net_1x.py')
    assert not find(path).source
    write(tmp_path / 'net', 'Models:\n  - Config: configs/net/net_1x.py\n', 'metafile.yml')
    assert shape(find(path)) == (8, 2, 1)


def test_the_option_wins_and_counts_an_update(tmp_path):
    assert shape(find(write(tmp_path, FASTER + RETUNED), base=12)) == (6, 2, 1)
    beit = write(
        tmp_path, "_base_ = 'mmseg::beit/beit-large_upernet_8xb1-amp-160k_ade20k-640x640.py'"
    )
    assert shape(find(beit, base=16)) == (8, 1, 2)
    with pytest.raises(AdaptError, match='accumulative_counts=2'):
        find(beit, base=15)


@pytest.mark.parametrize(
    ('batch', 'samples', 'epochs', 'warmup', 'world', 'expected'),
    [
        ((8, 2), 118_000, 12, 500, 1, (8, 2, 'recipe')),
        ((8, 2), 118_000, 12, 500, 16, (8, 2, 'recipe')),
        ((8, 2), 118_000, 12, 500, 3, (9, 2, 'ranks')),
        ((8, 2), 118_000, 12, 500, 32, (32, 2, 'ranks')),
        ((8, 2), 1000, 12, 500, 1, (4, 2, 'updates')),
        ((32, 128), 300, 300, 0, 1, (2, 128, 'updates')),
        ((32, 128), 300, 4, 0, 1, (1, 16, 'updates')),
        ((32, 128), 300, 4, 0, 2, (2, 16, 'updates')),
        ((1, 8), 40, 1, 0, 1, (1, 8, 'recipe')),
    ],
)
def test_auto_leaves_the_recipe_only_when_it_must(batch, samples, epochs, warmup, world, expected):
    schedule = [dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=warmup)]
    config = dict(train_cfg=dict(max_epochs=epochs), param_scheduler=schedule)
    target = choose_target(RecipeBatch(*batch, source='a name'), config, samples, world)
    assert (target.devices, target.batch_size, target.reason) == expected
