"""A run that recovers trains as an undisturbed one does."""

import copy
import weakref

import pytest
import torch
from mmengine.model import BaseDataPreprocessor, ExponentialMovingAverage
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import EpochBasedTrainLoop
from torch import nn

from mmadapt import OOMRecoveryHook
from tests.recovery import toy
from tests.recovery.toy import (
    Faults,
    Toy,
    above,
    assert_same_run,
    at_random,
    largest_difference,
    train,
)

RECIPES = {
    'plain': dict,
    'default collation': lambda: dict(train_dataloader=toy.loader(23, collate='default_collate')),
    'clipping': lambda: dict(optim_wrapper=toy.wrapper(clip_grad=dict(max_norm=0.5))),
    'accumulation with a remainder': lambda: dict(
        optim_wrapper=toy.wrapper(accumulative_counts=5, clip_grad=dict(max_norm=0.5))
    ),
    'iterations and AdamW': lambda: dict(
        train_dataloader=toy.loader(sampler='InfiniteSampler'),
        train_cfg=dict(by_epoch=False, max_iters=25),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=0.01)),
    ),
}


@pytest.mark.parametrize('recipe', RECIPES)
def test_random_failures_leave_weights_logs_and_schedule_as_they_were(tmp_path, recipe):
    reference = train(tmp_path, Toy(), recover=False, **RECIPES[recipe]())
    phases = set()
    for seed in range(4):
        faults = at_random(seed)
        assert_same_run(train(tmp_path, Toy(faults), **RECIPES[recipe]()), reference)
        phases |= {phase for phase, _ in faults.raised}
    assert phases == {'forward', 'backward'}


@pytest.mark.parametrize('phase', ['forward', 'backward'])
@pytest.mark.parametrize(('fits', 'pieces'), [(4, [4, 3]), (2, [2, 2, 2, 1]), (1, [1] * 7)])
def test_a_batch_that_never_fits_trains_in_uneven_pieces(tmp_path, phase, fits, pieces):
    faults = above(fits, phase)
    assert_same_run(train(tmp_path, Toy(faults)), train(tmp_path, Toy(), recover=False))
    assert faults.sizes()[-len(pieces) :] == pieces


@pytest.mark.parametrize('memory_limit', [None, '1 TB'])
@pytest.mark.parametrize('recipe', RECIPES)
def test_without_a_failure_the_run_is_bit_identical(tmp_path, recipe, memory_limit):
    def run(**options):
        model = Toy(norm=True)
        model.stem.append(nn.Dropout())
        return train(tmp_path, model, **RECIPES[recipe](), **options), torch.get_rng_state()

    (hooked, hooked_rng), (plain, plain_rng) = run(memory_limit=memory_limit), run(recover=False)
    assert largest_difference(hooked, plain) == 0
    assert hooked.trace.steps == plain.trace.steps
    assert torch.equal(hooked_rng, plain_rng)
    assert 'train_step' not in vars(hooked.model)


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_a_failed_attempt_leaves_no_trace_in_batch_norm(tmp_path, phase):
    one_step = dict(train_cfg=dict(by_epoch=False, max_iters=1))
    faults = above(4, phase)
    norm = train(tmp_path, Toy(faults, norm=True), **one_step).model.stem[1]
    expected = Toy(norm=True).stem
    for indices in [indices for seen, indices in faults.calls if seen == 'forward'][1:]:
        expected(toy.Samples(21).inputs[indices])
    assert norm.num_batches_tracked == 2
    assert torch.allclose(norm.running_var.cpu(), expected[1].running_var)


class Mixup(BaseDataPreprocessor):
    """Mixes samples across the batch, with a strength that each call changes for the next."""

    strength = 0.1

    def forward(self, data, training=False):
        data = self.cast_data(data)
        inputs = torch.stack(data['inputs'])
        data['inputs'] = inputs + self.strength * inputs[torch.randperm(len(inputs))]
        self.strength += 0.1
        return data


def test_batch_augmentations_still_see_the_whole_batch(tmp_path):
    disturbed = train(tmp_path, Toy(above(2, 'backward'), data_preprocessor=Mixup()))
    assert_same_run(disturbed, train(tmp_path, Toy(data_preprocessor=Mixup()), recover=False))


