"""``finetune`` on children of upstream recipes, and the warnings about classes."""

import pytest

from tests.batch.files import FileRun, write
from tests.batch.toys import Run, assert_same_run, with_hook
from tests.integration import recipes
from tests.stack import needs

COMMON = """
val_cfg = val_dataloader = val_evaluator = test_cfg = test_dataloader = test_evaluator = None
default_hooks = dict(checkpoint=dict(save_best=None))
randomness = dict(seed=0)
"""
SCENES = """
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
pack = dict(type='mmdet.PackDetInputs', meta_keys=('img_shape', 'ori_shape'))
train_dataloader = dict(num_workers=0, persistent_workers=False, pin_memory=False, dataset=dict(
    data_root={root!r}, ann_file='train.json', data_prefix=dict(img='images/train/'),
    metainfo=dict(classes=tuple('0123456789')), pipeline=[*load, pack]))
train_cfg = dict(max_epochs=5)
"""


def finetune(tmp_path, digits, base, text):
    toolbox, _, name = base.partition('::')
    path = f'{recipes.package_folder(toolbox)}/.mim/configs/{name}'
    scenes = SCENES.format(root=str(digits / 'scenes'))
    mine = write(tmp_path / 'mine.py', f'_base_ = {path!r}\n{COMMON}{scenes}{text}')
    run = FileRun(mine, tmp_path / 'run', mode='finetune')
    assert 'do not fit' not in run.warnings
    assert_same_run(run, FileRun(run.folder / 'adapted_config.py', tmp_path / 'adapted'))
    return run


@pytest.mark.ops
def test_rtmdet_reaches_its_peak_decays_and_switches_its_pipeline(tmp_path, digits):
    text = """
model = dict(
    backbone=dict(widen_factor=0.125, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128], out_channels=16),
    bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1, num_classes=10))
_base_.custom_hooks[1].switch_pipeline = [*load, pack]
"""
    run = finetune(tmp_path, digits, 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py', text)
    assert run.batch_and_lr == (16, 0.001) and run.lrs[-1] < 0.0002
    assert run.log.index('Switch pipeline now') > run.log.index('Saving checkpoint at 4 epochs')


@pytest.mark.ops
@needs('mmyolo')
def test_yolov5s_own_scheduler_hook_follows(tmp_path, digits):
    text = """
model = dict(
    backbone=dict(widen_factor=0.0625), neck=dict(widen_factor=0.0625),
    bbox_head=dict(head_module=dict(widen_factor=0.0625, num_classes=10)))
"""
    run = finetune(tmp_path, digits, 'mmyolo::yolov5/yolov5_s-v61_syncbn_8xb16-300e_coco.py', text)
    peak = 0.01 * (16 / 128) ** 0.5
    assert max(run.lrs) == pytest.approx(peak)
    assert run.lrs[-1] == pytest.approx(peak * (0.01 + 0.99 * 2 / 5))  # It lags by an epoch.


@pytest.mark.ops
@pytest.mark.parametrize('mode', ['safe', 'auto'])
def test_a_misspelt_class_and_a_head_for_other_classes_are_named(tmp_path, digits, mode):
    cfg = recipes.mask_rcnn(digits)
    cfg.train_dataloader.dataset.metainfo.classes = ('O', *'12')
    log = Run(with_hook(cfg, mode=mode, base_batch_size='configured'), tmp_path).log
    assert "No training annotation has the class 'O'." in log
    assert 'roi_head.bbox_head has num_classes=10, but the training set has 3' in log
    assert 'rpn_head has' not in log


@pytest.mark.parametrize('make', [recipes.resnet, recipes.segformer, recipes.tsn])
def test_classes_that_agree_are_not_warned_of(tmp_path, digits, make):
    cfg = make(digits)
    cfg.train_dataloader.dataset.pop('indices', None)
    cfg.train_cfg.update({'max_epochs': 1} if 'max_epochs' in cfg.train_cfg else {})
    log = Run(with_hook(cfg, mode='safe'), tmp_path).log
    assert 'No training annotation' not in log and 'has num_classes' not in log


def test_a_classifier_is_checked_too(tmp_path, digits):
    cfg = recipes.resnet(digits)
    cfg.model.head.num_classes = 1000
    log = Run(with_hook(cfg, mode='safe'), tmp_path).log
    assert 'model.head has num_classes=1000, but the training set has 10' in log
    assert "No training annotation has the class '6', '7', '8', '9'." in log
