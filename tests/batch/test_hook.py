"""AutoBatchSizeHook in real Runners. Memory is simulated, so that each outcome is known."""

import gc
import math
import random
import weakref

import pytest
import torch
from mmengine import Config
from mmengine.optim import OptimWrapperDict, build_optim_wrapper
from mmengine.runner import Runner

from mmadapt import AutoBatchSizeHook
from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.toys import (
    MIB,
    Run,
    assert_same_run,
    epoch_recipe,
    iteration_recipe,
    loader,
    with_hook,
)

pytestmark = pytest.mark.usefixtures('device')
either_loop = pytest.mark.parametrize('recipe', [epoch_recipe, iteration_recipe])


def fit_at_most(device, size):
    device.capacity = math.ceil(device.curve(size) / 0.9) + 1


def base_lrs(run):
    return [lrs['base_lr'][0] for lrs in run.trace.lrs]


def check_same_as_adapted(cfg, tmp_path, **options):
    run = Run(with_hook(cfg, **options), tmp_path / 'hook')
    assert 'AutoBatchSizeHook' not in run.adapted_config.pretty_text
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))
    return run


@either_loop
@pytest.mark.parametrize('largest', [2, 11])
def test_the_run_equals_that_of_its_adapted_config(tmp_path, device, recipe, largest):
    fit_at_most(device, largest)
    run = check_same_as_adapted(recipe(), tmp_path)
    assert run.trace.sizes[0] == run.record['batch_size'] != 4
    assert run.record['limited_by'] == 'memory'


@either_loop
def test_a_run_that_keeps_its_size_equals_one_without_the_hook(tmp_path, recipe):
    run, plain = (
        Run(with_hook(recipe(), mode='Safe'), tmp_path / 'a'),
        Run(recipe(), tmp_path / 'b'),
    )
    assert_same_run(run, plain)
    assert (run.record['batch_size'], run.record['limited_by']) == (4, 'configured')
    histories = [
        {key: buffer.data[0].tolist() for key, buffer in scalars.items() if 'time' not in key}
        for scalars in (each.runner.message_hub.log_scalars for each in (run, plain))
    ]
    assert histories[0] == histories[1]


@pytest.mark.parametrize('mode', [None, 'None'])
def test_mode_none_does_nothing(tmp_path, mode):
    run = Run(with_hook(epoch_recipe(), mode=mode), tmp_path)
    assert set(run.trace.sizes) == {4}
    assert not (tmp_path / 'auto_batch_size.json').exists()


def test_the_record_the_files_and_the_log_tell_the_decision(tmp_path):
    run = Run(with_hook(epoch_recipe(), max_scale=4), tmp_path)
    record = run.record
    expected = dict(version=2, mode='full', configured_batch_size=4, batch_size=16, scale=4)
    expected.update(lr_factor=2, memory_limit_bytes=1000 * MIB, limited_by='max_scale')
    assert {key: record[key] for key in expected} == expected
    assert list(record['trials'][-1]) == ['batch_size', 'peak_bytes', 'fits', 'seconds']
    assert record['trials'][-1]['peak_bytes'] == pytest.approx(260 * MIB, rel=1e-3)
    assert (tmp_path / 'auto_batch_size.png').read_bytes().startswith(b'\x89PNG')
    meta = torch.load(tmp_path / 'epoch_3.pth', weights_only=False)['meta']
    assert meta['mmadapt'] == record
    assert 'batch_size=16' in meta['cfg']
    assert 'batch_size=4' in (tmp_path / f'{run.runner.timestamp}.py').read_text()
    for words in (
        '260 MiB',
        'The batch size goes from 4 to 16',
        'optim_wrapper.optimizer.lr: 0.03 -> 0.06',
        'param_scheduler.0.end: 24 -> 6',
        'custom_hooks.0.momentum: 0.05 -> 0.185494',
        'max_scale allows no larger batch',
        "lr_scaling='linear'",
    ):
        assert words in run.log


def test_the_log_says_how_to_lift_the_limit_if_the_run_has_updates_to_spare(tmp_path):
    cfg = iteration_recipe(train_cfg=dict(by_epoch=False, max_iters=200), default_hooks=None)
    assert 'max_scale=None' in Run(with_hook(cfg, max_scale=2), tmp_path).log


def test_a_config_inside_the_work_directory_keeps_its_recipe(tmp_path):
    with_hook(epoch_recipe(work_dir=str(tmp_path))).dump(tmp_path / 'mine.py')
    Runner.from_cfg(Config.fromfile(tmp_path / 'mine.py')).train()
    assert Config.fromfile(tmp_path / 'mine.py').train_dataloader.batch_size == 4


