"""mmyolo and mmpose, in every mode."""

import copy
import json

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._step.virtual_ranks.loader import as_rank
from tests.batch.toys import Run, assert_same_run, with_hook
from tests.integration import recipes
from tests.stack import needs

pytestmark = pytest.mark.ops
mmyolo, mmpose = needs('mmyolo'), needs('mmpose')
BOXES = [
    recipes.LOAD,
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='mmdet.Resize', scale=(64, 64)),
    dict(type='mmdet.PackDetInputs'),
]


def yolo(digits, name, **model):
    narrow = dict(widen_factor=0.125, deepen_factor=0.1)
    head = dict(head_module=dict(widen_factor=0.125))
    model = dict(backbone=narrow, neck=narrow, bbox_head=head, **model)
    cfg = recipes.upstream('mmyolo', name, model=model, train_cfg=dict(max_epochs=2))
    cfg.train_dataloader.dataset = dict(recipes.scenes(digits, BOXES), type='YOLOv5CocoDataset')
    cfg.train_dataloader.pin_memory = False
    return cfg


def yolov5(digits, **model):
    """The recipe's 8 x 16 samples, over and over from the same 24."""
    cfg = yolo(digits, 'yolov5/yolov5_s-v61_syncbn_fast_8xb16-300e_coco.py', **model)
    loader = cfg.train_dataloader
    repeated = dict(type='RepeatDataset', times=6, dataset=dict(loader.dataset))
    loader.batch_size, loader.dataset = 16, repeated
    loader.drop_last = True
    cfg.default_hooks.param_scheduler.update(warmup_mim_iter=2, warmup_epochs=0, max_epochs=2)
    cfg.auto_scale_lr = dict(base_batch_size=128)
    return cfg


def by_hand(cfg, tmp_path, devices, size):
    """An emulation of the recipe's job: its devices take turns, and the gradients are averaged."""
    cfg = Config({**cfg.to_dict(), 'work_dir': str(tmp_path)}, format_python_code=False)
    cfg.train_dataloader.batch_size = devices * size
    runner = Runner.from_cfg(cfg)
    with as_rank(0, devices):
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    loader, model = runner.train_dataloader, runner.model
    runner.train_loop.dataloader = DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=list
    )

    def train_step(samples, optim_wrapper):
        buffers = copy.deepcopy(list(model.buffers()))
        for rank in reversed(range(devices)):  # The first device's buffers are the ones that stay.
            for buffer, saved in zip(model.buffers(), buffers):
                buffer.copy_(saved)
            data = model.data_preprocessor(loader.collate_fn(samples[rank::devices]), True)
            with as_rank(rank, devices):
                losses = model(**data, mode='loss')
            (model.parse_losses(losses)[0] / devices).backward()
        optim_wrapper.step()
        optim_wrapper.zero_grad()
        return {}

    model.train_step = train_step
    return runner.train().state_dict()


@mmyolo
def test_yolov5_without_sync_bn_gets_the_update_of_its_eight_devices(tmp_path, digits):
    """Both its loss and its weight decay are multiplied by the number of ranks."""
    cfg = yolov5(digits, use_syncbn=False)
    run = Run(with_hook(cfg, mode='exact'), tmp_path / 'exact')
    assert run.runner.optim_wrapper.param_groups[0]['weight_decay'] == 0.0005 * 128 / 64
    expected = by_hand(cfg, tmp_path / 'hand', 8, 16)
    torch.testing.assert_close(run.runner.model.state_dict(), expected, rtol=1e-4, atol=1e-5)


@mmyolo
def test_yolov5_whose_model_turns_on_sync_bn_runs_in_lockstep_at_the_recipes_loss(tmp_path, digits):
    cfg = yolov5(digits)
    cfg.train_cfg.max_epochs = 1
    cfg.train_dataloader.batch_size = cfg.optim_wrapper.optimizer.batch_size_per_gpu = 8
    cfg.train_dataloader.num_batch_per_epoch = 1  # so that it keeps the recipe's batch
    run = Run(with_hook(cfg, mode='auto', base_batch_size=16), tmp_path / 'auto')
    assert '2 micro-batches of 8, in lockstep' in run.log and run.record['differences'] == []
    cfg.train_dataloader.batch_size = cfg.optim_wrapper.optimizer.batch_size_per_gpu = 16
    stock = Run(cfg, tmp_path / 'stock')
    # Each device takes the mean over its own boxes, so the two are only close.
    found, whole = (r.runner.message_hub.get_scalar('train/loss').current() for r in (run, stock))
    assert found == pytest.approx(whole, rel=0.05) and found != whole


