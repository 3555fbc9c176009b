"""Upstream samplers, hooks, loops and models that keep a batch size of their own."""

import pytest
import torch
from mmengine.logging import MessageHub
from mmengine.registry import MODELS

from mmadapt._batch.adapt.built_objects import per_batch_settings
from mmadapt._batch.probe.largest_scale import pin_batch_augments
from tests.batch import toys
from tests.batch.toys import Run, assert_same_run, with_hook
from tests.integration import four_ranks, recipes


def check_same_as_adapted(cfg, tmp_path, **options):
    run = Run(with_hook(cfg, **options), tmp_path / 'hook')
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))
    return run


def test_moco_gets_a_size_that_divides_its_queue_and_a_rescaled_key_momentum(tmp_path, digits):
    name = 'mocov2/mocov2_resnet50_8xb32-coslr-200e_in1k.py'
    cfg = recipes.self_supervised(digits, name, model=dict(queue_len=32))
    run = check_same_as_adapted(cfg, tmp_path, max_scale=6)
    assert run.record['batch_size'] == 16
    assert run.runner.model.encoder_k.momentum == pytest.approx(1 - 0.999**4)


def test_byol_follows_the_length_of_the_run(tmp_path, digits):
    cfg = recipes.self_supervised(digits, 'byol/byol_resnet50_16xb256-coslr-200e_in1k.py')
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    assert run.runner.model.target_net.momentum == pytest.approx(1 - 0.99**4)


def test_simsiams_fixed_lr_is_rescaled(tmp_path, digits):
    cfg = recipes.self_supervised(digits, 'simsiam/simsiam_resnet50_8xb32-coslr-100e_in1k.py')
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    assert run.trace.lrs[-1]['lr'][-1] == pytest.approx(0.05 * 2)


def test_swav_gets_the_new_size_and_unfreezes_after_as_many_samples(tmp_path, digits):
    name = 'swav/swav_resnet50_8xb32-mcrop-coslr-200e_in1k-224px-96px.py'
    loss = dict(num_crops=[2], num_prototypes=8)
    cfg = recipes.self_supervised(digits, name, model=dict(head=dict(loss=loss)))
    cfg.custom_hooks[0].update(
        batch_size=4, queue_length=32, epoch_queue_starts=1, frozen_layers_cfg=dict(prototypes=8)
    )
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    hook = next(hook for hook in run.runner.hooks if type(hook).__name__ == 'SwAVHook')
    assert (hook.batch_size, hook.frozen_layers_cfg) == (16, dict(prototypes=2))


def test_a_multi_source_sampler_keeps_its_ratio(tmp_path, digits):
    cfg = recipes.mask_rcnn(digits)
    loader = cfg.train_dataloader
    loader.update(batch_size=3, batch_sampler=None)
    loader.dataset = dict(type='ConcatDataset', datasets=[loader.dataset, loader.dataset])
    loader.sampler = dict(type='GroupMultiSourceSampler', batch_size=3, source_ratio=[1, 2])
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=8)
    cfg.log_processor.by_epoch = False
    run = check_same_as_adapted(cfg, tmp_path, max_batch_size=8)
    assert run.runner.train_dataloader.sampler.num_per_source == [2, 4]
    assert run.trace.sizes == [6] * 4


def test_a_size_inside_the_batch_sampler_is_the_one_that_counts(tmp_path, digits):
    cfg = recipes.mask_rcnn(digits)
    cfg.train_dataloader.batch_sampler.batch_size = 6
    run = Run(with_hook(cfg, max_scale=2), tmp_path)
    assert (run.record['configured_batch_size'], run.trace.sizes) == (6, [12, 12])


class PairNet(toys.Net):
    def train_step(self, data, optim_wrapper):
        self.sizes = [len(part['inputs']) for part in data]
        loss = sum(self(**part, mode='loss')['loss'] for part in data)
        optim_wrapper.update_params(loss)
        return {'loss': loss.detach()}


def test_the_multi_loader_loop_grows_every_loader(tmp_path):
    loop = dict(
        type='mmaction.MultiLoaderEpochBasedTrainLoop',
        max_epochs=2,
        other_loaders=[toys.loader(6, length=96)],
    )
    cfg = toys.epoch_recipe(model=dict(type=f'{__name__}.PairNet'), train_cfg=loop)
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    assert (run.runner.model.sizes, run.runner.iter) == ([16, 24], 8)


