"""With an exact remedy, a run that runs out of memory ends with the bits of one that does not."""

import random
from functools import partial

import pytest
import torch
from mmengine.evaluator import BaseMetric
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmadapt import OOMRecoveryHook
from mmadapt._core.errors import AdaptError
from mmadapt._engine.patch import Patch
from mmadapt._recovery.errors import OOMRecoveryError
from mmadapt._state import backup
from mmadapt._step import offload, offload_stores, recompute, remedies
from mmadapt._step.interception import Layer, wrap_next_call
from mmadapt._step.micro_batches import take
from tests.recovery import toy
from tests.recovery.test_training import RECIPES
from tests.recovery.toy import Faults, Toy, above, assert_same_run, largest_difference

train = partial(toy.train, remedy='auto')


@pytest.fixture(autouse=True)
def small_tensors_count(monkeypatch):
    monkeypatch.setattr(recompute, 'SMALLEST_BYTES', 0)
    monkeypatch.setattr(offload, 'SMALLEST_BYTES', 0)


def strength():
    return remedies._in_force.get()[0]


def needs(remedy, phase='forward'):
    """A simulated device on which nothing weaker than ``remedy`` fits."""
    needed = remedies.parse_remedy(remedy).strength
    return Faults(lambda seen, indices: seen == phase and strength() < needed)


def now_and_then(seed):
    def when(phase, indices):
        has_more_remedies = strength() < 3 and (phase == 'backward' or torch.is_grad_enabled())
        return generator.random() < (0.3 if has_more_remedies else 0.08)

    generator = random.Random(seed)
    return Faults(when)


def noisy(faults=None):
    model = Toy(faults, norm=True)
    model.stem.append(nn.Dropout())
    return model


def assert_same_bits(disturbed, reference):
    assert largest_difference(disturbed, reference) == 0
    assert disturbed.trace.steps == reference.trace.steps


@pytest.mark.parametrize('recipe', RECIPES)
def test_random_failures_change_no_bit(tmp_path, recipe):
    reference = train(tmp_path, noisy(), recover=False, **RECIPES[recipe]())
    assert_same_bits(train(tmp_path, noisy(), **RECIPES[recipe]()), reference)
    phases = set()
    for seed in range(2):
        faults = now_and_then(seed)
        disturbed = train(tmp_path, noisy(faults), remedy='exact', **RECIPES[recipe]())
        assert_same_bits(disturbed, reference)
        phases |= {phase for phase, _ in faults.raised}
    assert phases == {'forward', 'backward'}


@pytest.mark.parametrize('remedy', ['recompute 30%', 'recompute 60%', 'recompute 100%', 'offload'])
def test_the_cheapest_remedy_that_fits_is_named_and_left_when_memory_returns(tmp_path, remedy):
    short = needs(remedy, 'backward')
    faults = Faults(lambda *where: 2 <= runner.iter < 6 and short.when(*where))
    runner = toy.make_runner(tmp_path, noisy(faults), remedy='auto')
    runner.train()
    assert runner.trace.said('Memory is short') == [
        f'Memory is short at iteration 3 (epoch 1, batch 3): going on with {remedy}. '
        'The result is not affected.'
    ]
    assert runner.trace.said('The ordinary step fits again at iteration 12')
    assert runner.trace.said(
        'Steps that recomputed or offloaded activations: 9. The result is not affected.'
    )


def test_a_history_that_the_model_keeps_gets_one_entry_per_step(tmp_path):
    class Dynamic(Toy):
        """As Dynamic R-CNN, which sets its thresholds from such lists."""

        def forward(self, *args, **kwargs):
            self.history.append(len(self.history))
            self.counts['steps'] += 1
            return super().forward(*args, **kwargs)

    model = Dynamic(needs('offload'))
    model.history, model.counts = [], dict(steps=0)
    train(tmp_path, model)
    assert (model.history, model.counts) == (list(range(12)), dict(steps=12))


def test_auto_splits_when_nothing_else_fits_and_says_so(tmp_path):
    runner = train(tmp_path, Toy(above(4, 'backward')))
    assert_same_run(runner, train(tmp_path, Toy(), recover=False))
    assert runner.trace.said('in micro-batches of 4, with offload. The result may now differ')
    assert not runner.trace.said('not affected')


