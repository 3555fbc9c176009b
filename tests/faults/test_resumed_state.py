"""A run that is killed gets back the state of its ranks and of other hooks."""

import signal

import pytest
import torch
from mmengine import Config
from mmengine.registry import DATASETS

from tests.faults import jobs
from tests.faults.jobs import HOOK, At, Job, Samples, assert_same_weights, loader, send

KILL, TERM = send(signal.SIGKILL), send(signal.SIGTERM)


def test_a_killed_rank_costs_the_steps_since_the_last_checkpoint(tmp_path):
    """That one is inside an accumulation window, and the ranks' buffers are averaged later."""

    def run(folder, *hooks):
        randomness = dict(seed=0, diff_rank_seed=True)
        data = loader()
        data['sampler'].update(seed=1)
        options = dict(ranks=2, accumulation=2, randomness=randomness, train_dataloader=data)
        norm = dict(type='SyncBuffersHook')
        return Job(folder, norm, *hooks, checkpoint=dict(by_epoch=False, interval=5), **options)

    assert run(tmp_path, HOOK, At(7, KILL, rank=1)).codes == [1, -9]
    second = run(tmp_path, HOOK)
    assert second.steps == [5, 6, 7, 8]
    assert_same_weights(second, run(tmp_path / 'whole'))


def test_large_gradients_are_kept_as_their_mean(tmp_path, monkeypatch):
    monkeypatch.setattr('mmadapt._resume.ranks._MOST_GRADIENT_BYTES', 0)
    options = dict(ranks=2, accumulation=2)
    Job(tmp_path, HOOK, At(4, KILL, rank=1), **options)
    resumed, whole = Job(tmp_path, HOOK, **options), Job(tmp_path / 'whole', **options)
    torch.testing.assert_close(resumed.weights, whole.weights)


@pytest.mark.parametrize('save_best', [None, 'toy/error'])
def test_early_stopping_keeps_its_count(tmp_path, save_best):
    def run(*hooks):
        stop = dict(type='EarlyStoppingHook', monitor='toy/error', rule='less', min_delta=9)
        options = dict(checkpoint=dict(save_best=save_best, rule='less'))
        options.update(train_cfg=dict(by_epoch=True, max_epochs=9))
        return Job(tmp_path, HOOK, dict(stop, patience=2), *hooks, **options)

    run(At(13, KILL))
    assert run().steps == list(range(12, 18))
    assert run().steps == []


class Switchable(Samples):
    def __init__(self, pipeline=1):
        super().__init__(on_read=lambda _: self.factor)
        self.factor = pipeline

    def update_skip_type_keys(self, _):
        self.factor = 2


class Headed(jobs.Net):
    def __init__(self):
        super().__init__()
        self.bbox_head = torch.nn.Identity()

    def parse_losses(self, losses):
        is_switched = {'use_l1', 'use_bbox_aux'} & set(vars(self.bbox_head))
        return super().parse_losses(dict(loss=losses['loss_fit'] * (2 if is_switched else 1)))


@pytest.mark.parametrize('toolbox', ['mmdet', 'mmyolo'])
def test_yoloxs_own_mode_switches(tmp_path, toolbox):
    hooks = pytest.importorskip(f'{toolbox}.engine.hooks', exc_type=(ImportError, AssertionError))

    def build(folder, **options):
        DATASETS.register_module(module=Switchable)
        workers = dict(num_workers=1, persistent_workers=True)
        data = loader(dict(type='Switchable', pipeline=1), **workers)
        return jobs.make_runner(
            folder,
            model=Headed,
            train_dataloader=data,
            cfg=Config(dict(train_dataloader=data)),
            **options,
        )

    def run(folder, *more):
        own = dict(new_train_pipeline=2) if toolbox == 'mmyolo' else {}
        return Job(folder, hooks.YOLOXModeSwitchHook(1, **own), *more, build=build)

    whole = run(tmp_path / 'whole')
    for stop in (At(7, KILL), At(8, TERM), At(13, KILL)):
        assert run(tmp_path, HOOK, stop).codes[0] in (-9, 143)
    assert_same_weights(run(tmp_path, HOOK), whole)


def test_an_lr_that_a_hook_has_set_inside_the_epoch_stays(tmp_path):
    """As YOLOv5's warmup leaves it."""

    def set_lr(runner):
        runner.optim_wrapper.param_groups[0]['lr'] = 0.01

    first = Job(tmp_path, HOOK, At(7, set_lr), At(9, TERM))
    assert first.codes == [143]
    assert_same_weights(Job(tmp_path, HOOK), Job(tmp_path / 'whole', At(7, set_lr)))
