"""Large models on small software cards. Only memory counts, so nothing is computed."""

import pytest
import torch

from mmadapt._recovery.steps.train import TrainStep
from mmadapt._step.offload import end_offloading
from mmadapt._step.remedies import Offload
from tests.batch import toys
from tests.batch.toys import MIB, Run, with_hook
from tests.cuda.resnet import resnet50
from tests.softgpu import card
from tests.stack import needs

pytestmark = [
    pytest.mark.gpu,
    card.needs_software,
    needs('mmpretrain'),
    pytest.mark.usefixtures('without_values'),
]
RECOVERY = dict(type='mmadapt.OOMRecoveryHook')


def train(tmp_path, mebibytes, *hooks, **options):
    with card.with_room_for(mebibytes * MIB):
        return Run(resnet50(*hooks, **options), tmp_path)


def test_without_a_hook_the_recipe_needs_almost_3_gib(tmp_path):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        train(tmp_path, 2700, iterations=2)


def test_recovery_keeps_ten_steps_exact_in_1000_mib(tmp_path, monkeypatch):
    attempts, attempt = [], TrainStep.attempt

    def noting(self, plan, *args):
        attempts.append(str(*plan.remedies))
        return attempt(self, plan, *args)

    monkeypatch.setattr(TrainStep, 'attempt', noting)
    run = train(tmp_path, 1000, RECOVERY)
    assert run.trace.sizes == [32] * 10
    assert (
        'Steps that recomputed or offloaded activations: 10.' in run.log
        and 'micro-batches' not in run.log
    )
    # Recomputing 100% is left out, since 60% fails where nothing else is in memory any more.
    assert attempts[:5] == [
        '',
        'recompute 30%',
        'recompute 60%',
        'recompute and offload',
        'offload',
    ]


@pytest.mark.parametrize('users_choice', [None, 'expandable_segments:False'])
def test_segments_expand_while_a_run_offloads_unless_the_user_says_no(monkeypatch, users_choice):
    def are_expandable():
        with torch.cuda.stream(stream := torch.cuda.Stream()):  # It has no segment yet.
            torch.empty(MIB, device='cuda')
        segments = torch.cuda.memory_snapshot()
        return any(s['is_expandable'] for s in segments if s['stream'] == stream.cuda_stream)

    if users_choice:
        monkeypatch.setenv('PYTORCH_CUDA_ALLOC_CONF', users_choice)
    with Offload().applied(torch.nn.Linear(1, 1).cuda()):
        assert are_expandable() == (users_choice is None)
    end_offloading()
    assert not are_expandable()


def test_exact_mode_plans_for_1200_mib(tmp_path):
    """It leaves a tenth of the card for surprises."""
    hook = dict(type='mmadapt.AutoBatchSizeHook', mode='exact', base_batch_size=32)
    run = train(tmp_path, 1200, hook, iterations=2)
    assert run.record['plan']['piece_size'] == 32 and run.record['plan']['remedies'] == ['offload']
    assert run.record['differences'] == [] and 'recovered from 0 out-of' in run.log


class MostlyWeights(toys.Net):
    def __init__(self, width):
        with torch.device('cuda'):
            super().__init__(width, depth=7)


@pytest.mark.parametrize(
    ('optimizer', 'width', 'side'), [('SGD', 1792, 8), ('AdamW', 1280, 8), ('AdamW', 1280, 16)]
)
def test_the_search_takes_four_trials_where_weights_fill_half_the_card(
    tmp_path, optimizer, width, side
):
    """With their gradients and the optimizer's state, they take about 2 GiB."""
    loader = toys.loader(4, sampler='InfiniteSampler')
    loader['dataset'].update(side=side, length=8192)
    cfg = toys.iteration_recipe(
        model=dict(type=MostlyWeights, width=width),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=False, max_iters=300, val_interval=10**6),
        optim_wrapper=dict(optimizer=dict(type=optimizer, lr=0.01, weight_decay=0.01)),
        param_scheduler=None,
        default_hooks=dict(checkpoint=None),
        custom_hooks=[],
    )
    if optimizer == 'SGD':
        cfg.optim_wrapper.optimizer.momentum = 0.9
    with card.with_room_for(4096 * MIB):
        record = Run(with_hook(cfg, max_scale=None), tmp_path).record
    trials = [(each['batch_size'], each['peak_bytes']) for each in record['trials']]
    assert record['limited_by'] == 'memory' and len(trials) <= 4, trials
    assert all(peak for _, peak in trials), 'the search provoked an OOM'


def test_on_a_smaller_card_offloading_gives_up_its_overlap_before_the_result(tmp_path):
    assert 'micro-batches' not in train(tmp_path, 920, RECOVERY, iterations=3).log
