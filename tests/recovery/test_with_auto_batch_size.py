"""Both hooks in one run of a real config. The smaller device is simulated."""

import json

import pytest
import torch

from mmadapt._recovery.errors import OOMRecoveryError
from tests.recovery.examples import Squeeze, build, example
from tests.recovery.toy import largest_difference

RECOVER = dict(type='mmadapt.OOMRecoveryHook', remedy='split')
ADAPT = dict(type='mmadapt.AutoBatchSizeHook', max_scale=3)

pytestmark = pytest.mark.usefixtures('in_data_folder')


def run(work_dir, hooks, squeeze, **settings):
    """Batch 4 becomes 12, so an epoch of 60 images takes 5 iterations."""
    cfg = example('mmpretrain', work_dir, batch_size=4)
    cfg.train_dataloader.sampler = dict(type='DefaultSampler')
    del cfg.train_dataloader.dataset.pipeline[1]  # a resumed run draws other random crops
    cfg.train_cfg = dict(by_epoch=True, max_epochs=2)
    cfg.update(
        custom_hooks=hooks,
        param_scheduler=[dict(type='LinearLR', start_factor=0.1, end=24, by_epoch=False)],
        log_processor=dict(by_epoch=True),
        **settings,
    )
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', interval=1)
    runner = build(cfg, squeeze)
    runner.train()
    return runner


@pytest.fixture(scope='module')
def adapted(tmp_path_factory, demo_root):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(demo_root)
        runner = run(tmp_path_factory.mktemp('adapted'), [ADAPT], Squeeze())
    assert runner.max_iters == 10
    return runner


def assert_ends_like(runner, adapted):
    assert largest_difference(runner, adapted) < 1e-5
    schedule = [(step['iter'], step['lr']) for step in runner.trace.steps]
    assert schedule == [(s['iter'], s['lr']) for s in adapted.trace.steps][-len(schedule) :]


@pytest.mark.parametrize('hooks', [[ADAPT, RECOVER], [dict(RECOVER, priority='HIGHEST'), ADAPT]])
def test_recovery_changes_nothing_in_an_adapted_run(tmp_path, adapted, hooks):
    assert largest_difference(run(tmp_path, hooks, Squeeze()), adapted) == 0


def test_recovery_does_not_hide_a_failure_from_the_probe(tmp_path):
    runner = run(tmp_path, [RECOVER, ADAPT], Squeeze(fits=8))
    assert 4 <= json.loads((tmp_path / 'auto_batch_size.json').read_text())['batch_size'] <= 8
    assert runner.trace.said('recovered from 0')


def test_an_adapted_run_resumes_on_a_smaller_device(tmp_path, adapted):
    checkpoint = f'{adapted.work_dir}/epoch_1.pth'
    runner = run(tmp_path, [ADAPT, RECOVER], Squeeze(fits=5), resume=True, load_from=checkpoint)
    assert runner.trace.said('iteration 6 (epoch 2, batch 1): going on in micro-batches of 3.')
    assert_ends_like(runner, adapted)


def test_the_emergency_checkpoint_keeps_the_decision(tmp_path, adapted):
    squeeze = Squeeze(too_large=lambda samples: squeeze.iteration == 7)
    with pytest.raises(OOMRecoveryError, match='iteration 8'):
        run(tmp_path, [ADAPT, RECOVER], squeeze)
    assert torch.load(tmp_path / 'oom_iter_7.pth')['meta']['mmadapt']['batch_size'] == 12
    resumed = run(tmp_path, [ADAPT, RECOVER], Squeeze(), resume=True)
    assert len(resumed.trace.steps) == 3
    assert_ends_like(resumed, adapted)