@mmyolo
@pytest.mark.parametrize(('mode', 'size'), [('full', 24), ('safe', 8)])
def test_yolov5s_summed_loss_keeps_its_lr_at_another_batch(tmp_path, digits, mode, size):
    cfg = yolov5(digits)
    cfg.train_cfg.max_epochs = 1
    run = Run(with_hook(cfg, mode=mode, max_batch_size=size), tmp_path / 'hook')
    assert (run.record['batch_size'], run.record['lr_factor']) == (size, 1)
    assert run.adapted_config.optim_wrapper.optimizer.batch_size_per_gpu == size
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))


@mmyolo
def test_a_loader_that_yoloxs_hook_builds_later_is_run_in_pieces_too(tmp_path, digits):
    cfg = yolo(digits, 'yolox/yolox_s_fast_8xb8-300e_coco.py', use_syncbn=False)
    cfg.model.data_preprocessor.batch_augments[0].random_size_range = (64, 64)
    cfg.param_scheduler = None
    cfg.custom_hooks[0].update(num_last_epochs=0, new_train_pipeline=BOXES)
    cfg.auto_scale_lr = dict(base_batch_size=12)
    run = Run(with_hook(cfg, mode='exact'), tmp_path)
    assert 'recreate the dataloader' in run.log
    assert run.trace.sizes == [[4, 4, 4]] * 4


def pose(digits, folder):
    """SimpleBaseline, which is to find 17 points in each digit's box."""
    coco = json.loads((digits / 'scenes/train.json').read_text())
    random = np.random.default_rng(0)
    coco['annotations'] = coco['annotations'][:32]
    for each in coco['annotations']:
        points = each['bbox'][:2] + random.random((17, 2)) * each['bbox'][2:]
        each.update(keypoints=np.c_[points, [2] * 17].ravel().tolist(), num_keypoints=17)
        del each['segmentation']
    (folder / 'points.json').write_text(json.dumps(coco))
    cfg = recipes.upstream(
        'mmpose',
        'body_2d_keypoint/topdown_heatmap/coco/td-hm_res50_8xb64-210e_coco-256x192.py',
        model=dict(
            backbone=recipes.NARROW_RESNET, head=dict(in_channels=64, deconv_out_channels=(8,) * 3)
        ),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05)),
        train_cfg=dict(max_epochs=2),
        auto_scale_lr=dict(base_batch_size=16),
        custom_hooks=[],
    )
    dataset = cfg.train_dataloader.dataset
    images = dict(img=str(digits / 'scenes/images/train'))
    dataset.update(data_root=None, ann_file=str(folder / 'points.json'), data_prefix=images)
    load, centre, *_, affine, target, pack = dataset.pipeline
    affine.input_size = (64, 64)
    target.encoder.update(input_size=(64, 64), heatmap_size=(16, 16), sigma=1)
    dataset.pipeline = [load, centre, affine, target, pack]
    cfg.param_scheduler[0].end = 4
    return cfg


@mmpose
@pytest.mark.parametrize(('mode', 'size'), [('exact', 4), ('auto', 16)])
def test_mmpose_gets_the_update_of_its_devices(tmp_path, digits, mode, size):
    cfg = pose(digits, tmp_path)
    cfg.train_dataloader.num_batch_per_epoch = 2  # so that auto keeps the recipe's batch
    run = Run(with_hook(cfg, mode=mode, min_batch_size=size), tmp_path / 'hook')
    expected = by_hand(cfg, tmp_path / 'hand', 16 // size, size)
    torch.testing.assert_close(run.runner.model.state_dict(), expected, rtol=1e-4, atol=1e-5)


@mmpose
@pytest.mark.parametrize(('mode', 'size', 'warmup'), [('full', 8, 2), ('safe', 2, 8)])
def test_mmpose_equals_a_run_rescaled_by_hand(tmp_path, digits, mode, size, warmup):
    cfg = pose(digits, tmp_path)
    run = Run(with_hook(cfg, mode=mode, max_batch_size=size, rules=dict(Trace={})), tmp_path / 'a')
    assert 'no rule' not in run.log
    cfg.train_dataloader.batch_size, cfg.param_scheduler[0].end = size, warmup
    cfg.optim_wrapper.optimizer.lr *= (size / 4) ** 0.5
    assert_same_run(run, Run(cfg, tmp_path / 'hand'))