@either_loop
def test_the_lr_reaches_its_floor_at_the_last_step_and_not_before(tmp_path, device, recipe):
    fit_at_most(device, 8)
    cosine = dict(type='CosineAnnealingLR', by_epoch=False)
    cfg = recipe(param_scheduler=cosine)
    cfg.train_dataloader.batch_size = 64
    lrs = base_lrs(Run(with_hook(cfg, multiple_of=8), tmp_path))
    assert len(lrs) == (24 if recipe is epoch_recipe else 384)
    peak = 0.03 * math.sqrt(1 / 8)
    curve = [peak * (1 + math.cos(math.pi * step / len(lrs))) / 2 for step in range(len(lrs))]
    assert lrs == pytest.approx(curve, abs=1e-12)


@pytest.mark.parametrize('size', [2, 12, 20, 28])
def test_there_are_as_many_validations_and_checkpoints_as_before(tmp_path, size):
    run = Run(with_hook(iteration_recipe(), min_batch_size=size, max_batch_size=size), tmp_path)
    assert len(run.trace.validations) == len(run.trace.saves) == 3
    assert abs(sum(run.trace.sizes) - 48 * 4) <= size / 2
    assert run.runner.message_hub.get_info('max_iters') == len(run.trace.sizes)


def test_accumulation_counts_in_the_global_batch_and_finishes(tmp_path):
    cfg = iteration_recipe()
    cfg.optim_wrapper.accumulative_counts = 3
    run = check_same_as_adapted(cfg, tmp_path, base_batch_size=6, max_scale=4, lr_scaling='Linear')
    assert (run.record['batch_size'], run.record['lr_factor']) == (8, 4)
    assert (run.record['scale'], sum(run.trace.sizes)) == (4 / 3, 48 * 6)
    assert max(base_lrs(run)) == pytest.approx(0.12)


def test_auto_scale_lr_is_applied_once(tmp_path):
    cfg = epoch_recipe(auto_scale_lr=dict(enable=True, base_batch_size=8), param_scheduler=None)
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    # The LR as written belongs to a batch of 8, and 16 is twice that.
    assert run.trace.lrs[0]['lr'][0] == pytest.approx(0.03 * 2**0.5)
    with pytest.raises(AdaptError, match='base_batch_size=16 and auto_scale_lr'):
        Run(with_hook(cfg, base_batch_size=16), tmp_path / 'both')


class TwoOptimizers:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.parts = optim_wrapper_cfg

    def __call__(self, model):
        built = {
            name: build_optim_wrapper(getattr(model, name), cfg) for name, cfg in self.parts.items()
        }
        return OptimWrapperDict(**built)


class TwoOptimizerNet(toys.Net):
    def train_step(self, data, optim_wrapper):
        losses = self(**data, mode='loss')
        losses['loss'].backward()
        for wrapper in optim_wrapper.values():
            wrapper.step()
            wrapper.zero_grad()
        return {'loss': losses['loss'].detach()}


def test_each_of_several_optimizers_is_rescaled(tmp_path):
    cfg = iteration_recipe(
        model=dict(type=f'{__name__}.TwoOptimizerNet'),
        optim_wrapper=dict(
            constructor=f'{__name__}.TwoOptimizers',
            body=dict(optimizer=dict(type='SGD', lr=0.1)),
            head=dict(optimizer=dict(type='AdamW', lr=0.01)),
        ),
        param_scheduler=dict(
            body=dict(type='MultiStepLR', by_epoch=False, milestones=[24]),
            head=[dict(type='OneCycleLR', by_epoch=False, eta_max=0.05, pct_start=0.5)],
        ),
    )
    lrs = check_same_as_adapted(cfg, tmp_path, max_scale=4).trace.lrs
    assert [step['body.lr'][0] for step in lrs] == pytest.approx([0.2] * 6 + [0.02] * 6)
    assert max(step['head.lr'][0] for step in lrs) == pytest.approx(0.1)


@pytest.mark.parametrize('priority', ['HIGHEST', 'LOWEST'])
def test_the_priority_of_the_hook_does_not_matter(tmp_path, priority):
    cfg = iteration_recipe(custom_hooks=[dict(type='EMAHook', begin_iter=40)])
    check_same_as_adapted(cfg, tmp_path, priority=priority)


def test_each_rank_keeps_its_own_sampler_seed(tmp_path):
    check_same_as_adapted(iteration_recipe(randomness=dict(seed=1, diff_rank_seed=True)), tmp_path)


def test_a_sliced_epoch_keeps_its_samples(tmp_path):
    cfg = epoch_recipe(train_dataloader=loader(4, num_batch_per_epoch=8))
    assert check_same_as_adapted(cfg, tmp_path, max_scale=2).trace.sizes == [8] * 12


