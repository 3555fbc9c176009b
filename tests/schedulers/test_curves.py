"""The two schedulers on a bare optimizer: values, composition, state and bad options."""

import copy
import doctest
import json
import pickle
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmadapt import WarmupCosineLR, WarmupExponentialLR
from mmadapt._cli.lr_trace import trace_lrs
from mmadapt._schedulers import curves

from .harness import COSINE, EXPONENTIAL, RECIPES, advance, build, half_cosine, trace

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
STEPS = 30


def close(values):
    return pytest.approx(values, rel=1e-9, abs=1e-15)


@st.composite
def warmup_schedulers(draw):
    shared = dict(
        warmup=draw(st.sampled_from([0, 1, 2.5, 5])),
        start_factor=draw(st.sampled_from([0, 0, 0.1])),
        begin=draw(st.sampled_from([0, 0, 3, 4.5])),
        end=draw(st.integers(12, STEPS)),
        by_epoch=False,
    )
    cosine = st.fixed_dictionaries(
        dict(
            type=st.just(COSINE),
            T_max=st.sampled_from([None, 6, 40.5]),
            eta_min_ratio=st.sampled_from([0, 0.05]),
        )
    )
    exponential = st.fixed_dictionaries(
        dict(
            type=st.just(EXPONENTIAL),
            step_size=st.sampled_from([0.7, 1, 2.4]),
            gamma=st.floats(0.5, 1),
            staircase=st.booleans(),
        )
    )
    return {**shared, **draw(cosine | exponential)}


@st.composite
def stock_schedulers(draw):
    cfg = draw(
        st.sampled_from(
            [
                dict(type='ConstantLR', factor=0.5),
                dict(type='LinearLR', start_factor=0.1),
                dict(type='ExponentialLR', gamma=0.9),
                dict(type='MultiStepLR', milestones=[0, 1, 4]),
                dict(type='CosineAnnealingLR'),
                dict(type='PolyLR', power=0.9),
            ]
        )
    )
    begin = draw(st.sampled_from([0, 0, 2, 3, 15]))
    return dict(cfg, begin=begin, end=begin + draw(st.integers(2, 15)), by_epoch=False)


mixtures = st.tuples(
    st.lists(warmup_schedulers(), min_size=1, max_size=2), st.lists(stock_schedulers(), max_size=2)
).flatmap(lambda both: st.permutations(both[0] + both[1]))


def test_the_examples_in_the_curves_docstrings():
    result = doctest.testmod(curves)
    assert result.attempted and not result.failed


def test_warmup_starts_at_exactly_zero_and_counts_from_begin():
    cfg = dict(type=EXPONENTIAL, warmup=4, step_size=2, gamma=0.5, begin=2)
    assert trace([cfg], 11) == [1, 1, 0, 0.25, 0.5, 0.75, 1, 1, 0.5, 0.5, 0.25]


def test_smooth_decay_from_a_start_factor_with_fractional_lengths():
    cfg = dict(type=EXPONENTIAL, begin=0.5, warmup=1.5, start_factor=0.4, step_size=2, gamma=0.25)
    assert trace([dict(cfg, staircase=False)], 5) == close([1, 0.6, 1, 0.5, 0.25])


@pytest.mark.parametrize('floor', [0, 0.2])
def test_cosine_stays_on_its_floor_past_t_max(floor):
    lrs = trace([dict(type=COSINE, warmup=2, T_max=2, eta_min_ratio=floor)], 9)
    assert lrs == close([0, 0.5, 1, (1 + floor) / 2] + [floor] * 5)


def test_the_lr_holds_after_end():
    lrs = trace([dict(type=EXPONENTIAL, warmup=0, step_size=1, gamma=0.5, end=3)], 5)
    assert lrs == [1, 0.5, 0.25, 0.25, 0.25]


@pytest.mark.parametrize('epoch_length', [3, 7, 25, 2503])
def test_a_fractional_period_drops_on_the_exact_step(epoch_length):
    scheduler, formula = RECIPES['exponential']
    cfg = dict(
        train_cfg=dict(max_epochs=30),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1)),
        param_scheduler=scheduler,
    )
    lrs = list(trace_lrs(cfg, epoch_length)['lr'])
    # Every fifth boundary, 12 epochs apart, falls on a whole step, where rounding would show.
    steps = [epoch * epoch_length + offset for epoch in (5, 17, 29) for offset in (-1, 0, 1)]
    expected = [float(formula(Fraction(step, epoch_length))) for step in steps]
    assert [lrs[step] for step in steps] == close(expected)