def test_a_batch_too_large_to_preprocess_is_split_first(tmp_path):
    class Scale(BaseDataPreprocessor):
        factor = 1.0

        def forward(self, data, training=False):
            self.faults.visit('preprocess', data['inputs'])
            self.factor *= 0.9
            data = self.cast_data(data)
            return dict(data, inputs=torch.stack(data['inputs']) * self.factor)

    def run(faults):
        preprocessor = Scale()
        preprocessor.faults = faults.outside()
        return train(tmp_path, Toy(data_preprocessor=preprocessor))

    disturbed = run(above(3, 'preprocess'))
    assert_same_run(disturbed, run(Faults()))
    assert disturbed.trace.said('each preprocessed by itself')


def test_a_momentum_encoder_moves_once_per_step(tmp_path):
    class Distil(Toy):
        def __init__(self, faults):
            super().__init__(faults)
            self.teacher = ExponentialMovingAverage(self.body, momentum=0.3)

        def forward(self, inputs, data_samples, mode):
            self.teacher.update_parameters(self.body)
            return super().forward(inputs, data_samples, mode)

    assert_same_run(train(tmp_path, Distil(above(2))), train(tmp_path, Distil(Faults())))


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='no GradScaler for the CPU')
def test_the_loss_scaler_steps_once_per_iteration(tmp_path):
    class CpuScaled(AmpOptimWrapper):
        """mmengine's own backward and step. Its constructor and autocast insist on a GPU."""

        def __init__(self, **kwargs):
            super(AmpOptimWrapper, self).__init__(**kwargs)
            self._scale_update_param = None
            self.loss_scaler = torch.amp.GradScaler('cpu', init_scale=4.0, growth_interval=3)

        def optim_context(self, model):
            return super(AmpOptimWrapper, self).optim_context(model)

    def run(faults):
        options = toy.wrapper(type=CpuScaled, clip_grad=dict(max_norm=0.5))
        return train(tmp_path, Toy(faults), optim_wrapper=options)

    disturbed = run(above(2, 'backward'))
    assert_same_run(disturbed, run(Faults()))
    assert disturbed.optim_wrapper.loss_scaler.get_scale() == 4.0 * 2 ** (12 // 3)


def test_memory_use_rises_at_a_later_epoch_and_falls_again(tmp_path):
    faults = Faults(lambda phase, indices: 6 <= runner.iter < 20 and len(indices) > 4)
    runner = toy.make_runner(tmp_path, Toy(faults), train_cfg=dict(by_epoch=True, max_epochs=14))
    runner.train()
    # One failure to find the size, and one when the whole batch is tried too early.
    assert len(faults.raised) == 2
    assert faults.sizes()[-5:] == [7] * 5
    (shrunk,) = runner.trace.said('micro-batches of')
    assert 'iteration 7 (epoch 3, batch 1): going on in micro-batches of 4.' in shrunk
    assert len(runner.trace.said('The whole batch fits again at iteration 33')) == 1
    assert runner.trace.said(
        '2 out-of-memory errors. Steps that were split into micro-batches: 26 in training'
    )


def test_the_log_says_that_batch_norm_is_affected(tmp_path):
    assert train(tmp_path, Toy(above(4), norm=True)).trace.said('BatchNorm')
    assert not train(tmp_path, Toy(above(4))).trace.said('BatchNorm')


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_no_tensor_of_a_failed_attempt_is_alive_during_the_next(tmp_path, phase):
    class Branching(Toy):
        def forward(self, inputs, data_samples, mode):
            assert not any(reference() for reference in alive)
            # Backward reaches this branch last, so it is still queued when the other one fails.
            branch = Keep.apply(self.body.bias)
            return dict(super().forward(inputs, data_samples, mode), loss_branch=branch)

    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.marker = nn.Module()
            alive.append(weakref.ref(ctx.marker))
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            del ctx.marker
            return gradient.expand(16)

    alive, faults = [], above(2, phase)
    train(tmp_path, Branching(faults))
    assert len(faults.raised) >= 2


def test_the_model_can_be_copied_between_steps(tmp_path):
    class Copy(toy.Hook):
        def after_train_iter(self, runner, **_):
            clone = copy.deepcopy(runner.model)
            owners.append(clone.train_step.__self__ is clone)

    owners = []
    train(tmp_path, Toy(above(4)), hooks=[Copy()])
    assert owners == [True] * 12


@pytest.mark.parametrize('loop', ['val', 'test'])
@pytest.mark.parametrize('fits', [1, 2, 4])
def test_evaluation_counts_each_sample_once(tmp_path, loop, fits):
    def run(faults):
        return getattr(toy.make_runner(tmp_path, Toy(faults), **toy.evaluation(loop)), loop)()

    metrics = run(above(fits, 'predict'))
    assert metrics == pytest.approx(run(Faults()), abs=1e-6)
    assert metrics['toy/in_order']
    assert f'{loop}_loss' in metrics


def test_validation_running_out_does_not_split_the_training_batch(tmp_path):
    faults = above(2, 'predict')
    train(tmp_path, Toy(faults), **toy.evaluation('val'))
    assert faults.raised
    assert set(faults.sizes()) == {7}


@pytest.mark.parametrize(
    ('typed', 'size'), [('8 GB', 8 * 10**9), (1e9, 10**9), ('None', None), (None, None)]
)
def test_memory_limit_as_people_type_it(typed, size):
    assert OOMRecoveryHook(memory_limit=typed).memory_limit == size


def test_bad_options_are_named(tmp_path):
    with pytest.raises(ValueError, match="memory_limit='lots'"):
        OOMRecoveryHook(memory_limit='lots')
    with pytest.raises(ValueError, match='OOMRecoveryHook twice'):
        train(tmp_path, Toy(), hooks=[dict(type='mmadapt.OOMRecoveryHook')])


def test_onednn_is_left_once_it_has_been_refused_memory(tmp_path, monkeypatch):
    def when(phase, indices):
        if torch.backends.mkldnn.enabled:
            raise RuntimeError('could not create a primitive')

    monkeypatch.setattr(torch.backends.mkldnn, 'enabled', True)
    assert_same_run(train(tmp_path, Toy(Faults(when))), train(tmp_path, Toy(), recover=False))


def test_scripted_modules_and_sparse_buffers_are_undone_too(tmp_path):
    def run(faults):
        model = Toy(faults)
        model.stem.append(torch.jit.script(nn.BatchNorm1d(16)).eval())
        model.stem[2].train = lambda mode=True: None
        model.register_buffer('graph', torch.eye(3).to_sparse_csr(), persistent=False)
        return train(tmp_path, model)

    assert_same_run(run(above(4, 'backward')), run(Faults()))


def test_a_loop_may_pass_more_arguments_to_the_step(tmp_path):
    class Weighted(Toy):
        def train_step(self, data, optim_wrapper, *, weight):
            loss = self(**self.data_preprocessor(data), mode='loss')['loss_fit'] * weight
            optim_wrapper.update_params(loss)
            return dict(loss=loss)

    class Loop(EpochBasedTrainLoop):
        def run_iter(self, idx, data_batch):
            self.runner.call_hook('before_train_iter', batch_idx=idx, data_batch=data_batch)
            self.runner.model.train_step(data_batch, self.runner.optim_wrapper, weight=0.5)

    def run(faults):
        return train(tmp_path, Weighted(faults), train_cfg=dict(type=Loop, max_epochs=2))

    assert_same_run(run(above(2)), run(Faults()))


@pytest.mark.parametrize('collate', ['pseudo_collate', 'default_collate'])
def test_a_metric_that_runs_out_of_memory_is_split(tmp_path, collate):
    class Matching(toy.Errors):
        fits = 7

        def process(self, data_batch, data_samples):
            super().process(data_batch, data_samples)
            own = [sample.index for sample in data_batch['data_samples']]
            assert own == [sample['index'] for sample in data_samples]
            if len(data_samples) > self.fits:
                raise torch.cuda.OutOfMemoryError('simulated')

    def run():
        data = toy.loader(collate=collate, shuffle=False)
        options = dict(toy.evaluation('val'), val_dataloader=data)
        options.update(val_evaluator=dict(type=Matching))
        return toy.make_runner(tmp_path, Toy(), remedy='exact', **options).val()

    whole = run()
    Matching.fits = 2
    assert run() == whole and whole['toy/in_order']