def test_a_pure_python_config_works(tmp_path):
    source = f"""
from mmengine.config import read_base
from mmengine.dataset import DefaultSampler, default_collate
from mmengine.optim import LinearLR
from torch.optim import SGD
from mmadapt import AutoBatchSizeHook
from {toys.HERE} import Images, Net
model = dict(type=Net)
train_dataloader = dict(
    batch_size=4, dataset=dict(type=Images), sampler=dict(type=DefaultSampler),
    collate_fn=dict(type=default_collate))
train_cfg = dict(by_epoch=True, max_epochs=1)
optim_wrapper = dict(optimizer=dict(type=SGD, lr=0.1))
param_scheduler = [dict(type=LinearLR, by_epoch=False, end=16, start_factor=0.25)]
custom_hooks = [dict(type=AutoBatchSizeHook, max_scale=4)]
work_dir = {str(tmp_path / 'run')!r}
"""
    (tmp_path / 'pure.py').write_text(source)
    runner = Runner.from_cfg(Config.fromfile(tmp_path / 'pure.py'))
    runner.train()
    adapted = Run(Config.fromfile(tmp_path / 'run/adapted_config.py'), tmp_path / 'adapted')
    lrs = runner.message_hub.get_scalar('train/lr').data[0].tolist()
    assert (
        lrs
        == [step['lr'][0] for step in adapted.trace.lrs]
        == pytest.approx([0.05, 0.1, 0.15, 0.2])
    )


@pytest.mark.parametrize(
    ('length', 'drop_last', 'size', 'limited_by'),
    [
        (10, False, 10, 'dataset'),
        (10, True, 10, 'dataset'),
        (65, False, 31, 'max_scale'),  # 32 would leave a last batch of 1
        (60, True, 30, 'max_scale'),  # 32 would drop 28 of 60 samples
    ],
)
def test_the_size_suits_the_data_set_and_was_tried(tmp_path, length, drop_last, size, limited_by):
    cfg = epoch_recipe(
        train_dataloader=loader(4, length, drop_last=drop_last), param_scheduler=None
    )
    cfg.model.pooled_norm = True
    record = Run(with_hook(cfg), tmp_path).record
    assert (record['batch_size'], record['limited_by']) == (size, limited_by)
    assert size in [trial['batch_size'] for trial in record['trials'] if trial['fits']]


def test_a_warmup_of_one_epoch_keeps_two_steps_so_that_it_ends(tmp_path):
    warmup = dict(type='LinearLR', start_factor=0.01, end=1, convert_to_iter_based=True)
    run = Run(with_hook(epoch_recipe(param_scheduler=[warmup]), max_scale=None), tmp_path)
    assert run.record['limited_by'] == 'schedule'
    assert base_lrs(run)[-1] == pytest.approx(0.03 * run.record['lr_factor'])


def test_prefetched_batches_stop_the_size_before_shared_memory_runs_out(tmp_path, monkeypatch):
    sample_bytes, in_flight = 3 * 4 * 4 * 4, 2 * 2 + 2
    room = math.ceil(10 * sample_bytes * in_flight / 0.8)
    monkeypatch.setattr('mmadapt._memory.host.free_shared_bytes', lambda: room)
    run = Run(
        with_hook(
            iteration_recipe(train_dataloader=loader(4, 64, 'InfiniteSampler', num_workers=2))
        ),
        tmp_path,
    )
    assert (run.record['batch_size'], run.record['limited_by']) == (10, 'shared_memory')


def test_host_memory_stops_a_tiny_model_on_a_large_device(tmp_path, monkeypatch):
    monkeypatch.setattr('mmadapt._memory.host.free_bytes', lambda: 5000)
    record = Run(with_hook(epoch_recipe()), tmp_path).record
    assert (record['batch_size'], record['limited_by']) == (10, 'host_memory')


def test_memory_that_varies_by_five_percent_does_not_end_the_run(tmp_path, device):
    rng = random.Random(0)
    device.curve = lambda size: (100 + 40 * size) * MIB * rng.uniform(0.95, 1.05)
    run = Run(with_hook(iteration_recipe()), tmp_path)
    assert 16 <= run.record['batch_size'] <= 21
    assert run.runner.iter == run.runner.max_iters


ACTIVATIONS = []