def test_exact_stops_instead_even_if_it_is_set_late(tmp_path):
    faults = above(4)
    runner = toy.make_runner(tmp_path, Toy(faults), remedy='split')
    (hook,) = (each for each in runner.hooks if isinstance(each, OOMRecoveryHook))
    hook.remedy = 'exact'
    with pytest.raises(OOMRecoveryError, match=r'only remedy=.auto. splits.*Saved'):
        runner.train()
    assert set(faults.sizes()) == {7}


def test_a_full_disk_is_passed_over_or_named(tmp_path, monkeypatch):
    monkeypatch.setattr(offload_stores, 'LARGEST_SHARE', 0)
    assert train(tmp_path, Toy(above(4, 'backward'))).trace.said(
        'micro-batches of 4, with recompute 100%.'
    )
    with pytest.raises(OOMRecoveryError, match=r'Offloading needs more than .*TMPDIR'):
        train(tmp_path, Toy(above(4, 'backward')), remedy='exact')


def branches(samples):
    """As mmdet's semi-supervised loader: each branch covers some of the samples."""
    batch = toy_collate(samples)
    return dict(batch, unlabelled=[None, *batch['data_samples'][1:]])


def merged(samples):
    """As mmyolo's collation: the targets of all samples in one table."""
    return dict(toy_collate(samples), table=torch.zeros(3 * len(samples), 6))


def toy_collate(samples):
    return {key: [sample[key] for sample in samples] for key in samples[0]}


class TakesAnyBatch(Toy):
    def train_step(self, data, optim_wrapper):
        for part in data if isinstance(data, tuple) else [data]:
            losses = self(part['inputs'], part['data_samples'], 'loss')
            optim_wrapper.backward(losses['loss_fit'])
        optim_wrapper.step()
        optim_wrapper.zero_grad()
        return losses


class IgnoresTheRest(Toy):
    def forward(self, inputs, data_samples, mode, **rest):
        return super().forward(inputs, data_samples, mode)


@pytest.mark.parametrize(
    ('model', 'collate'),
    [
        (IgnoresTheRest, branches),
        (IgnoresTheRest, merged),
        (TakesAnyBatch, lambda samples: (toy_collate(samples[:5]), toy_collate(samples[5:]))),
        (partial(Toy, norm=True), lambda samples: toy_collate(samples[:2])),
    ],
    ids=['branches', 'merged targets', 'two loaders and an own update', 'batch norm on a pair'],
)
def test_steps_that_cannot_be_split_recover_or_say_why_not(tmp_path, model, collate):
    def run(faults, **options):
        loader = torch.utils.data.DataLoader(toy.Samples(21), 7, collate_fn=collate)
        return train(tmp_path, model(faults), train_dataloader=loader, **options)

    assert_same_bits(run(needs('offload', 'backward')), run(Faults(), recover=False))
    with pytest.raises(
        OOMRecoveryError, match=r'recomputing and offloading are not enough, and .*Saved'
    ):
        run(above(1))


class InPieces(toy.Hook):
    """Runs each iteration as two pieces, after a pass over each without gradients."""

    def before_train_iter(self, runner, **_):
        wrap_next_call(runner.model, 'train_step', Layer.PIECES, self.run)

    def run(self, step, batch, optim_wrapper):
        count = optim_wrapper._inner_count
        pieces = [take(batch, samples, 7, False) for samples in (range(4), range(4, 7))]
        for piece in pieces:
            with (
                torch.no_grad(),
                Patch(optim_wrapper, 'backward', lambda loss: None),
                Patch(optim_wrapper, 'should_update', lambda: False),
            ):
                step(piece, optim_wrapper)
        for piece, is_last in zip(pieces, (bool, lambda: True)):
            with (
                Patch(optim_wrapper, 'should_update', is_last),
                Patch(optim_wrapper, 'should_sync', is_last),
            ):
                logs = step(piece, optim_wrapper)
        optim_wrapper._inner_count = count + 1
        return logs


class SharesAWeight(Toy):
    """Under reentrant checkpoints, the body gets its gradient in two parts, around the fault."""

    def forward(self, inputs, data_samples, mode):
        features = self.stem(torch.stack(inputs))
        for _ in range(2 * features.requires_grad):
            features = checkpoint(self.body, features, use_reentrant=True).tanh()
            features.register_hook(lambda _: self.faults.visit('backward', []))
        return dict(loss=self.head(features).square().mean())