def test_no_drift_after_a_million_steps():
    steps = 1_000_000
    optimizer, (scheduler,) = build([dict(type=COSINE, warmup=1000, T_max=1.5e6)], steps + 1, 0.3)
    for _ in range(steps):
        scheduler.step()
    assert optimizer.param_groups[0]['lr'] == 0.3 * half_cosine(999_000 / 1.5e6)


@seeded
@given(st.integers(2, 80), st.integers(0, 10), st.floats(0, 1), st.integers(0, 20))
def test_agrees_with_stock_cosine_annealing(length, begin, ratio, longer):
    shared = dict(begin=begin, end=begin + length, eta_min_ratio=ratio)
    shared['T_max'] = length + longer if longer else None
    ours = trace([dict(type=COSINE, warmup=0, **shared)], 100)
    assert ours == close(trace([dict(type='CosineAnnealingLR', **shared)], 100))


@seeded
@given(st.integers(1, 20), st.floats(0.1, 1), st.integers(0, 10), st.integers(11, 100))
def test_agrees_with_stock_step_lr(step_size, gamma, begin, end):
    shared = dict(step_size=step_size, gamma=gamma, begin=begin, end=end)
    ours = trace([dict(type=EXPONENTIAL, warmup=0, **shared)], 100)
    assert ours == close(trace([dict(type='StepLR', **shared)], 100))


@settings(seeded, max_examples=200)
@given(mixtures)
def test_schedulers_in_any_order_give_the_product_of_their_curves(cfgs):
    product = torch.tensor([trace([cfg], STEPS) for cfg in cfgs], dtype=torch.float64).prod(0)
    assert trace(cfgs, STEPS) == close(product.tolist())


@pytest.mark.parametrize('order', [1, -1])
def test_a_factor_applied_while_the_lr_is_zero_is_kept(order):
    cfgs = [
        dict(type=EXPONENTIAL, warmup=2, step_size=9),
        dict(type='ConstantLR', factor=0.5, end=4),
    ]
    assert trace(cfgs[::order], 5) == [0, 0.25, 0.5, 1, 1]


def test_a_stock_scheduler_with_a_floor_can_follow_a_cosine_that_reached_zero():
    cfgs = [
        dict(type=COSINE, warmup=0, T_max=1, end=2),
        dict(type='CosineAnnealingLR', begin=2, T_max=2, eta_min=0.5),
    ]
    assert trace(cfgs, 5) == close([1, 0, 0, 0.25, 0.5])


@settings(seeded, max_examples=200)
@given(mixtures, st.sampled_from([0, 0, 3, 5]) | st.integers(0, STEPS - 1), st.booleans())
def test_resuming_at_any_step_gives_the_same_trace(cfgs, stop, restore_optimizer):
    optimizer, schedulers = build(cfgs, STEPS)
    before = advance(optimizer, schedulers, stop)
    saved = pickle.dumps([each.state_dict() for each in [optimizer, *schedulers]])
    assert b'mmadapt' not in saved

    optimizer, schedulers = build(cfgs, STEPS)
    restored = list(zip([optimizer, *schedulers], pickle.loads(saved)))
    for each, state in restored[0 if restore_optimizer else 1 :]:
        each.load_state_dict(state)
    assert before + advance(optimizer, schedulers, STEPS - stop) == trace(cfgs, STEPS)


def test_the_state_is_a_few_plain_values_that_later_releases_must_read():
    stored = '{"step": 2, "last_step": 2, "factor": 0.5, "peak_lrs": [1.0], "lrs": [0.5]}'
    optimizer, schedulers = build([dict(type=COSINE, warmup=4)], 10)
    advance(optimizer, schedulers, 2)
    assert json.dumps(schedulers[0].state_dict()) == stored

    optimizer, schedulers = build([dict(type=COSINE, warmup=4)], 10)
    schedulers[0].load_state_dict(json.loads(stored))
    assert advance(optimizer, schedulers, 3) == [0.5, 0.75, 1]


