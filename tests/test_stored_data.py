"""What the first release stored still opens. The fixtures are frozen: never write them again."""

import json
from pathlib import Path

import pytest
import torch
from mmengine import Config

from tests.batch import toys
from tests.recovery import toy

TESTS = Path(__file__).parent
LOOPS = {
    'epochs': dict(),
    'iterations': dict(train_cfg=dict(by_epoch=False, max_iters=12)),
}


@pytest.mark.parametrize('loop', LOOPS)
def test_a_checkpoint_written_at_an_oom_resumes_at_the_batch_that_failed(tmp_path, loop):
    def train(**options):
        sampler = 'DefaultSampler' if loop == 'epochs' else 'InfiniteSampler'
        loader = toy.loader(sampler=sampler)
        return toy.train(tmp_path, toy.Toy(), train_dataloader=loader, **LOOPS[loop], **options)

    whole = train()
    checkpoint = TESTS / f'recovery/fixtures/{loop}_oom_iter_4.pth'
    resumed = train(resume=True, load_from=str(checkpoint))
    assert [step['lr'] for step in resumed.trace.steps] == [
        step['lr'] for step in whole.trace.steps[4:]
    ]
    # The fixture's weights come from one version of torch, and sums differ between versions.
    assert toy.largest_difference(resumed, whole) < 1e-6


def test_the_state_of_the_schedulers_loads(tmp_path):
    schedulers = [
        dict(type='mmadapt.WarmupCosineLR', warmup=24, by_epoch=False),
        dict(type='mmadapt.WarmupExponentialLR', warmup=0, step_size=10, gamma=0.5, by_epoch=False),
    ]
    cfg = toys.iteration_recipe(custom_hooks=[], param_scheduler=schedulers)
    whole = toys.Run(cfg, tmp_path / 'whole')
    checkpoint = torch.load(whole.folder / 'iter_16.pth', weights_only=False)
    stored = (TESTS / 'schedulers/fixtures/scheduler_state_v1.json').read_text()
    torch.save({**checkpoint, 'param_schedulers': json.loads(stored)}, tmp_path / 'old.pth')
    resumed = toys.Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(tmp_path / 'old.pth'))
    assert resumed.trace.lrs == whole.trace.lrs[16:]


@pytest.mark.parametrize('config', ['original', 'adapted', 'adapted with the hook'])
@pytest.mark.parametrize('loop', LOOPS)
def test_a_rescaled_run_resumes_from_either_of_its_configs(tmp_path, loop, config):
    original = toys.epoch_recipe() if loop == 'epochs' else toys.iteration_recipe()
    original = toys.with_hook(original, max_scale=4)
    adapted = Config.fromfile(TESTS / f'batch/fixtures/adapted_config_v1_{loop}.py')
    cfg = {'original': original, 'adapted': adapted}.get(config) or toys.with_hook(adapted)
    whole = toys.Run(original, tmp_path / 'whole')
    checkpoint = TESTS / f'batch/fixtures/record_v1_{loop}.pth'
    resumed = toys.Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(checkpoint))
    assert resumed.trace.sizes == whole.trace.sizes[4:]
    assert resumed.trace.lrs == whole.trace.lrs[4:]
    # Random draws start again on any resume, so the weights are those of a resume today.
    today = whole.folder / ('epoch_1.pth' if loop == 'epochs' else 'iter_4.pth')
    expected = toys.Run(original, tmp_path / 'today', resume=True, load_from=str(today))
    torch.testing.assert_close(resumed.weights(), expected.weights(), rtol=0, atol=1e-5)
