import sys

import pytest
from mmengine.config import Config

from mmadapt._cli import build_parser
from mmadapt._cli.config import load_config
from tests.cli import toy


def load(*argv):
    return load_config(build_parser().parse_args(['train', *argv]))


@pytest.mark.parametrize(
    ('name', 'model'),
    [
        ('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py', 'RetinaNet'),
        ('mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py', 'EncoderDecoder'),
        ('mmpretrain::resnet/resnet18_8xb16_cifar10.py', 'ImageClassifier'),
        ('mmaction::recognition/x3d/x3d_s_13x6x1_facebook-kinetics400-rgb.py', 'Recognizer3D'),
    ],
)
def test_a_config_is_found_inside_its_toolbox(name, model):
    pytest.importorskip(name.partition('::')[0])
    cfg = load(name)
    assert cfg.model.type == model
    assert cfg.work_dir == f'./work_dirs/{name.rpartition("/")[2][:-3]}'


def test_a_misspelt_toolbox_config_gets_a_suggestion(refusal):
    pytest.importorskip('mmdet')
    line = refusal('train', 'mmdet::retinanet/retinanet_r18_fpn_1x_coco')
    assert 'Did you mean mmdet::retinanet/retinanet_r18_fpn_1x_coco.py?' in line


def test_work_dir_comes_from_the_flag_then_the_config_then_the_file_name():
    assert load('toy.py', '--work-dir', 'a', '--cfg-options', 'work_dir=b').work_dir == 'a'
    assert load('toy.py', '--cfg-options', 'work_dir=b').work_dir == 'b'
    assert load('toy.py').work_dir == './work_dirs/toy'


def test_options_merge_into_dicts_and_lists_and_may_repeat():
    cfg = load(
        *['toy.py', '--cfg-options', 'optim_wrapper.optimizer=dict(momentum=0.9)'],
        *['--cfg-options', 'custom_hooks.0.priority=LOW', 'train_cfg=dict(_delete_=True, a=1)'],
    )
    assert cfg.optim_wrapper.optimizer == dict(type='SGD', lr=0.1, momentum=0.9)
    assert cfg.custom_hooks == [dict(type='tests.cli.toy.Witness', priority='LOW')]
    assert cfg.train_cfg == dict(a=1)


@pytest.mark.parametrize(
    'option', ['custom_imports.imports={}', 'custom_imports=dict(imports=[{}])']
)
def test_custom_imports_of_the_file_and_of_the_options_both_run(project, option):
    names = ['plugin_in_file', 'plugin_in_option']
    for name in names:
        (project / f'{name}.py').touch()
    (project / 'toy.py').write_text(f'custom_imports = dict(imports={names[:1]})')
    cfg = load('toy.py', '--cfg-options', option.format(names[1]))
    assert [sys.modules.pop(name).__name__ for name in names] == names
    assert cfg.custom_imports.imports == names


def test_custom_imports_may_be_allowed_to_fail():
    with pytest.warns(UserWarning, match='absent failed to import'):
        option = 'custom_imports=dict(imports=absent, allow_failed_imports=True)'
        load('toy.py', '--cfg-options', option)


def test_mmpretrain_loaders_get_the_defaults_of_its_train_py():
    pytest.importorskip('mmpretrain')
    name = 'mmpretrain::resnet/resnet18_8xb16_cifar10.py'
    cfg = load(name, '--cfg-options', 'val_dataloader.num_workers=0')
    assert cfg.train_dataloader.collate_fn == dict(type='default_collate')
    assert cfg.train_dataloader.persistent_workers
    assert 'persistent_workers' not in cfg.val_dataloader  # torch refuses it without workers


def test_a_pure_python_mmpretrain_config_gets_them_too(project):
    pytest.importorskip('mmpretrain')
    (project / 'pure.py').write_text(
        'from mmpretrain.models import ImageClassifier\n'
        'model = dict(type=ImageClassifier)\n'
        'train_dataloader = dict(batch_size=2)\n'
    )
    assert load('pure.py').train_dataloader.collate_fn == dict(type='default_collate')


def test_other_toolboxes_keep_their_loaders():
    pytest.importorskip('mmdet')
    cfg = load('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py')
    assert cfg.train_dataloader == Config.fromfile(cfg.filename).train_dataloader


def test_windows_line_endings_read_the_same(project):
    (project / 'crlf.py').write_bytes(toy.CONFIG.replace('\n', '\r\n').encode())
    assert (
        load('crlf.py', '--work-dir', 'w').to_dict() == load('toy.py', '--work-dir', 'w').to_dict()
    )


@pytest.mark.parametrize(
    ('content', 'cause'),
    [
        (b'a = 1\nb = (', 'on line 2'),
        (b'a = 1\nb = c', "name 'c' is not defined, on line 2"),
        (b"_base_ = 'gone.py'", 'gone.py'),
        ('a = 1'.encode('utf-8-sig'), 'UTF-8 without a byte-order mark'),
        ('a = 1'.encode('utf-16'), 'UTF-8 without a byte-order mark'),
        (b'', 'is not a training config: it has no model'),
    ],
)
def test_a_broken_config_file_is_explained(project, refusal, content, cause):
    (project / 'broken.py').write_bytes(content)
    line = refusal('train', 'broken.py')
    assert 'broken.py' in line
    assert cause in line


@pytest.mark.parametrize('typed', ['~/run', '$HOME/run', '${HOME}/run'])
def test_paths_are_expanded_wherever_they_are_given(project, monkeypatch, typed):
    monkeypatch.setenv('HOME', str(project))
    cfg = load('toy.py', '--cfg-options', f'work_dir={typed}', f'load_from={typed}')
    assert cfg.work_dir == cfg.load_from == f'{project}/run'
    assert load(typed.replace('run', 'toy.py'), '--work-dir', typed).work_dir == f'{project}/run'


def test_an_unset_variable_is_refused_unless_the_path_exists(project, monkeypatch, refusal):
    monkeypatch.delenv('SCRATCH', raising=False)
    assert '$SCRATCH, which is not set' in refusal('train', 'toy.py', '--work-dir', '$SCRATCH/run')
    (project / '$SCRATCH/run').mkdir(parents=True)
    assert load('toy.py', '--work-dir', '$SCRATCH/run').work_dir == '$SCRATCH/run'


@pytest.mark.parametrize('config', ['base.yaml', 'child.py'])
def test_yaml_reads_an_exponent_as_a_number_and_quoted_text_as_text(project, config):
    (project / 'base.yaml').write_text("a: [1e-2, 1E3, -2.5e3, 1.0e-2, 10, '1e-2', 1e-2x]\n")
    (project / 'child.py').write_text("_base_ = 'base.yaml'")
    assert repr(load(config).a) == repr([0.01, 1000.0, -2500.0, 0.01, 10, '1e-2', '1e-2x'])