@pytest.mark.parametrize('model', [noisy, SharesAWeight])
def test_earlier_pieces_keep_their_gradients_without_a_copy(tmp_path, monkeypatch, model):
    reference = train(tmp_path, model(Faults()), recover=False, hooks=[InPieces()])
    monkeypatch.setattr(backup.GradientBackup, '__init__', None)
    for seed in range(3):
        faults = now_and_then(seed)
        hooks = [InPieces(), toy.Relapse(int)]
        assert_same_bits(train(tmp_path, model(faults), remedy='exact', hooks=hooks), reference)
        assert any(phase == 'backward' for phase, _ in faults.raised)


def test_a_later_piece_can_be_split_after_its_backward_pass_has_failed(tmp_path):
    faults = Faults(lambda phase, indices: phase == 'backward' and len(indices) == 3)
    disturbed = train(tmp_path, Toy(faults), hooks=[InPieces()])
    assert disturbed.trace.said('micro-batches of 2')
    assert_same_run(disturbed, train(tmp_path, Toy(), recover=False, hooks=[InPieces()]))


@pytest.mark.parametrize('remedy', ['auto', 'exact'])
def test_evaluation_is_split_at_once(tmp_path, remedy):
    faults = above(4, 'predict')
    runner = train(tmp_path, Toy(faults), remedy=remedy, **toy.evaluation('val'))
    assert faults.sizes('predict')[:3] == [7, 4, 3]
    assert runner.trace.said('The result is not affected')


class Tally(BaseMetric):
    default_prefix = 'tally'

    def __init__(self, faults):
        super().__init__()
        self.faults, self.total, self.seen = faults, torch.zeros(()), dict(indices=[])

    def process(self, data_batch, data_samples):
        for sample in data_samples:
            self.results.append(sample.pop('error'))
            self.seen['indices'].append(sample['index'])
            self.total += 1
            self.faults.visit('metric', [sample['index']])

    def compute_metrics(self, results):
        return dict(sum=sum(results), total=int(self.total), seen=len(self.seen['indices']))


@pytest.mark.parametrize('loop', ['val', 'test'])
def test_a_metric_is_tried_again_and_counts_each_sample_once(tmp_path, loop):
    def run(faults):
        options = toy.evaluation(loop)
        options[f'{loop}_evaluator'] = [dict(type=toy.Errors), dict(type=Tally, faults=faults)]
        return getattr(toy.make_runner(tmp_path, Toy(), remedy='auto', **options), loop)()

    faults = Faults(lambda _, indices: indices == [9] and len(faults.raised) < 3)
    assert run(faults) == run(Faults())
    assert len(faults.raised) == 3
    with pytest.raises(OOMRecoveryError, match=r'iteration 2, .*Tally\.process.*images/7\.jpg'):
        run(Faults(lambda _, indices: indices == [9]))


def test_post_processing_in_the_step_is_tried_again_on_one_sample(tmp_path):
    def run(faults):
        options = dict(toy.evaluation('val'), val_dataloader=toy.loader(5, 1, shuffle=False))
        return toy.make_runner(tmp_path, Toy(faults), remedy='exact', **options).val()

    faults = Faults(lambda _, indices: indices == [2] and len(faults.raised) < 3)
    assert run(faults) == run(Faults())
    assert len(faults.raised) == 3


def test_an_oom_inside_nccl_is_not_retried(tmp_path):
    def when(phase, indices):
        raise torch.distributed.DistBackendError("NCCL error: Cuda failure 2 'out of memory'")

    faults = Faults(when)
    with pytest.raises(OOMRecoveryError, match=r'such as NCCL.*Saved'):
        train(tmp_path, Toy(faults))
    assert len(faults.calls) == 1


def test_the_option_as_people_type_it():
    assert OOMRecoveryHook().remedy == 'auto'
    assert OOMRecoveryHook(remedy=' Exact').remedy == 'exact'
    for typed in ('recompute', None, ['auto']):
        with pytest.raises(AdaptError, match="Give 'auto', 'exact' or 'split'"):
            OOMRecoveryHook(remedy=typed)
