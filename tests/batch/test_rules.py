"""Settings that users declare, those that nobody has, and what k is. Memory is simulated."""

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import DefaultOptimWrapperConstructor, StepLR
from torch import nn

from mmadapt import AutoBatchSizeHook
from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.test_hook import check_same_as_adapted
from tests.batch.toys import Run, assert_same_run, epoch_recipe, iteration_recipe, with_hook

pytestmark = pytest.mark.usefixtures('device', 'untimed')
HERE = __name__
BUILT = []


def spec(name, **settings):
    return dict(type=f'{HERE}.{name}', **settings)


def hooks_of(run, kind):
    return [hook for hook in run.runner.hooks if isinstance(hook, kind)]


def warnings_of(run, words):
    return [line for line in run.log.splitlines() if 'WARNING' in line and words in line]


class Freeze(Hook):
    """Its argument's name gives no hint, and it changes the weights when it fires."""

    def __init__(self, start=24):
        self.start, self.fired = start, None

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.start:
            self.fired = runner.iter
            runner.model.head.requires_grad_(False)


class DeclaredFreeze(Freeze):
    batch_size_rules = dict(start='iterations')


@pytest.mark.parametrize(
    ('hook', 'rules', 'fired'),
    [
        (spec('DeclaredFreeze'), None, 6),
        (spec('DeclaredFreeze', start=40), None, 10),
        (spec('Freeze', start=40), {f'{HERE}.Freeze': dict(start=' Iterations')}, 10),
        (spec('DeclaredFreeze', start=8), dict(DeclaredFreeze=dict(start='unchanged')), 8),
    ],
    ids=['default', 'argument', 'option', 'the option wins'],
)
def test_a_declared_count_is_rescaled(tmp_path, hook, rules, fired):
    cfg = iteration_recipe(custom_hooks=[hook])
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4, rules=rules)
    assert hooks_of(run, Freeze)[0].fired == fired
    assert not warnings_of(run, 'Freeze')


class Steps(StepLR):
    pass


class FlooredSteps(StepLR):
    batch_size_rules = dict(floor='lr', drops='iterations')

    def __init__(self, *args, floor=0.01, drops=(), **kwargs):
        self.floor, self.drops = floor, drops
        super().__init__(*args, **kwargs)

    def _get_value(self):
        drop = self.last_step in self.drops
        return [self.floor if drop else group['lr'] for group in self.optimizer.param_groups]


class Constructor(DefaultOptimWrapperConstructor):
    pass


class Annealed(toys.Net):
    def __init__(self, anneal_iters=9):
        super().__init__()


class Tracking(toys.Net):
    batch_size_rules = dict(rate='ema_momentum', keep='decay', hardest='per_batch')

    def __init__(self, rate=0.5, keep=0.5, hardest=3):
        super().__init__()
        self.register_buffer('rate', torch.tensor(rate))
        self.keep, self.hardest = keep, hardest


def unknown_parts():
    cfg = iteration_recipe(model=spec('Annealed'), custom_hooks=[spec('Freeze')])
    cfg.param_scheduler = [spec('Steps', step_size=8, by_epoch=False)]
    cfg.optim_wrapper.constructor = f'{HERE}.Constructor'
    return cfg


def test_one_warning_lists_all_that_has_no_rule_and_shows_how_to_declare_it(tmp_path):
    run = Run(with_hook(unknown_parts(), max_scale=4, rules=dict(Frieze={})), tmp_path)
    (warning,) = warnings_of(run, 'no rule')
    for words in (
        'the hook Freeze',
        'the hook Trace',  # registered by hand
        'the scheduler Steps',
        'the optimizer constructor Constructor',
        'the module Annealed (anneal_iters)',
        'batch_size_rules = dict(',
    ):
        assert words in warning
    assert 'LoggerHook' not in warning and warnings_of(run, 'rules= names Frieze')


@pytest.mark.parametrize('options', [dict(mode='safe'), dict(mode='exact', base_batch_size=16)])
def test_there_is_no_warning_when_nothing_is_rescaled(tmp_path, options):
    assert not warnings_of(Run(with_hook(unknown_parts(), **options), tmp_path), 'no rule')


def test_schedulers_and_modules_declare_too(tmp_path):
    scheduler = spec('FlooredSteps', step_size=8, drops=[24], by_epoch=False)
    cfg = iteration_recipe(model=spec('Tracking'), param_scheduler=[scheduler])
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    model = run.runner.model
    assert (model.rate, model.keep, model.hardest) == (0.9375, 0.0625, 12)
    assert [lrs['base_lr'][0] for lrs in run.trace.lrs] == [0.06] * 6 + [0.02] * 6


