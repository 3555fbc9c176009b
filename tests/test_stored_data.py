"""What the first release stored still opens. The fixtures are frozen: never write them again."""

import json
from pathlib import Path

import pytest
import torch
from mmengine import Config

from mmadapt._core.errors import AdaptError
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
    # Each version of torch draws its own dropout, so the reference resumes the same file: with no
    # hook, from the config that was adapted for it.
    expected = toys.Run(adapted, tmp_path / 'plain', resume=True, load_from=str(checkpoint))
    torch.testing.assert_close(resumed.weights(), expected.weights(), rtol=0, atol=0)
    assert 'Edited' not in resumed.log


def resume_first_release(cfg, tmp_path, checkpoint='batch/fixtures/record_v1_iterations.pth'):
    return toys.Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(TESTS / checkpoint))


def test_an_unmarked_adapted_config_takes_edits_in_its_own_units(tmp_path):
    cfg = Config.fromfile(TESTS / 'batch/fixtures/adapted_config_v1_iterations.py')
    cfg.train_cfg.max_iters = 16
    resumed = resume_first_release(toys.with_hook(cfg), tmp_path)
    assert resumed.trace.sizes == [16] * 12
    assert resumed.trace.lrs == toys.Run(cfg, tmp_path / 'whole').trace.lrs[4:]
    assert resumed.record['version'] == 1


def test_a_config_that_is_half_adapted_is_refused(tmp_path):
    cfg = toys.with_hook(toys.iteration_recipe())
    cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr = 16, 0.06
    with pytest.raises(AdaptError, match='has batch size 16, and had 4'):
        resume_first_release(cfg, tmp_path)


def test_a_stock_run_of_an_unmarked_adapted_config_resumes_from_the_original(tmp_path):
    adapted = Config.fromfile(TESTS / 'batch/fixtures/adapted_config_v1_iterations.py')
    whole = toys.Run(adapted, tmp_path / 'whole')
    cfg = toys.with_hook(toys.iteration_recipe())
    resumed = resume_first_release(cfg, tmp_path, whole.folder / 'iter_4.pth')
    assert (resumed.trace.sizes, resumed.trace.lrs) == ([16] * 8, whole.trace.lrs[4:])
    cfg.train_cfg.max_iters = 64
    with pytest.raises(AdaptError, match='Nothing says which of the two sizes'):
        resume_first_release(cfg, tmp_path, whole.folder / 'iter_4.pth')


@pytest.mark.parametrize(('name', 'validations'), [('window', 3), ('validation', 4)])
def test_an_oom_checkpoint_of_the_first_release_keeps_its_ema_and_validation(
    tmp_path, name, validations
):
    """Both stopped with no seed in the config: at iteration 6, and in the first validation."""

    def train(**options):
        return toy.train(
            tmp_path,
            toy.Toy(),
            hooks=[dict(type='EMAHook', momentum=0.1), trace := toys.Trace()],
            train_dataloader=toy.loader(28),
            optim_wrapper=toy.wrapper(accumulative_counts=2),
            **toy.evaluation('val'),
            **options,
        ), trace.validations

    checkpoint = next((TESTS / f'recovery/fixtures/v1_{name}').glob('oom_iter_*.pth'))
    whole, expected = train(randomness=dict(seed=torch.load(checkpoint)['meta']['seed']))
    resumed, found = train(randomness=dict(seed=None), resume=True, load_from=str(checkpoint))
    assert toy.largest_difference(resumed, whole) < 1e-6
    assert [metrics['toy/error'] for _, metrics in found] == pytest.approx(
        [metrics['toy/error'] for _, metrics in expected[-validations:]], abs=1e-5
    )