def test_transforms_with_a_cache_keep_none_of_the_probes_samples(tmp_path, digits):
    cfg = recipes.yolox(digits)
    load = cfg.train_dataloader.dataset.dataset.pipeline
    mosaic = dict(type='CachedMosaic', img_scale=(32, 32), max_cached_images=8)
    cfg.train_dataloader.dataset = recipes.scenes(
        digits, [*load, mosaic, dict(type='PackDetInputs')]
    )
    cfg.custom_hooks, cfg.train_cfg.max_epochs = [], 1
    check_same_as_adapted(cfg, tmp_path, max_scale=2)


def test_deformable_convolutions_get_a_size_that_they_can_run(tmp_path, digits):
    cfg = recipes.mask_rcnn(digits)
    cfg.model.neck.conv_cfg = dict(type='DCN', im2col_step=4)
    cfg.model.neck.norm_cfg = dict(type='BN')
    cfg.train_dataloader.dataset.pipeline[2].scale = (96, 96)
    assert Run(with_hook(cfg, max_batch_size=11), tmp_path).trace.sizes == [8] * 3


def dynamic_rcnn(digits):
    cfg = recipes.mask_rcnn(digits)
    dynamic = recipes.upstream('mmdet', 'dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco.py').model
    cfg.model.roi_head.type = 'DynamicRoIHead'
    cfg.model.roi_head.bbox_head.loss_bbox = dynamic.roi_head.bbox_head.loss_bbox
    cfg.model.train_cfg.rcnn.dynamic_rcnn = dict(
        dynamic.train_cfg.rcnn.dynamic_rcnn, update_iter_interval=4
    )
    return cfg


def test_each_of_dynamic_rcnns_devices_keeps_its_own_history(tmp_path, digits):
    cfg = dynamic_rcnn(digits)
    cfg.train_dataloader.batch_size = 2
    run = Run(with_hook(cfg, mode='exact', base_batch_size=8), tmp_path)
    assert (run.record['differences'], run.runner.iter) == ([], 3)
    hook = next(hook for hook in run.runner.hooks if type(hook).__name__ == 'StepPlanHook')
    hook._states.begin_iteration()
    histories = set()
    for rank in range(4):
        with hook._states.as_rank(rank):
            histories.add(tuple(run.runner.model.roi_head.iou_history))
    assert [*map(len, histories)] == [3] * 4


def test_dynamic_rcnn_dropblock_and_ghm_follow(tmp_path, digits):
    cfg = dynamic_rcnn(digits)
    drop = dict(type='DropBlock', drop_prob=0.1, block_size=1, warmup_iters=8)
    cfg.model.backbone.update(depth=50, plugins=[dict(cfg=drop, position='after_conv3')])
    cfg.model.neck.in_channels = [32, 64, 128, 256]
    cfg.model.rpn_head.loss_bbox = dict(type='GHMR', momentum=0.5)
    model = check_same_as_adapted(cfg, tmp_path, max_scale=2).runner.model
    assert model.roi_head.train_cfg.dynamic_rcnn.update_iter_interval == 2
    assert {m.warmup_iters for m in model.modules() if hasattr(m, 'warmup_iters')} == {4}
    assert model.rpn_head.loss_bbox.momentum == 0.25


def test_the_ema_head_follows(tmp_path, digits):
    cfg = recipes.segformer(digits)
    cfg.model.decode_head = dict(
        type='EMAHead',
        in_channels=32,
        in_index=3,
        channels=8,
        num_classes=11,
        ema_channels=8,
        num_bases=2,
        num_stages=1,
        momentum=0.5,
    )
    head = check_same_as_adapted(cfg, tmp_path, max_scale=2).runner.model.decode_head
    assert head.ema_module.momentum == 0.75


class OhemNet(toys.Net):
    def __init__(self, loss):
        super().__init__()
        self.loss = MODELS.build(loss)

    def forward(self, inputs, labels, mode):
        scores = self.head(self.body(inputs))[..., None, None]
        return dict(loss=self.loss(scores, labels[:, None, None]))