def test_a_per_batch_setting_follows_the_forward_pass_and_not_k(tmp_path):
    cfg = iteration_recipe(model=spec('Tracking'))
    safe = Run(with_hook(cfg, mode='safe', base_batch_size=8), tmp_path / 'safe')
    assert (safe.record['scale'], safe.runner.model.hardest) == (0.5, 3)
    auto = Run(with_hook(cfg, mode='auto', base_batch_size=16), tmp_path / 'auto')
    assert (auto.record['plan']['piece_size'], auto.runner.model.hardest) == (4, 3)


class Sized(Hook):
    def __init__(self, batch_size):
        BUILT.append(self)
        self.batch_size, self.steps = batch_size, 0

    def after_train_iter(self, *args, **kwargs):
        self.steps += 1

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['meta']['steps'] = self.steps

    def after_load_checkpoint(self, runner, checkpoint):
        self.steps = checkpoint['meta']['steps']


@pytest.mark.parametrize('priority', ['NORMAL', 'HIGH'])
def test_the_right_one_of_two_hooks_changes_and_neither_is_constructed_again(tmp_path, priority):
    BUILT.clear()
    hooks = [spec('Sized', batch_size=100), spec('Sized', batch_size=4, priority=priority)]
    Run(with_hook(epoch_recipe(custom_hooks=hooks), max_scale=4), tmp_path)
    assert [hook.batch_size for hook in BUILT] == [100, 16]


class Countdown(Hook):
    """All its settings live in its saved state, and one of them changes as the run goes."""

    batch_size_rules = dict(left='iterations', period='iterations', half='iterations')

    def __init__(self, left, period=16):
        self.left, self.period, self.half = left, period, period // 2

    def after_train_iter(self, *args, **kwargs):
        self.left -= 1

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['meta']['countdown'] = dict(vars(self))

    def after_load_checkpoint(self, runner, checkpoint):
        vars(self).update(checkpoint['meta']['countdown'])


class PartlySaved(Countdown):
    def after_load_checkpoint(self, runner, checkpoint):
        self.left = checkpoint['meta']['countdown']['left']


@pytest.mark.parametrize('name', ['Countdown', 'PartlySaved'])
def test_settings_in_a_checkpoints_state_are_rescaled_once_and_state_is_kept(tmp_path, name):
    hooks = [spec('Sized', batch_size=4), spec(name, left=80)]
    cfg = with_hook(epoch_recipe(model=spec('Tracking'), custom_hooks=hooks), max_scale=4)
    whole = Run(cfg, tmp_path / 'whole')
    rest = Run(cfg, tmp_path / 'rest', resume=True, load_from=str(whole.folder / 'epoch_2.pth'))
    for run in (whole, rest):
        (sized,), (countdown,) = hooks_of(run, Sized), hooks_of(run, Countdown)
        assert vars(sized) == dict(batch_size=16, steps=12)
        assert vars(countdown) == dict(left=8, period=4, half=2)
        assert (run.runner.model.rate, run.runner.model.keep) == (0.9375, 0.0625)


class Derives(Hook):
    def __init__(self, batch_size):
        self.per_pair = 2 * batch_size


def test_an_argument_that_is_kept_under_another_name_needs_a_rule_for_that(tmp_path):
    cfg = epoch_recipe(custom_hooks=[spec('Derives', batch_size=4)])
    with pytest.raises(AdaptError, match=r'Derives\.batch_size must change.*no attribute'):
        Run(with_hook(cfg, max_scale=2), tmp_path / 'refused')
    rules = dict(Derives=dict(per_pair='per_batch'))
    run = Run(with_hook(cfg, max_scale=2, rules=rules), tmp_path / 'told')
    assert hooks_of(run, Derives)[0].per_pair == 16


def test_a_rule_for_a_setting_that_does_not_exist_is_refused(tmp_path):
    cfg = epoch_recipe(custom_hooks=[spec('Freeze')])
    with pytest.raises(AdaptError, match=r'Freeze\.strat has a rule, but is neither'):
        Run(with_hook(cfg, rules=dict(Freeze=dict(strat='iterations'))), tmp_path)


@pytest.mark.parametrize(
    ('rules', 'words'),
    [
        ('Freeze', 'must be a dict by class name'),
        (dict(Freeze='iterations'), 'rules.Freeze=.* must be a dict'),
        (dict(Freeze=dict(start='iteration')), "rules.Freeze.start=.*Did you mean 'iterations'"),
    ],
)
def test_bad_rules_are_named(rules, words):
    with pytest.raises(AdaptError, match=words):
        AutoBatchSizeHook(rules=rules)


class Summing(toys.Net):
    """A linear model, with the same loss for the same samples."""

    def __init__(self, power=1):
        super().__init__()
        self.power, self.body = power, nn.Sequential(nn.Flatten(), nn.Linear(48, 4))

    def forward(self, inputs, labels, mode='tensor'):
        if mode != 'loss':
            return [dict(score=0.0) for _ in inputs]
        loss = nn.functional.cross_entropy(self.body(inputs), labels)
        return dict(loss=loss * len(inputs) ** self.power)