class CliffNet(toys.Net):
    """Runs out of memory from a batch of 20, in the place that ``where`` names."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def forward(self, inputs, labels, mode='tensor'):
        losses = super().forward(inputs, labels, mode)
        if mode == 'loss' and len(inputs) >= 20:
            ACTIVATIONS[:] += [weakref.ref(inputs), weakref.ref(losses['loss'])]
            if self.where == 'forward':
                self.fail()
            self.body[0].weight.register_hook(self.fail_once())
        return losses

    def fail(self):
        raise RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED (simulated)')

    def fail_once(self):
        pending = [self.fail]
        return lambda gradient: pending.pop()() if pending else None


@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_after_a_failed_trial_no_probe_tensor_is_alive(tmp_path, where):
    cfg = epoch_recipe(model=dict(type=f'{__name__}.CliffNet', where=where))
    gc.disable()
    try:
        run = check_same_as_adapted(cfg, tmp_path)
    finally:
        gc.enable()
    assert 16 <= run.record['batch_size'] < 20
    assert ACTIVATIONS
    assert all(reference() is None for reference in ACTIVATIONS)


class BrokenNet(toys.Net):
    def forward(self, inputs, labels, mode='tensor'):
        losses = super().forward(inputs, labels, mode)
        return losses if len(inputs) < 3 else {}['a bug']


def test_any_other_error_is_raised_unchanged_and_the_model_is_restored(tmp_path):
    cfg = with_hook(epoch_recipe(model=dict(type=f'{__name__}.BrokenNet'), work_dir=str(tmp_path)))
    runner = Runner.from_cfg(cfg)
    with pytest.raises(KeyError, match='a bug'):
        runner.train()
    assert runner.model.calls == runner.model.body[1].num_batches_tracked == 0


def test_when_nothing_fits_the_error_has_the_need_the_limit_and_remedies(tmp_path, device):
    device.capacity = 120 * MIB
    words = r'batch of 1 needs 110 MiB.*a step may take 108 MiB \(90% of 120 MiB\).*AMP'
    with pytest.raises(AdaptError, match=words):
        Run(with_hook(epoch_recipe()), tmp_path)


def test_a_model_that_cannot_run_at_size_one_is_not_given_it(tmp_path, device):
    cfg = with_hook(epoch_recipe(model=dict(type=f'{toys.HERE}.Net', pooled_norm=True)))
    fit_at_most(device, 1)
    with pytest.raises(AdaptError, match=r'batch of 2 needs 120 MiB.*cannot train on one sample'):
        Run(cfg, tmp_path)


def test_validation_that_does_not_fit_is_reported_first_and_not_blamed_on_training(
    tmp_path, device
):
    device.validation_bytes = 2000 * MIB
    cfg = epoch_recipe()
    cfg.train_cfg.val_begin = 99
    run = Run(with_hook(cfg), tmp_path)
    assert (run.record['batch_size'], run.record['validation']['fits']) == (32, False)
    assert run.log.index('Validation will run out of memory') < run.log.index('Epoch(train)')


def test_a_device_that_cannot_be_measured_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr('mmadapt._batch.hook.meter_for', lambda _: None)
    run = Run(with_hook(epoch_recipe()), tmp_path)
    assert set(run.trace.sizes) == {4}
    assert 'cannot measure memory' in run.log


def runner_from_parts(tmp_path, cfg, **replaced):
    keys = ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper', 'param_scheduler')
    parts = {key: epoch_recipe().to_dict()[key] for key in keys}
    hooks = [AutoBatchSizeHook()]
    return Runner(**{**parts, **replaced}, work_dir=str(tmp_path), custom_hooks=hooks, cfg=cfg)


@pytest.mark.parametrize(
    ('cfg', 'replaced', 'words'),
    [
        (None, {}, 'no dict under .train_dataloader.*Runner.from_cfg'),
        (epoch_recipe(), dict(train_dataloader=loader(8)), 'loader is not the one in its config'),
        (epoch_recipe(), dict(param_scheduler=None), 'schedule is not the one in its config'),
        (
            epoch_recipe(),
            dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=1.0))),
            'learning rates are not those in the config',
        ),
    ],
)
def test_a_runner_that_differs_from_its_config_is_refused_untouched(tmp_path, cfg, replaced, words):
    runner = runner_from_parts(tmp_path, cfg, **replaced)
    original_loader = runner.train_dataloader
    with pytest.raises(AdaptError, match=words):
        runner.train()
    assert runner.train_dataloader is original_loader
    assert runner.model.calls == 0


def test_flexible_runner_is_refused(tmp_path):
    from mmengine.runner import FlexibleRunner

    cfg = with_hook(epoch_recipe(work_dir=str(tmp_path), custom_hooks=[], env_cfg={}))
    with pytest.raises(AdaptError, match='FlexibleRunner'):
        FlexibleRunner.from_cfg(cfg).train()


def test_the_hook_twice_is_refused(tmp_path):
    with pytest.raises(AdaptError, match='twice'):
        Run(with_hook(with_hook(epoch_recipe())), tmp_path)


def test_options_that_leave_no_size_are_named(tmp_path):
    with pytest.raises(AdaptError, match='min_batch_size is 40, but max_scale allows at most 32'):
        Run(with_hook(epoch_recipe(), min_batch_size=40), tmp_path)