def test_ohem_keeps_as_many_pixels_for_each_sample(tmp_path):
    loss = dict(type='mmseg.OhemCrossEntropy', thres=0.01, min_kept=2)
    cfg = toys.epoch_recipe(model=dict(type=f'{__name__}.OhemNet', loss=loss))
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    model = check_same_as_adapted(cfg, tmp_path, max_scale=2).runner.model
    assert (model.loss.min_kept, per_batch_settings(model)) == (4, ['OhemCrossEntropy.min_kept'])


@pytest.mark.parametrize('recipe', [recipes.resnet, recipes.mask_rcnn, recipes.yolox, recipes.tsn])
def test_an_upstream_recipe_gets_no_warning_of_its_state_rules_or_loss(tmp_path, digits, recipe):
    cfg = recipe(digits)
    log = Run(with_hook(cfg, max_scale=2, rules=dict(Trace={})), tmp_path).log
    complaints = ('cannot restore', 'no rule', 'The loss', 'without a child')
    assert [line for line in log.splitlines() if any(words in line for words in complaints)] == []


def test_rtmdets_loss_is_a_mean_though_its_divisor_starts_at_the_floor(tmp_path, digits):
    full = Run(with_hook(recipes.rtmdet(digits, four_ranks.DETECT), max_scale=4), tmp_path / 'full')
    assert (full.record['batch_size'], full.record['lr_factor']) == (16, 2)
    assert 'The loss' not in full.log
    exact = Run(
        with_hook(recipes.rtmdet(digits, four_ranks.DETECT), mode='exact', base_batch_size=16),
        tmp_path / 'exact',
    )
    plan = exact.record['plan']
    assert (plan['loss_weight'], plan['piece_size'], plan['lockstep']) == (1, 4, True)


def test_the_probe_pins_pp_yoloes_resize_of_a_list_to_its_largest_size():
    resize = pytest.importorskip('mmyolo.models').PPYOLOEBatchRandomResize((32, 160))
    MessageHub.get_instance('resize').update_info('iter', 0)
    pin_batch_augments(resize)
    for _ in range(4):
        images, _ = resize([torch.zeros(3, 64, 48)] * 2, dict(bboxes_labels=torch.zeros(1, 6)))
        assert images.shape == (2, 3, 160, 160)


def test_auto_keeps_the_pieces_of_a_detector_that_pads_and_samples_at_random(tmp_path, digits):
    """Either would hide from the probe that each device takes the mean over its own boxes."""
    cfg = recipes.mask_rcnn(digits)
    cfg.train_dataloader.update(four_ranks.retinanet(digits).train_dataloader)
    cfg.train_dataloader.dataset.pipeline[1].with_mask = True
    cfg.train_dataloader.dataset.pipeline[2] = dict(
        type='RandomChoiceResize', scales=[(64, 64), (96, 96), (128, 128)]
    )
    cfg.train_cfg, cfg.log_processor.by_epoch = dict(by_epoch=False, max_iters=1), False
    run = Run(with_hook(cfg, mode='auto', base_batch_size=4), tmp_path)
    assert [plan['piece_size'] for plan in run.record['plans']] == [2]


def test_grid_rcnn_trains_as_many_boxes_under_a_larger_piece_as_in_the_recipe(tmp_path, digits):
    cfg = recipes.mask_rcnn(digits)
    grid = recipes.upstream('mmdet', 'grid_rcnn/grid-rcnn_r50_fpn_gn-head_2x_coco.py').model
    head = cfg.model.roi_head
    head.update(type='GridRoIHead', mask_head=None, mask_roi_extractor=None)
    head.grid_roi_extractor = dict(grid.roi_head.grid_roi_extractor, out_channels=8)
    narrow = dict(in_channels=8, point_feat_channels=4, num_convs=1)
    head.grid_head = dict(grid.roi_head.grid_head, **narrow)
    cfg.model.train_cfg.rcnn.update(pos_radius=1, max_num_grid=2)
    cfg.train_dataloader.dataset.indices = 8
    plan = dict(global_batch_size=8, piece_size=8, recipe_batch_size=2)
    cfg.custom_hooks = [dict(type='mmadapt.StepPlanHook', **plan)]
    log = Run(cfg, tmp_path).log
    assert 'At iteration 1, ' in log and "the run takes the recipe's micro-batches of 2" in log
