import copy
import random

import pytest

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import parse_dumped_config
from mmadapt._core.rescale import rescale, shortest_epoch


def recipe(**overrides):
    return {
        'train_dataloader': dict(batch_size=8),
        'val_dataloader': dict(batch_size=8),
        'train_cfg': dict(max_iters=1000),
        'optim_wrapper': dict(optimizer=dict(type='SGD', lr=0.1)),
        **overrides,
    }


def at_four(**overrides):
    return rescale(recipe(**overrides), 32, 4.0, 2.0)


def iterations(kind, **settings):
    return dict(type=kind, by_epoch=False, **settings)


@pytest.mark.parametrize(
    ('scheduler', 'changed'),
    [
        (iterations('LinearLR', begin=0, end=500), dict(end=125)),
        (iterations('LinearLR', end=4), dict(end=2)),
        (iterations('LinearLR', end=10**9), {}),
        (
            iterations('MultiStepLR', begin=100, milestones=[2, 802]),
            dict(begin=25, milestones=[1, 200]),
        ),
        (
            iterations('CosineAnnealingLR', begin=10, T_max=990, eta_min=0.01),
            dict(begin=2, T_max=248, eta_min=0.02),
        ),
        (iterations('CosineAnnealingLR', eta_min_ratio=0.1), {}),
        (iterations('CosineAnnealingMomentum', T_max=400, eta_min=0.8), dict(T_max=100)),
        (iterations('CosineAnnealingParamScheduler', param_name='weight_decay', eta_min=0.1), {}),
        (iterations('PolyParamScheduler', param_name='lr', eta_min=0.1), dict(eta_min=0.2)),
        (iterations('CosineRestartLR', periods=[200, 800], eta_min=0), dict(periods=[50, 200])),
        (
            iterations('OneCycleLR', eta_max=[0.1, 1], total_steps=1000),
            dict(eta_max=[0.2, 2], total_steps=250),
        ),
        (iterations('ExponentialLR', gamma=0.5), dict(gamma=0.0625)),
        (iterations('StepLR', step_size=100, gamma=0.5), dict(step_size=25)),
        (iterations('StepLR', step_size=2, gamma=0.5), dict(step_size=1, gamma=0.25)),
        (iterations('mmadapt.WarmupCosineLR'), dict(warmup=1)),
        (iterations('WarmupCosineLR', warmup=10, T_max=990), dict(warmup=2, T_max=248)),
        (iterations('WarmupCosineLR', warmup=999), dict(warmup=249)),
        (iterations('WarmupExponentialLR', warmup=0, step_size=240.5), dict(step_size=60)),
        (dict(type='ExponentialLR', gamma=0.5), {}),
        (dict(type='ExponentialLR', gamma=0.5, convert_to_iter_based=True), dict(gamma=0.0625)),
        (dict(type='CosineAnnealingLR', T_max=8, end=8, eta_min=1), dict(eta_min=2)),
        (dict(type='ReduceOnPlateauLR', min_value=0.25, patience=4), dict(min_value=0.5)),
    ],
)
def test_schedulers(scheduler, changed):
    result = at_four(param_scheduler=[scheduler])
    assert result.config['param_scheduler'] == [{**scheduler, **changed}]
    assert not result.warnings


@pytest.mark.parametrize(
    ('hook', 'changed'),
    [
        (dict(type='CheckpointHook', interval=8), {}),
        (
            iterations('CheckpointHook', interval=200, save_begin=400),
            dict(interval=50, save_begin=100),
        ),
        (iterations('CheckpointHook', interval=-1), {}),
        (dict(type='LoggerHook', interval=50), {}),
        (dict(type='EMAHook', momentum=0.5, begin_iter=100), dict(momentum=0.9375, begin_iter=25)),
        (dict(type='EMAHook', ema_type='ExpMomentumEMA'), dict(momentum=1 - 0.9998**4, gamma=500)),
        (dict(type='EMAHook', ema_type='StochasticWeightAverage'), {}),
        (dict(type='MeanTeacherHook'), dict(momentum=1 - 0.999**4)),
        (dict(type='PreciseBNHook', interval=100), dict(interval=25)),
        (dict(type='DenseCLHook'), dict(start_iters=250)),
    ],
)
def test_hooks(hook, changed):
    assert at_four(custom_hooks=[hook]).config['custom_hooks'] == [{**hook, **changed}]


def test_the_loop_and_every_absolute_lr():
    loop = dict(max_iters=8000, val_begin=400, dynamic_intervals=[(7000, 100)])
    keys = dict(head=dict(lr=0.5), body=dict(lr_mult=0.1))
    wrapper = dict(optimizer=dict(lr=0.1), paramwise_cfg=dict(custom_keys=keys))
    config = at_four(train_cfg=loop, optim_wrapper=wrapper).config
    assert config['train_cfg'] == dict(
        max_iters=2000, val_begin=100, val_interval=250, dynamic_intervals=[(1750, 25)]
    )
    assert config['optim_wrapper']['optimizer'] == dict(lr=0.2)
    assert config['optim_wrapper']['paramwise_cfg']['custom_keys'] == {**keys, 'head': dict(lr=1)}
    assert (config['train_dataloader'], config['val_dataloader']) == (
        {'batch_size': 32},
        {'batch_size': 8},
    )


def test_rounding_adds_no_validation():
    loop = rescale(recipe(train_cfg=dict(max_iters=80000, val_interval=8000)), 48, 6, 1).config[
        'train_cfg'
    ]
    assert loop == dict(max_iters=13333, val_interval=1334)


