"""The two schedulers when AutoBatchSizeHook changes the batch size from 4."""

import math
from fractions import Fraction

import pytest

import mmadapt.compat  # noqa: F401  (recent torch cannot resume without it)

from .harness import BASE_LR, COSINE, EXPONENTIAL, RECIPES, config, half_cosine, train


def adapted(work_dir, scheduler, size, **overrides):
    hook = dict(type='mmadapt.AutoBatchSizeHook', min_batch_size=size, max_batch_size=size)
    return config(work_dir, scheduler, custom_hooks=[hook], **overrides)


def scaled(shares, size):
    peak = BASE_LR * math.sqrt(size / 4)
    return pytest.approx([peak * share for share in shares], rel=1e-9, abs=0)


@pytest.mark.parametrize('size', [3, 6], ids=['shrunk', 'grown'])
@pytest.mark.parametrize('recipe', RECIPES)
def test_a_recipe_keeps_its_shape_over_the_samples_seen(recipe, size, tmp_path):
    scheduler, formula = RECIPES[recipe]
    loop = dict(by_epoch=True, max_epochs=120)
    lrs = train(adapted(tmp_path, scheduler, size, samples=12, train_cfg=loop)).lrs()
    assert lrs == scaled((formula(Fraction(seen, 12)) for seen in range(0, 120 * 12, size)), size)


@pytest.mark.parametrize('size', [2, 20], ids=['shrunk', 'grown'])
@pytest.mark.parametrize(
    ('scheduler', 'formula'),
    [
        (dict(type=COSINE), lambda t: half_cosine(t / 35)),
        (dict(type=COSINE, T_max=50), lambda t: half_cosine(t / 50)),
        (dict(type=EXPONENTIAL, step_size=10), lambda t: 0.97 ** (t // 10)),
    ],
)
def test_lengths_in_iterations_follow_the_batch_size(scheduler, formula, size, tmp_path):
    loop = dict(by_epoch=False, max_iters=40)
    cfg = adapted(tmp_path, dict(scheduler, by_epoch=False), size, samples=160, train_cfg=loop)
    configured_steps = [seen / 4 for seen in range(0, 160, size)]
    shares = (t / 5 if t < 5 else formula(t - 5) for t in configured_steps)
    assert train(cfg).lrs() == scaled(shares, size)


def test_an_adapted_run_resumes_inside_and_after_warmup(tmp_path):
    cfg = adapted(tmp_path, RECIPES['exponential'][0], 10)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', interval=3)
    whole = train(cfg.copy()).lrs()
    for epoch in (3, 6):
        cfg.update(resume=True, load_from=str(tmp_path / f'epoch_{epoch}.pth'))
        cfg.work_dir = str(tmp_path / str(epoch))
        assert train(cfg.copy()).lrs() == whole[2 * epoch :]


def test_an_adapted_run_resumes_while_the_lr_is_zero(tmp_path):
    schedulers = [
        dict(type='LinearLR', start_factor=0.1, begin=10, end=30, by_epoch=False),
        dict(type=COSINE, begin=10, warmup=10, by_epoch=False),
    ]
    cfg = adapted(tmp_path, schedulers, 8, train_cfg=dict(by_epoch=False, max_iters=40))
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', interval=10, by_epoch=False)
    whole = train(cfg.copy()).lrs()
    cfg.update(resume=True, load_from=str(tmp_path / 'iter_5.pth'))
    assert train(cfg.copy()).lrs() == whole[5:]
