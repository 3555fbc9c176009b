"""When recovery is impossible, the run stops with the reason and a checkpoint that resumes."""

import pytest
import torch
from mmengine.optim import OptimWrapper

from mmadapt._recovery.errors import OOMRecoveryError
from tests.recovery import toy
from tests.recovery.toy import Faults, Toy, above, largest_difference, make_runner, train

BY_ITERATION = dict(by_epoch=False, max_iters=12)
SCHEDULES = {
    'epochs': dict,
    'accumulation': lambda: dict(optim_wrapper=toy.wrapper(accumulative_counts=3)),
    'parameter groups': lambda: dict(
        optim_wrapper=toy.wrapper(paramwise_cfg=dict(bias_lr_mult=2.0)),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.1, end=10, by_epoch=False),
            dict(type='MultiStepLR', milestones=[1, 3]),
        ],
    ),
    'iterations': lambda: dict(
        train_dataloader=toy.loader(sampler='InfiniteSampler'), train_cfg=dict(BY_ITERATION)
    ),
}


def stop_at_iteration_9(work_dir, phase='forward', **options):
    def when(seen, indices):
        if runner.iter == 8 and not culprit:
            culprit.append(indices[4])
        return seen == phase and bool(set(culprit) & set(indices))

    culprit = []
    runner = make_runner(work_dir, Toy(Faults(when)), **options)
    with pytest.raises(OOMRecoveryError) as caught:
        runner.train()
    return caught.value, culprit[0]


@pytest.mark.parametrize('phase', ['forward', 'backward'])
@pytest.mark.parametrize('schedule', SCHEDULES)
def test_a_sample_that_does_not_fit_is_named_and_the_run_resumes(tmp_path, schedule, phase):
    error, culprit = stop_at_iteration_9(tmp_path, phase, **SCHEDULES[schedule]())
    assert 'iteration 9' in str(error)
    assert f'one sample alone does not fit. The sample is images/{culprit}.jpg.' in str(error)
    assert isinstance(error.__cause__, torch.cuda.OutOfMemoryError)

    resumed = train(tmp_path, Toy(), resume=True, **SCHEDULES[schedule]())
    reference = train(tmp_path / 'reference', Toy(), recover=False, **SCHEDULES[schedule]())
    assert largest_difference(resumed, reference) == 0
    assert resumed.trace.steps == reference.trace.steps[8:]


def test_without_the_hook_the_epoch_starts_over_on_the_right_schedule(tmp_path):
    stop_at_iteration_9(tmp_path)
    resumed = train(tmp_path, Toy(), resume=True, recover=False)
    reference = train(tmp_path / 'reference', Toy(), recover=False)
    schedules = [[(s['iter'], s['lr']) for s in run.trace.steps] for run in (resumed, reference)]
    assert schedules[0] == schedules[1][6:]


def test_loading_only_the_weights_skips_no_batch(tmp_path):
    stop_at_iteration_9(tmp_path, train_dataloader=toy.loader(70))
    checkpoint = str(tmp_path / 'oom_iter_8.pth')
    tuned = train(tmp_path, Toy(), load_from=checkpoint, train_dataloader=toy.loader(70))
    assert len(tuned.trace.steps) == 40


def test_stopping_in_validation_keeps_the_weights_apart_from_their_average(tmp_path):
    def options():
        return dict(toy.evaluation('val'), hooks=[dict(type='EMAHook', momentum=0.1)])

    faults = Faults(lambda phase, indices: phase == 'predict' and 9 in indices)
    with pytest.raises(OOMRecoveryError, match=r'validation iteration 2, .* images/9\.jpg'):
        train(tmp_path, Toy(faults), **options())
    resumed = train(tmp_path, Toy(), resume=True, **options())
    assert largest_difference(resumed, train(tmp_path / 'reference', Toy(), **options())) == 0


def test_a_test_run_saves_nothing(tmp_path):
    with pytest.raises(OOMRecoveryError, match='test iteration 1,'):
        make_runner(tmp_path, Toy(above(0, 'predict')), **toy.evaluation('test')).test()
    assert not list(tmp_path.glob('*.pth'))


@pytest.mark.parametrize('fits', [7, 4])
def test_half_updated_weights_are_never_saved(tmp_path, fits):
    class Failing(torch.optim.SGD):
        def step(self):
            self.param_groups[0]['params'][0].data.add_(1)
            raise torch.cuda.OutOfMemoryError('simulated')

    model = Toy(above(fits))
    optim_wrapper = OptimWrapper(Failing(model.parameters(), lr=0.1))
    with pytest.raises(
        OOMRecoveryError, match=r'iteration 1 .*optimizer step.*\.jpg.*half updated'
    ):
        train(tmp_path, model, optim_wrapper=optim_wrapper)
    assert not list(tmp_path.glob('*.pth'))


def test_a_failure_in_clipping_leaves_weights_that_are_saved(tmp_path):
    def clip(*_, **__):
        raise torch.cuda.OutOfMemoryError('simulated')

    model = Toy(norm=True)
    optim_wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), 0.1), 1, dict(max_norm=1))
    optim_wrapper.clip_func = clip
    with pytest.raises(OOMRecoveryError, match=r'optimizer step.*Saved .*oom_iter_0\.pth'):
        train(tmp_path, model, optim_wrapper=optim_wrapper)
    assert model.stem[1].num_batches_tracked == 0


@pytest.mark.parametrize('fits', [7, 4])
def test_every_other_exception_passes_through_untouched(tmp_path, fits):
    def when(phase, indices):
        if len(indices) <= fits:
            raise error
        return True

    error = RuntimeError('mat1 and mat2 shapes cannot be multiplied')
    model = Toy(Faults(when))
    with pytest.raises(RuntimeError) as caught:
        train(tmp_path, model)
    assert caught.value is error
    assert caught.traceback[-1].name == 'when'
    assert error.__context__ is None
    assert 'train_step' not in vars(model)
    assert not list(tmp_path.glob('*.pth'))


def test_batch_norm_on_a_lone_sample_is_explained(tmp_path):
    with pytest.raises(OOMRecoveryError, match=r'BatchNorm layer with one value.*Saved'):
        train(tmp_path, Toy(above(2), norm=True))


@pytest.mark.parametrize('through_wrapper', [True, False])
def test_a_step_that_updates_by_itself_is_not_split(tmp_path, through_wrapper):
    class OwnUpdate(Toy):
        def train_step(self, data, optim_wrapper):
            losses = self(**data, mode='loss')
            losses['loss_fit'].backward()
            (optim_wrapper if through_wrapper else optim_wrapper.optimizer).step()
            return losses

    torch.compile(torch.sin, backend='eager')(torch.ones(1))  # torch 2.1 then drops its step hooks.
    model = OwnUpdate(above(4))
    with pytest.raises(OOMRecoveryError, match=r'train_step cannot be split.*Saved'):
        train(tmp_path, model)
    assert torch.equal(model.head.weight, Toy().head.weight)


def test_a_failure_to_save_does_not_hide_the_reason(tmp_path):
    (tmp_path / 'oom_iter_0.pth').mkdir()
    with pytest.raises(OOMRecoveryError, match=r'does not fit.*checkpoint failed too'):
        train(tmp_path, Toy(above(0)))
    assert not (tmp_path / 'last_checkpoint').exists()


def test_a_memory_limit_below_the_model_is_named(tmp_path):
    with pytest.raises(
        OOMRecoveryError, match=r'no room even before.*memory_limit is 1 MiB'
    ) as caught:
        train(tmp_path, Toy(), memory_limit='1MiB')
    assert 'resident memory is over the limit' in str(caught.value.__cause__)
