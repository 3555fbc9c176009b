"""``auto`` and ``exact`` in a Runner that a script builds from objects."""

import json
import re
import threading
import uuid
from pathlib import Path

import pytest
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.optim import ExponentialLR, OptimWrapper
from mmengine.runner import Runner
from torch.utils.data import BatchSampler, DataLoader

from mmadapt import AutoBatchSizeHook, StepPlanHook
from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.test_recipe_modes import Net, Points, recipe
from tests.batch.toys import MIB, Run, with_hook

pytestmark = pytest.mark.usefixtures('device')


class ScaledSGD(torch.optim.SGD):
    """Keeps an attribute outside its groups, which torch's own deepcopy drops."""

    def __init__(self, params, extra=1.0):
        super().__init__(params, lr=0.1, momentum=0.9)
        self.extra = extra

    def step(self):
        assert self.extra
        return super().step()


def script(folder, *hooks, loader=None, by_epoch=True, accumulation=1, extra=1.0, **settings):
    torch.manual_seed(0)
    model = Net()
    wrapper = OptimWrapper(ScaledSGD(model.parameters(), extra), accumulative_counts=accumulation)
    defaults = dict(
        train_dataloader=loader or DataLoader(Points(), batch_size=4, shuffle=True),
        param_scheduler=ExponentialLR(wrapper, gamma=0.9, by_epoch=by_epoch),
        train_cfg=dict(by_epoch=True, max_epochs=3),
        randomness=dict(seed=3),
    )
    return Runner(
        model,
        str(folder),
        optim_wrapper=wrapper,
        custom_hooks=[*hooks, toys.Trace()],
        experiment_name=uuid.uuid4().hex,
        **{**defaults, **settings},
    )


def weights(runner):
    return runner.train().state_dict()


def sizes(runner):
    return next(hook for hook in runner.hooks if isinstance(hook, toys.Trace)).sizes


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize('mode', ['auto', 'exact'])
@pytest.mark.parametrize('workers', [0, 1])
def test_a_batch_that_fits_trains_as_without_the_hook(tmp_path, mode, workers):
    def run(name, *hooks):
        loader = DataLoader(Points(), batch_size=4, shuffle=True, num_workers=workers)
        return weights(script(tmp_path / name, *hooks, loader=loader, by_epoch=False))

    assert_equal(run('hook', AutoBatchSizeHook(mode=mode)), run('stock'))
    record = json.loads((tmp_path / 'hook/auto_batch_size.json').read_text())
    assert (record['batch_size'], record['lr_factor'], record['changes']) == (4, 1, [])
    assert not (tmp_path / 'hook/adapted_config.py').exists()


def loader_of(kind):
    data = Points(54)
    if kind == 'dict':
        return dict(toys.loader(4), dataset=data)
    sampler = DefaultSampler(data, seed=3)
    if kind == 'dict of objects':
        return dict(toys.loader(4), dataset=data, sampler=sampler)
    return DataLoader(data, batch_size=4, sampler=sampler)


@pytest.mark.parametrize('kind', ['dict', 'dict of objects', 'object'])
def test_exact_gives_a_script_the_weights_that_it_gives_a_config(tmp_path, kind):
    hook = AutoBatchSizeHook(mode='exact', base_batch_size=16)
    runner = script(tmp_path / 'script', hook, loader=loader_of(kind))
    torch.save(runner.model.state_dict(), tmp_path / 'start.pth')
    schedule = [dict(type='ExponentialLR', gamma=0.9)]
    cfg = recipe(length=54, epochs=3, param_scheduler=schedule, custom_hooks=[])
    config = Run(with_hook(cfg, mode='exact'), tmp_path, load_from=str(tmp_path / 'start.pth'))
    assert_equal(weights(runner), config.runner.model.state_dict())


def test_a_short_last_batch_leaves_no_piece_with_one_sample(tmp_path):
    runner = script(tmp_path, AutoBatchSizeHook(mode='exact', base_batch_size=16))
    runner.train()
    assert sizes(runner) == [16, 16, 16, 2] * 3
    assert runner.iter == runner.max_iters == 12


def test_a_batch_that_does_not_fit_runs_in_pieces_and_the_log_says_how_to_repeat_it(
    tmp_path, device
):
    device.capacity = 200 * MIB

    def build(name, hook):
        loader = DataLoader(Points(), batch_size=16, shuffle=True)
        return script(tmp_path / name, hook, loader=loader, by_epoch=False)

    runner = build('auto', AutoBatchSizeHook(mode='auto'))
    trained = weights(runner)
    log = next(Path(runner.log_dir).glob('*.log')).read_text()
    assert re.search('Each iteration takes 16 samples: . micro-batches of', log)
    call = re.search(r'use (StepPlanHook\(.*\))\.', log)[1]
    assert_equal(weights(build('plan', eval(call, dict(StepPlanHook=StepPlanHook)))), trained)


def test_the_scripts_accumulation_counts_towards_the_base(tmp_path):
    runner = script(tmp_path, AutoBatchSizeHook(mode='auto', base_batch_size=16), accumulation=2)
    runner.train()
    assert max(sizes(runner)) == 8
    assert runner.optim_wrapper._accumulative_counts == 2


@pytest.mark.parametrize('by_epoch', [True, False])
def test_a_resumed_script_ends_as_the_uninterrupted_one(tmp_path, by_epoch):
    def run(name, mode, **settings):
        if not by_epoch:
            data = Points()
            settings.update(
                loader=DataLoader(data, batch_size=4, sampler=InfiniteSampler(data, seed=1)),
                train_cfg=dict(by_epoch=False, max_iters=6),
                default_hooks=dict(
                    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2)
                ),
                log_processor=dict(by_epoch=False),
            )
        hook = AutoBatchSizeHook(**mode)
        return weights(script(tmp_path / name, hook, by_epoch=by_epoch, **settings))

    whole = run('whole', dict(mode='exact', base_batch_size=16))
    checkpoint = tmp_path / 'whole' / ('epoch_1.pth' if by_epoch else 'iter_2.pth')
    resumed = run('resumed', dict(mode='exact'), load_from=str(checkpoint), resume=True)
    assert_equal(resumed, whole)


class OwnBatches(BatchSampler):
    pass


@pytest.mark.parametrize(
    ('settings', 'words'),
    [
        (dict(by_epoch=False), 'ExponentialLR counts iterations.*batch_size=16, and use StepPlan'),
        (
            dict(auto_scale_lr=dict(enable=True, base_batch_size=16), param_scheduler=None),
            'auto_scale_lr has fitted the LR',
        ),
        (
            dict(loader=DataLoader(Points(), batch_sampler=OwnBatches(range(50), 4, False))),
            'OwnBatches is a built object',
        ),
        (dict(loader=DataLoader(Points(), batch_size=None)), 'how many samples a batch has'),
        (dict(extra=threading.Lock()), 'ScaledSGD cannot be copied'),
    ],
)
def test_what_was_built_for_another_batch_is_refused(tmp_path, settings, words):
    runner = script(tmp_path, AutoBatchSizeHook(mode='exact', base_batch_size=16), **settings)
    with pytest.raises(AdaptError, match=words):
        runner.train()
    assert runner.iter == 0
