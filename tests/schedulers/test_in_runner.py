"""The two schedulers in real Runners."""

from fractions import Fraction

import pytest

import mmadapt.compat  # noqa: F401  (recent torch cannot resume without it)
from mmadapt._cli.lr_trace import trace_lrs

from . import harness
from .harness import BASE_LR, COSINE, EXPONENTIAL, RECIPES, config, half_cosine, train

WARMUP_FROM_ZERO_ACROSS_STOCK = [
    dict(type=COSINE, warmup=2),
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=4),
]


def close(values):
    return pytest.approx([float(value) for value in values], rel=1e-9, abs=0)


@pytest.mark.parametrize('recipe', RECIPES)
def test_a_recipe_matches_its_formula_at_every_step(recipe, tmp_path):
    scheduler, formula = RECIPES[recipe]
    cfg = config(tmp_path, scheduler, samples=12, train_cfg=dict(by_epoch=True, max_epochs=120))
    assert train(cfg).lrs() == close(BASE_LR * formula(Fraction(step, 3)) for step in range(360))


@pytest.mark.parametrize(
    ('loop', 'options'),
    [
        (dict(by_epoch=True, max_epochs=8), dict(warmup=2, convert_to_iter_based=True)),
        (dict(by_epoch=True, max_epochs=8), dict(warmup=10, by_epoch=False)),
        (dict(by_epoch=False, max_iters=40), dict(warmup=10, by_epoch=False)),
    ],
)
def test_a_cosine_with_no_end_spans_the_whole_run(loop, options, tmp_path):
    lrs = train(config(tmp_path, dict(type=COSINE, **options), train_cfg=loop)).lrs()
    shares = [t / 10 if t < 10 else half_cosine((t - 10) / 30) for t in range(40)]
    assert lrs == close(BASE_LR * share for share in shares)


@pytest.mark.parametrize('options', [{}, dict(convert_to_iter_based=True), dict(warmup=0.5)])
def test_epochs_in_an_iteration_based_loop_get_an_error_with_the_remedy(options):
    cfg = config('', dict(type=COSINE, **options), train_cfg=dict(by_epoch=False, max_iters=40))
    with pytest.raises(ValueError, match='set by_epoch=False'):
        trace_lrs(cfg, 5)


def test_each_param_group_keeps_its_own_base_lr(tmp_path):
    cfg = config(tmp_path, dict(type=EXPONENTIAL, warmup=2, step_size=3, gamma=0.5))
    multipliers = {'body.weight': 0.1, 'body.bias': 0, 'head': 10}
    cfg.optim_wrapper.paramwise_cfg = dict(
        custom_keys={key: dict(lr_mult=value) for key, value in multipliers.items()}
    )
    record = train(cfg)
    shares = [share for share in (0, 0.5, 1, 1, 1, 0.5, 0.5, 0.5) for _ in range(5)]
    for group, multiplier in enumerate(multipliers.values()):
        assert record.lrs(group=group) == close(BASE_LR * multiplier * share for share in shares)
    assert record.lrs('base_lr') == close(BASE_LR * share for share in shares)


def test_several_optimizers_follow_their_own_schedules_as_traced(tmp_path):
    cfg = config(
        tmp_path,
        dict(
            body=dict(type=EXPONENTIAL, warmup=2, step_size=1, gamma=0.5), head=[dict(type=COSINE)]
        ),
        samples=4,
        model=dict(type=f'{harness.__name__}.TwoOptimizerModel'),
        optim_wrapper=dict(
            constructor=f'{harness.__name__}.OneOptimizerPerLayer',
            body=dict(optimizer=dict(type='SGD', lr=0.4)),
            head=dict(optimizer=dict(type='SGD', lr=0.5)),
        ),
    )
    record = train(cfg)
    assert record.lrs('body.lr') == close([0, 0.2, 0.4, 0.2, 0.1, 0.05, 0.025, 0.0125])
    assert record.lrs('head.lr') == close([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.375, 0.125])
    for name, lrs in trace_lrs(cfg, 1).items():
        assert list(lrs) == record.lrs(f'{name}.lr')


@pytest.mark.parametrize(
    ('loop', 'scheduler', 'checkpoint', 'saved'),
    [
        (
            dict(by_epoch=True, max_epochs=8),
            dict(type=EXPONENTIAL, step_size=0.7, convert_to_iter_based=True),
            dict(interval=3),
            {'epoch_3': 15, 'epoch_6': 30},
        ),
        (
            dict(by_epoch=False, max_iters=40),
            [
                dict(type=COSINE, begin=10, warmup=15, by_epoch=False),
                dict(type='ConstantLR', factor=0.5, begin=10, end=35, by_epoch=False),
            ],
            dict(interval=10, by_epoch=False),
            # At iteration 10 the LR is 0, and the stock factor has to survive the checkpoint.
            {'iter_10': 10, 'iter_20': 20, 'iter_30': 30},
        ),
    ],
    ids=['epochs', 'iterations'],
)
def test_resuming_inside_and_after_warmup_gives_the_same_trace(
    loop, scheduler, checkpoint, saved, tmp_path
):
    cfg = config(tmp_path, scheduler, train_cfg=loop)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', **checkpoint)
    cfg.optim_wrapper.paramwise_cfg = dict(bias_lr_mult=2)
    whole = train(cfg.copy()).rows
    for name, step in saved.items():
        cfg.update(resume=True, load_from=str(tmp_path / f'{name}.pth'))
        cfg.work_dir = str(tmp_path / name)
        assert train(cfg.copy()).rows == whole[step:]


def test_the_trace_equals_a_real_run_with_stock_schedulers_and_auto_scaling(tmp_path):
    schedulers = [
        *WARMUP_FROM_ZERO_ACROSS_STOCK,
        dict(type='MultiStepLR', milestones=[3.4], convert_to_iter_based=True),
        dict(type='CosineAnnealingMomentum', eta_min=0.5),
    ]
    cfg = config(
        tmp_path,
        schedulers,
        optim_wrapper=dict(optimizer=dict(type='AdamW')),
        auto_scale_lr=dict(enable=True, base_batch_size=16),
    )
    cfg.default_hooks.logger = dict(type='LoggerHook', interval=1)
    traced = list(trace_lrs(cfg.to_dict(), 5)['lr'])
    assert traced[:6] == close([0] * 5 + [1e-3 / 4 / 2])
    assert traced == train(cfg).lrs()