def test_a_length_that_ended_with_an_epoch_based_run_still_does():
    cfg = recipe(
        train_cfg=dict(max_epochs=10), param_scheduler=iterations('OneCycleLR', total_steps=130)
    )
    result = rescale(cfg, 32, 4, 2, run_length=(130, 40))
    assert result.config['param_scheduler']['total_steps'] == 40


def test_an_unknown_scheduler_moves_its_range_and_is_named():
    result = at_four(param_scheduler=[iterations('Zigzag', begin=100, end=900, period=50)])
    assert result.config['param_scheduler'] == [iterations('Zigzag', begin=25, end=225, period=50)]
    assert 'scheduler Zigzag' in result.warnings[0]


def test_a_coarsely_rounded_step_is_named():
    assert (
        '1.25 iterations' in at_four(param_scheduler=iterations('StepLR', step_size=5)).warnings[0]
    )


def test_only_the_hook_goes_when_the_size_stays_and_the_input_is_never_changed():
    ema, own = dict(type='EMAHook'), dict(type='mmadapt.AutoBatchSizeHook')
    cfg = recipe(custom_hooks=[own, ema], param_scheduler=iterations('WarmupCosineLR', T_max=7.5))
    before = copy.deepcopy(cfg)
    result = rescale(cfg, 8, 1.0, 1.0)
    assert (result.config, result.changes) == ({**cfg, 'custom_hooks': [ema]}, [])
    rescale(cfg, 2, 0.25, 0.5)
    assert cfg == before


def test_equal_boundaries_stay_equal_and_no_phase_becomes_empty():
    rng = random.Random(0)
    for _ in range(500):
        length = rng.choice([20, 100, 5000])
        cuts = [0, *sorted(rng.sample(range(1, length), rng.randint(1, 4))), length]
        kinds = [rng.choice(['LinearLR', 'PolyLR']) for _ in cuts[1:]]
        schedulers = [iterations(k, begin=a, end=b) for k, a, b in zip(kinds, cuts, cuts[1:])]
        k = rng.choice([0.25, 0.7, 3, 8, 20])
        result = rescale(
            recipe(train_cfg=dict(max_iters=length), param_scheduler=schedulers), 9, k, 1
        )
        new, new_length = result.config['param_scheduler'], result.config['train_cfg']['max_iters']
        assert [0] + [s['end'] for s in new] == [s['begin'] for s in new] + [new_length]
        for old, phase in zip(schedulers, new):
            shortest = min(old['end'] - old['begin'], 2 if old['type'] == 'LinearLR' else 1)
            assert phase['end'] - phase['begin'] >= shortest
        assert (new_length == round(length / k)) != bool(result.warnings)
        assert new_length == round(length / k) or length / k < 2 * len(new)


@pytest.mark.parametrize(
    ('begin', 'end', 'steps'), [(0, 1, 2), (0, 0.25, 8), (0, 5, 1), (0.5, 1.5, 3)]
)
def test_the_shortest_epoch_leaves_a_converted_warmup_two_steps(begin, end, steps):
    warmup = dict(type='LinearLR', begin=begin, end=end, convert_to_iter_based=True)
    assert shortest_epoch(recipe(param_scheduler=[warmup])) == steps


@pytest.mark.parametrize(
    ('overrides', 'words'),
    [
        (dict(runner_type='FlexibleRunner'), 'FlexibleRunner'),
        (dict(train_cfg=dict(max_iters=9, burn_in=3)), 'burn_in'),
        (dict(train_dataloader=dict(batch_size=[2, 4])), r'batch_size=\[2, 4\]'),
        (dict(optim_wrapper=dict(optimizer=dict(type='Adam'))), 'sets no lr'),
        (dict(param_scheduler=[object()]), 'built scheduler'),
    ],
)
def test_what_cannot_be_rescaled_is_refused_with_the_reason(overrides, words):
    with pytest.raises(AdaptError, match=words):
        at_four(**overrides)


def test_a_checkpoints_config_is_read_without_running_it():
    text = "a = dict(b=[dict(c=-1)], d=dict({'e.f': (1,)}))\nx = open('nothing')"
    assert parse_dumped_config(text) == {'a': {'b': [{'c': -1}], 'd': {'e.f': (1,)}}, 'x': None}


@pytest.mark.parametrize(
    ('part', 'changed'),
    [
        (dict(type='OhemCrossEntropy', min_kept=100), dict(min_kept=200)),
        (dict(type='DropBlock'), dict(warmup_iters=500)),
        (dict(type='BlipRetrieval'), dict(momentum=0.995**4)),
        (dict(type='CAE', base_momentum=0.5), dict(base_momentum=0.0625)),
        (dict(type='EMAHead', momentum=0.5), dict(momentum=0.9375)),
        (dict(type='GHMC', momentum=0.5), dict(momentum=0.0625)),
        (dict(type='GHMR'), {}),
        (
            dict(dynamic_rcnn=dict(update_iter_interval=100)),
            dict(dynamic_rcnn=dict(update_iter_interval=25)),
        ),
    ],
)
def test_parts_of_a_model_where_the_forward_pass_doubles_and_k_is_four(part, changed):
    result = rescale(recipe(model=dict(parts=[part])), 16, 4.0, 2.0)
    assert result.config['model']['parts'] == [{**part, **changed}]