@pytest.mark.parametrize(
    ('power', 'options', 'factor', 'warning'),
    [
        (1, dict(max_scale=4), 1, 'The loss is a sum'),
        (1, dict(mode='safe', max_batch_size=2, lr_scaling='linear'), 1, 'The loss is a sum'),
        # One rank sums what four would average.
        (1, dict(base_batch_size=16, max_scale=1), 0.25, 'The loss is a sum'),
        (1, dict(mode='safe', base_batch_size=16), 0.5, None),
        (0.5, dict(max_scale=4), 2, 'did not measure as a mean'),
        (0, dict(max_scale=4), 2, None),
    ],
)
def test_a_summed_loss_does_not_get_a_scaled_lr_on_top(tmp_path, power, options, factor, warning):
    cfg = epoch_recipe(model=spec('Summing', power=power), param_scheduler=None, custom_hooks=[])
    run = Run(with_hook(cfg, **options), tmp_path / 'hook')
    cfg.train_dataloader.batch_size = run.record['batch_size']
    cfg.optim_wrapper.optimizer.lr *= factor
    assert_same_run(run, Run(cfg, tmp_path / 'by hand'))
    assert [warning in line for line in warnings_of(run, 'The loss')] == [True] * bool(warning)


class YOLOv5OptimizerConstructor(DefaultOptimWrapperConstructor):
    """Stands in for mmyolo's, whose weight decay follows ``batch_size_per_gpu``."""

    def __call__(self, model):
        self.optimizer_cfg['weight_decay'] = 1e-3 * self.optimizer_cfg.pop('batch_size_per_gpu')
        return super().__call__(model)


class YOLOv5ParamSchedulerHook(Hook):
    """Stands in for mmyolo's, which notes the base LRs before AutoBatchSizeHook runs."""

    priority = 9

    def __init__(self, warmup_bias_lr=0.1, warmup_mim_iter=1000):
        self.warmup_bias_lr, self.warmup_mim_iter = warmup_bias_lr, warmup_mim_iter

    def before_train(self, runner):
        self.base = [g.setdefault('initial_lr', g['lr']) for g in runner.optim_wrapper.param_groups]

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group, base in zip(runner.optim_wrapper.param_groups, self.base):
            group['lr'] = np.interp(
                runner.iter, [0, self.warmup_mim_iter], [self.warmup_bias_lr, base]
            )


def test_yolov5s_constructor_and_hook_follow(tmp_path):
    hook = spec('YOLOv5ParamSchedulerHook', warmup_mim_iter=16)
    cfg = epoch_recipe(param_scheduler=None, custom_hooks=[hook])
    cfg.optim_wrapper.constructor = f'{HERE}.YOLOv5OptimizerConstructor'
    cfg.optim_wrapper.optimizer.batch_size_per_gpu = 4
    run = check_same_as_adapted(cfg, tmp_path, max_scale=4)
    assert run.runner.optim_wrapper.param_groups[0]['weight_decay'] == 0.016
    lrs = [lrs['lr'][0] for lrs in run.trace.lrs]
    assert lrs[:6] == pytest.approx([0.2, 0.165, 0.13, 0.095, 0.06, 0.06])


@pytest.mark.parametrize(('size', 'accumulation'), [(8, 1), (2, 4), (4, 8)])
def test_accumulation_that_the_user_added_does_not_shorten_the_run(tmp_path, size, accumulation):
    cfg = iteration_recipe(param_scheduler=None, default_hooks=dict(checkpoint=None))
    cfg.train_cfg.max_iters = 8
    cfg.train_dataloader.batch_size = size
    cfg.optim_wrapper.accumulative_counts = accumulation
    run = check_same_as_adapted(cfg, tmp_path, mode='safe', base_batch_size=32)
    assert sum(run.trace.sizes) == 8 * 32
    assert run.trace.lrs[0]['base_lr'][0] == pytest.approx(0.03 * (size * accumulation / 32) ** 0.5)


@pytest.mark.parametrize(
    ('length', 'size', 'sampler'),
    [(10, 32, 'DefaultSampler'), (3, 64, 'DefaultSampler'), (1, 4, 'InfiniteSampler')],
)
def test_a_data_set_smaller_than_the_batch_trains_as_configured(tmp_path, length, size, sampler):
    recipe = epoch_recipe if sampler == 'DefaultSampler' else iteration_recipe
    cfg = recipe(train_dataloader=toys.loader(size, length, sampler))
    cfg.model.pooled_norm = True
    assert_same_run(Run(with_hook(cfg), tmp_path / 'hook'), Run(cfg, tmp_path / 'stock'))


def test_k_is_taken_from_the_batch_that_a_small_data_set_really_has(tmp_path):
    cfg = epoch_recipe(train_dataloader=toys.loader(32, 10))
    assert Run(with_hook(cfg, max_batch_size=5), tmp_path).record['scale'] == 0.5
