"""Non-finite values never reach a checkpoint."""

import math

import pytest
import torch
from mmengine.optim import OptimWrapper

from tests.faults import jobs
from tests.faults.jobs import HOOK, At, Job, Samples, assert_same_weights, loader, once

ONE_KEPT = dict(checkpoint=dict(max_keep_ckpts=1))


def poisoned(folder):
    """Sample 5 is NaN in the second epoch."""
    folder.mkdir(exist_ok=True)
    return dict(train_dataloader=loader(Samples(on_read=once(folder, lambda: math.nan, 5, 1))))


def is_finite(job):
    return all(value.isfinite().all() for state in job.weights for value in state.values())


def test_stop_names_the_iteration_the_term_and_the_files(tmp_path, whole):
    job = Job(tmp_path, HOOK, **poisoned(tmp_path), **ONE_KEPT)
    assert (job.codes, job.checkpoints) == ([1], ['epoch_1.pth'])
    assert f'loss_fit is nan at iteration {len(job.steps) + 1}.' in job.log
    assert 'images/5.jpg' in job.log
    assert_same_weights(Job(tmp_path, HOOK), whole)


def test_a_bad_gradient_under_a_finite_loss_does_not_reach_the_checkpoint(tmp_path):
    def spoil(runner):
        runner.model.layers[0].weight.register_hook(lambda gradient: gradient * math.inf)

    job = Job(tmp_path, HOOK, At(11, spoil), **ONE_KEPT)
    assert (job.codes, job.checkpoints) == ([1], ['epoch_1.pth'])
    assert 'layers.0.weight is not finite' in job.log


@pytest.mark.parametrize(('ranks', 'accumulation'), [(1, 1), (2, 3)])
@pytest.mark.parametrize('action', ['skip', 'rollback'])
def test_the_run_goes_on(tmp_path, action, ranks, accumulation):
    options = dict(poisoned(tmp_path), ranks=ranks, accumulation=accumulation)
    job = Job(tmp_path, dict(HOOK, on_nan=action), **options)
    assert is_finite(job) and job.steps == list(range(18 // ranks))
    assert ('update is dropped' if action == 'skip' else 'go back to') in job.log


@pytest.mark.parametrize('action', ['skip', 'rollback'])
def test_the_weights_after_the_bad_step(tmp_path, action):
    """Those of the step before, or of the checkpoint. The LR stays on its schedule."""

    def spoil(runner):
        runner.model.layers[0].register_forward_hook(
            lambda _, __, output: output * math.nan if runner.iter == 8 else output
        )

    def note(runner):
        state = runner.model.state_dict(), runner.optim_wrapper.optimizer.state_dict()['state']
        torch.save(state, tmp_path / f'{runner.iter}.state')
        assert runner.optim_wrapper.get_lr()['lr'][0] == pytest.approx(0.05 * 0.95**runner.iter)

    hooks = [At(8, spoil), *(At(iteration, note) for iteration in (6, 8, 9))]
    assert is_finite(Job(tmp_path, dict(HOOK, on_nan=action), *hooks))
    names = ('9.state', '8.state' if action == 'skip' else '6.state')
    torch.testing.assert_close(*(torch.load(tmp_path / name) for name in names), rtol=0, atol=0)


@pytest.mark.parametrize('action', ['skip', 'rollback'])
def test_a_healthy_run_keeps_its_bits(tmp_path, whole, action):
    assert_same_weights(Job(tmp_path, dict(HOOK, on_nan=action)), whole)


@pytest.mark.parametrize(
    ('action', 'iteration', 'words'),
    [
        ('rollback', 2, 'no checkpoint with an optimizer'),
        ('rollback', 7, 'rolled back 3 times'),
        ('skip', 0, '100 in a row'),
    ],
)
def test_it_gives_up(tmp_path, action, iteration, words):
    def spoil(runner):
        runner.train_dataloader.dataset.values.fill_(math.nan)

    data = loader(Samples(420 if action == 'skip' else 24))
    job = Job(tmp_path, dict(HOOK, on_nan=action), At(iteration, spoil), train_dataloader=data)
    assert job.codes == [1] and words in job.log


def test_ignore_checks_nothing(tmp_path):
    assert not is_finite(Job(tmp_path, dict(HOOK, on_nan='ignore'), **poisoned(tmp_path)))


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='needs a scaler on the CPU')
def test_a_step_that_a_scaler_skips_and_an_infinite_mask_are_no_faults(tmp_path):
    class Scaled(OptimWrapper):
        """AmpOptimWrapper refuses a CPU."""

        loss_scaler = torch.amp.GradScaler('cpu')

        def backward(self, loss):
            super().backward(self.loss_scaler.scale(loss))

        def step(self):
            self.loss_scaler.step(self.optimizer)
            self.loss_scaler.update()

    class Overflows(jobs.Net):
        calls = 0

        def __init__(self):
            super().__init__()
            self.register_buffer('mask', torch.tensor([-math.inf]))

        def parse_losses(self, losses):
            self.calls += 1
            factor = math.inf if self.calls % 5 == 0 else 1
            return super().parse_losses({name: loss * factor for name, loss in losses.items()})

    wrapper = dict(type=Scaled, optimizer=dict(type='SGD', lr=0.05))
    job = Job(tmp_path, HOOK, model=Overflows, optim_wrapper=wrapper)
    assert job.codes == [0] and 'The weights are still finite' in job.log