def test_resuming_with_a_later_end_joins_the_longer_curve_at_the_next_step():
    cfgs = [dict(type=COSINE, warmup=2)]
    optimizer, (short,) = build(cfgs, 6)
    advance(optimizer, [short], 6)
    optimizer, (longer,) = build(cfgs, 20)
    longer.load_state_dict(short.state_dict())
    assert advance(optimizer, [longer], 14)[1:] == trace(cfgs, 20)[7:]


def test_resuming_from_a_foreign_state_names_the_cause():
    _, (ours, stock) = build([dict(type=COSINE), dict(type='StepLR', step_size=2)], 10)
    with pytest.raises(ValueError, match='another kind of scheduler'):
        ours.load_state_dict(stock.state_dict())
    with pytest.raises(ValueError, match='saved with 2 param groups'):
        ours.load_state_dict({**ours.state_dict(), 'lrs': [1.0, 1.0]})


@pytest.mark.parametrize('lr', [0.5, 1.0], ids=['scheduled', 'fresh'])
def test_last_step_continues_the_curve(lr):
    optimizer = torch.optim.SGD([dict(params=[torch.zeros(1)], initial_lr=1.0)], lr=lr)
    scheduler = WarmupExponentialLR(optimizer, warmup=4, step_size=1, gamma=0.5, last_step=2)
    optimizer.step()
    assert advance(optimizer, [scheduler], 3) == [0.75, 1, 0.5]


@pytest.mark.parametrize('kind', ['SGD', 'AdamW', 'RMSprop'])
@pytest.mark.parametrize('foreach', [False, True])
def test_a_step_at_the_start_of_warmup_leaves_the_weights_alone(kind, foreach):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = getattr(torch.optim, kind)([weight], lr=0.1, weight_decay=0.5, foreach=foreach)
    WarmupCosineLR(optimizer, end=10)
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == [1, 1, 1]
    assert copy.deepcopy(optimizer.state_dict())['param_groups'][0]['lr'] == 0


@pytest.mark.parametrize('convert', [False, True])
@pytest.mark.parametrize(
    ('kind', 'option', 'value'),
    [
        (COSINE, 'warmup', -1),
        (COSINE, 'warmup', 10),
        (COSINE, 'warmup', 'soon'),
        (COSINE, 'warmup', True),
        (COSINE, 'T_max', 0),
        (COSINE, 'eta_min_ratio', 1.5),
        (COSINE, 'start_factor', -0.1),
        (COSINE, 'begin', -1),
        (COSINE, 'begin', 10),
        (EXPONENTIAL, 'step_size', 0),
        (EXPONENTIAL, 'step_size', None),
        (EXPONENTIAL, 'step_size', float('nan')),
        (EXPONENTIAL, 'gamma', 0),
        (EXPONENTIAL, 'gamma', 1.01),
        (EXPONENTIAL, 'staircase', 'maybe'),
    ],
)
def test_a_bad_value_is_named(kind, option, value, convert):
    cfg = dict(type=kind, convert_to_iter_based=convert, epoch_length=7)
    if kind == EXPONENTIAL:
        cfg['step_size'] = 2
    with pytest.raises(ValueError, match=f'{option}={value!r}'):
        build([{**cfg, option: value}], 10)


def test_values_as_a_command_line_spells_them():
    typed = dict(type=EXPONENTIAL, warmup='None', step_size='2', gamma='25e-2', staircase='False')
    assert trace([typed], 3) == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ('cfg', 'warning'),
    [
        (dict(end=None), 'neither end nor T_max'),
        (dict(end=1, warmup=0), 'the LR never moves'),
        (dict(end=1, warmup=0, convert_to_iter_based=True, epoch_length=2), 'the run goes on'),
        (dict(end=1, warmup=0, convert_to_iter_based=True, epoch_length=3), None),
        (dict(end=9), None),
    ],
)
def test_a_schedule_that_cannot_span_the_run_says_so(cfg, warning, monkeypatch):
    logged = []
    monkeypatch.setattr('mmadapt._schedulers.base.print_log', lambda text, **_: logged.append(text))
    trace([dict(type=COSINE, **cfg)], 3)
    assert [warning in text for text in logged] == ([True] if warning else [])
