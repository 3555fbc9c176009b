"""Finding what a recipe was tuned for, from real files."""

import shutil
from pathlib import Path

import pytest
from mmengine import Config

import mmadapt
from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import choose_target
from mmadapt._core.index import FILE_NAME, load_index
from mmadapt._core.origin import find_origin
from mmadapt._core.recipe_batch import RecipeBatch, find_recipe_batch
from mmadapt._engine.config import config_text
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
    return find_recipe_batch(find_origin(layers_of(cfg), load_index()), world_size, base)


def upstream(name):
    toolbox, _, relative = name.partition('::')
    return Path(package_folder(toolbox), '.mim/configs', relative)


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
    batch = find(upstream(name))
    assert (shape(batch), bool(batch.note)) == (expected, conflict)


def test_a_pure_python_config(tmp_path):
    write(tmp_path, 'from torch.optim import SGD\n' + SCHEDULE, 'net_8xb32.py')
    text = 'from mmengine import read_base\nwith read_base():\n    from .net_8xb32 import *\n'
    assert shape(find(write(tmp_path, text))) == (8, 32, 1)
    assert not find(write(tmp_path, text + 'optim_wrapper.optimizer.lr = 0.01', 'tuned.py')).source


@pytest.mark.parametrize(
    ('text', 'name', 'expected', 'source'),
    [
        (FASTER, 'mine.py', (8, 2, 1), 'faster-rcnn_r50'),
        (FASTER + 'train_dataloader = dict(batch_size=1)', 'mine.py', (8, 2, 1), 'faster-rcnn_r50'),
        (FASTER + 'train_dataloader = dict(batch_size=4)', 'my_1xb4.py', (8, 2, 1), 'faster-rcnn'),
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
    assert 'says 16, but retuned.py sets the LR' in batch.note


def test_options_count_as_the_last_file(tmp_path):
    path, lr = write(tmp_path, FASTER), {'optim_wrapper.optimizer.lr': 0.001}
    assert 'an option or a script sets the LR' in find(path, lr).note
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
    ('batch', 'samples', 'world', 'expected'),
    [
        ((8, 2), 118_000, 1, (8, 2, 'recipe')),
        ((8, 2), 118_000, 16, (8, 2, 'recipe')),
        ((8, 2), 118_000, 3, (9, 2, 'ranks')),
        ((8, 2), 118_000, 32, (32, 2, 'ranks')),
        ((8, 2), 1000, 1, (8, 2, 'recipe')),
        ((8, 2), 64, 1, (4, 2, 'updates')),
        ((32, 128), 3000, 1, (2, 128, 'updates')),
        ((32, 128), 300, 1, (1, 32, 'updates')),
        ((32, 128), 100, 1, (1, 16, 'updates')),
        ((32, 128), 300, 2, (2, 16, 'updates')),
        ((1, 8), 40, 1, (1, 8, 'recipe')),
    ],
)
def test_auto_leaves_the_recipe_only_when_it_must(batch, samples, world, expected):
    target = choose_target(RecipeBatch(*batch, source='a name'), samples, world)
    assert (target.devices, target.batch_size, target.reason) == expected


RTMDET = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'
DINO = 'mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py'


def flatten(name, path, **options):
    cfg = Config.fromfile(upstream(name))
    cfg.merge_from_dict(options)
    if path.suffix == '.py':
        path.write_text(config_text(cfg.to_dict(), formats=False))
    else:
        cfg.dump(path)
    return path


@pytest.mark.parametrize('name', ['mine.py', 'mine_1xb4.py', 'mine.json', 'mine.yaml'])
def test_a_flattened_recipe_is_known_by_what_it_holds(tmp_path, name):
    """Its auto_scale_lr has a stale base of 16."""
    edits = {
        'model.bbox_head.num_classes': 2,
        'train_dataloader.dataset': dict(_delete_=True, type='VOCDataset', data_root='mine'),
        'train_dataloader.batch_size': 4,
        'train_cfg.max_epochs': 20,
    }
    assert shape(find(flatten(RTMDET, tmp_path / name, **edits))) == (8, 32, 1)
    edits['optim_wrapper.optimizer.lr'] = 5e-4
    assert shape(find(flatten(RTMDET, tmp_path / name, **edits))) == (1, 4, 1)


def clone(folder):
    for part in ('_base_', 'retinanet'):
        shutil.copytree(upstream(f'mmdet::{part}'), folder / 'configs' / part)
    return folder / 'configs/retinanet/retinanet_r18_fpn_1x_coco.py'


def test_an_lr_that_was_edited_in_a_toolboxs_own_file_is_the_users(tmp_path):
    path = clone(tmp_path)
    assert shape(find(path)) == (8, 2, 1)
    path.write_text(path.read_text().replace('lr=0.01', 'lr=0.00125'))
    assert shape(find(path)) == (1, 2, 1)


def test_a_copy_of_a_toolboxs_file_is_that_recipe_although_it_assigns_the_lr(tmp_path):
    path = clone(tmp_path)
    text = path.read_text() + 'train_dataloader = dict(batch_size=4)\n'
    assert shape(find(write(path.parent, text))) == (8, 2, 1)
    assert shape(find(write(path.parent, text.replace('lr=0.01', 'lr=0.0025')))) == (1, 4, 1)


@pytest.mark.parametrize(
    ('text', 'devices'),
    [
        ('optim_wrapper = dict(optimizer=dict(lr=0.0001))', 1),
        ('_base_.optim_wrapper.optimizer.lr = 1e-4', 1),
        ('_base_.optim_wrapper.optimizer.update(lr=0.0001)', 1),
        ("param_scheduler = [dict(type='OneCycleLR', eta_max=1e-5, by_epoch=False)]", 1),
        ("param_scheduler = [dict(type='ConstantLR', factor=0.25)]", 1),
        ("param_scheduler = [dict(type='LinearLR', start_factor=0.01, end_factor=0.25, end=1)]", 1),
        ("optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'': dict(lr_mult=0.25)}))", 1),
        ("optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'head': dict(lr=1e-5)}))", 1),
        # These leave the LR, or that of some parameters, as the recipe has it.
        ('# optim_wrapper = dict(optimizer=dict(lr=0.0001))', 8),
        ('optim_wrapper = dict(optimizer=dict(lr=_base_.optim_wrapper.optimizer.lr))', 8),
        ('optim_wrapper = dict(optimizer={{_base_.optim_wrapper.optimizer}})', 8),
        ("param_scheduler = [dict(type='LinearLR', start_factor=0.01, end=1)]", 8),
        ("optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'neck': dict(lr_mult=0.1)}))", 8),
    ],
)
def test_what_a_file_assigns_counts_even_if_it_equals_the_recipes(tmp_path, text, devices):
    base = f'_base_ = {str(upstream(DINO))!r}\ntrain_dataloader = dict(batch_size=4)\n'
    assert shape(find(write(tmp_path, base + text))) == (devices, 4 if devices == 1 else 2, 1)


def test_an_option_of_a_toolboxs_train_script_counts_in_the_same_way(monkeypatch):
    options = {'optim_wrapper.optimizer.lr': 1e-4}
    assert shape(find(upstream(DINO), options)) == (8, 2, 1)
    arguments = ['--cfg-options', 'a=1', 'optim_wrapper.optimizer.lr=1e-4', '--amp']
    monkeypatch.setattr('sys.argv', ['train.py', 'dino.py', *arguments])
    assert shape(find(upstream(DINO), options)) == (1, 2, 1)


@pytest.mark.parametrize('change', [lambda path: path.write_text(FASTER), Path.unlink])
def test_files_that_change_after_loading_change_nothing(tmp_path, change):
    base = write(tmp_path, FASTER + RETUNED + f'"""\n{tmp_path}/no_header.py\n"""', 'base.py')
    path = write(tmp_path, "_base_ = 'base.py'")
    cfg = Config.fromfile(path)
    change(base), change(path)
    assert shape(find_recipe_batch(find_origin(layers_of(cfg), load_index()), 1)) == (1, 2, 1)


def test_where_the_evidence_disagrees_each_reading_is_given_with_its_option(tmp_path):
    path = write(tmp_path, PSPNET + RETUNED, 'pspnet_4xb2_mine.py')
    with pytest.raises(AdaptError) as caught:
        find(path)
    _, own, named, _ = str(caught.value).splitlines()
    assert '1 x 2 = 2 at LR 0.0025' in own and own.endswith("base_batch_size='configured'")
    assert '4 x 2 = 8 at LR 0.0025' in named and named.endswith('base_batch_size=8')
    assert shape(find(path, base='configured')) == (1, 2, 1)
    assert shape(find(path, base=8)) == shape(find(path, world_size=4)) == (4, 2, 1)


def test_a_config_that_only_resembles_a_recipe_keeps_its_batch(tmp_path):
    text = (
        "model = dict(type='ImageClassifier', backbone=dict(type='ResNet', depth=50))\n"
        "optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9))\n"
        'train_dataloader = dict(batch_size=64)\ntrain_cfg = dict(by_epoch=True, max_epochs=100)'
    )
    assert shape(find(write(tmp_path, text))) == (1, 64, 1)


@pytest.mark.parametrize(('base', 'expected'), [(256, (8, 32, 1)), (64, (16, 4, 1))])
def test_another_base_and_batch_size_describe_the_users_own_devices(tmp_path, base, expected):
    flat = flatten(RTMDET, tmp_path / 'flat.py', **{'train_dataloader.batch_size': 4})
    text = f'_base_ = {str(upstream(RTMDET))!r}\ntrain_dataloader = dict(batch_size=4)'
    assert shape(find(flat, base=base)) == shape(find(write(tmp_path, text), base=base)) == expected


def test_the_index_is_small_and_has_all_six_toolboxes():
    assert (Path(mmadapt.__file__).parent / '_core' / FILE_NAME).stat().st_size < 500_000
    toolboxes = {name.partition('::')[0] for name in load_index().recipes}
    assert toolboxes == {'mmpretrain', 'mmdet', 'mmseg', 'mmaction', 'mmyolo', 'mmpose'}
