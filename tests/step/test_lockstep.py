"""Pieces in lockstep when memory is short, under AMP, and on bad input.

That they equal real ranks is tested in test_odd_ranks.py and tests/integration/test_exact.py.
"""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from mmengine import dist
from mmengine.logging import MessageHub
from torch import nn

from mmadapt import StepPlanHook
from mmadapt._core.errors import AdaptError
from mmadapt._step.offload import Offloading
from tests.batch.conftest import device  # noqa: F401
from tests.batch.test_recipe_modes import (
    Net,
    assert_weights,
    emulate_devices,
    long_recipe,
    plan_of,
    recipe,
)
from tests.batch.toys import Run, SimulatedDevice, assert_same_run, with_hook

pytestmark = pytest.mark.usefixtures('device')
SEEN = []


class Talker(Net):
    def __init__(self, then='nothing', norm='SyncBN'):
        super().__init__(norm=norm, stateful=True)
        self.then = then

    def forward(self, inputs, labels, mode):
        output = super().forward(inputs, labels, mode)
        if mode == 'loss' and dist.is_distributed():
            ACTS[self.then](output)
        return output


def note_thread_in_backward(output):
    own = threading.get_ident()
    output['loss'].register_hook(lambda _: SEEN.append(threading.get_ident() == own))
    SEEN.append(not torch.autograd.is_multithreading_enabled())


def hold_all_pieces(_):
    """Simulated: from its third iteration on, the pieces do not fit side by side."""
    if MessageHub.get_current_instance().get_info('iter') >= 2:
        SimulatedDevice.allocate(1000, training=True)


ACTS = {
    'nothing': lambda _: None,
    'thread': note_thread_in_backward,
    'draw': lambda _: SEEN.append(float(torch.rand(()))),
    'dtype': lambda _: SEEN.append((torch.ones(1, 1) @ torch.ones(1, 1)).dtype),
    'uneven': lambda _: dist.get_rank() == 2 and dist.barrier(),
    'shapes': lambda _: dist.all_reduce(torch.zeros(1 + dist.get_rank())),
    'send': lambda _: torch.distributed.send(torch.zeros(1), (dist.get_rank() + 1) % 4),
    'fail': lambda _: 1 / (dist.get_rank() - 2),
    'needs room': lambda _: SimulatedDevice.allocate(1000, training=True),
    'needs room later': hold_all_pieces,
}


def talker(then='nothing', **overrides):
    SEEN.clear()
    cfg = long_recipe(**overrides)
    cfg.model = dict(type=f'{__name__}.Talker', then=then)
    return cfg


def planned(cfg, *hooks, **options):
    plan = dict(type='mmadapt.StepPlanHook', global_batch_size=16, piece_size=4, lockstep=True)
    cfg.custom_hooks = [*cfg.custom_hooks, dict(plan, **options), *hooks]
    return cfg


class Wide(Talker):
    """Has activations that are worth offloading, and fails on the third rank without that."""

    def __init__(self, is_short):
        super().__init__()
        self.layers[3] = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 3))
        self.is_short = is_short

    def forward(self, inputs, labels, mode):
        offloaded = len(SEEN)
        output = super().forward(inputs, labels, mode)
        if self.is_short and dist.get_rank() == 2 and threading.get_ident() not in SEEN[offloaded:]:
            raise torch.cuda.OutOfMemoryError('simulated')
        return output


@pytest.mark.parametrize('accumulation', [1, 2])
def test_after_an_oom_every_piece_is_offloaded_for_the_same_bits(
    tmp_path, monkeypatch, accumulation
):
    keep = Offloading.keep
    monkeypatch.setattr(
        Offloading, 'keep', lambda *a: SEEN.append(threading.get_ident()) or keep(*a)
    )
    runs = []
    for is_short in (False, True):
        cfg = talker(wrapper=dict(accumulative_counts=accumulation))
        cfg.model = dict(type=f'{__name__}.Wide', is_short=is_short)
        runs.append(
            Run(planned(cfg, dict(type='mmadapt.OOMRecoveryHook')), tmp_path / str(is_short))
        )
    assert_same_run(*runs)
    assert 'recovered from 1 out-of-memory error.' in runs[1].log and len({*SEEN}) == 4


def test_where_the_lockstep_does_not_fit_exact_stops_and_auto_says_what_it_gave_up(tmp_path):
    with pytest.raises(AdaptError, match=r'in lockstep.*offload.*values in SyncBatchNorm'):
        Run(with_hook(talker('needs room'), mode='exact'), tmp_path / 'exact')
    run = Run(with_hook(talker('needs room'), mode='auto'), tmp_path / 'auto')
    assert plan_of(run) == (16, [])
    assert 'the micro-batches of 4 do not fit in memory side by side; the model calls' in run.log


def test_the_same_once_memory_becomes_short_during_the_run(tmp_path):
    with pytest.raises(
        RuntimeError, match=r'iteration 3, and recomputing and offloading are not enough.* Saved'
    ):
        Run(with_hook(talker('needs room later'), mode='exact'), tmp_path / 'exact')
    run = Run(with_hook(talker('needs room later'), mode='auto'), tmp_path / 'auto')
    assert run.trace.sizes == [16] * 8
    assert run.log.count('at iteration 3 the micro-batches do not fit in memory side by side') == 1


def test_out_of_lockstep_recovery_still_knows_the_models_own_step(tmp_path, monkeypatch):
    """For any other, it would copy the gradients before each piece."""
    monkeypatch.setattr('mmadapt._recovery.steps.train.GradientBackup', None)
    cfg = planned(long_recipe(), dict(type='mmadapt.OOMRecoveryHook'), lockstep=False)
    assert Run(cfg, tmp_path).runner.iter == 8


def test_a_thread_that_has_no_part_in_the_step_finds_the_real_ranks(tmp_path, monkeypatch):
    with ThreadPoolExecutor(1) as listener:

        def ask(_):
            SEEN.append((dist.get_world_size(), listener.submit(dist.get_world_size).result()))

        monkeypatch.setitem(ACTS, 'nothing', ask)
        Run(planned(talker()), tmp_path)
    assert {*SEEN} == {(4, 1)}


def test_each_rank_runs_its_backward_pass_on_its_own_thread(tmp_path):
    Run(planned(talker('thread')), tmp_path)
    assert SEEN == [True] * 64


@pytest.mark.parametrize(('differ', 'distinct'), [(False, 8), (True, 32)])
def test_the_ranks_draw_alike_unless_the_recipe_seeds_them_apart(tmp_path, differ, distinct):
    Run(planned(talker('draw', randomness=dict(seed=3, diff_rank_seed=differ))), tmp_path)
    assert (len(SEEN), len({*SEEN})) == (32, distinct)


def test_every_rank_runs_under_amp(tmp_path, monkeypatch):
    exact = Run(planned(talker()), tmp_path / 'full').runner.model
    monkeypatch.setattr(
        'mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available', lambda: 1
    )
    amp = dict(type='AmpOptimWrapper', dtype='bfloat16')
    mixed = Run(planned(talker('dtype', wrapper=amp)), tmp_path / 'amp').runner.model
    assert [torch.bfloat16] * 32 == SEEN
    assert 1e-5 < (mixed.layers[0].weight - exact.layers[0].weight).abs().max() < 0.02


def test_a_model_that_does_not_talk_gets_the_same_updates(tmp_path):
    cfg = recipe(dict(stateful=True), length=55)
    expected = emulate_devices(cfg, tmp_path)
    assert_weights(Run(planned(cfg), tmp_path), expected)


def test_a_compiled_step_runs_uncompiled(tmp_path):
    plain = Run(planned(talker()), tmp_path / 'plain')
    compiled = Run(planned(talker(compile=dict(backend='eager'))), tmp_path / 'compiled')
    assert_weights(compiled, plain.runner.model.state_dict())


@pytest.mark.parametrize(
    ('then', 'error', 'message'),
    [
        ('uneven', AdaptError, 'while another waits in barrier'),
        ('shapes', AdaptError, r'shape \[1\], while another waits in allreduce of shape \[2\]'),
        ('send', AdaptError, 'calls send'),
        ('fail', ZeroDivisionError, 'division'),
    ],
)
def test_a_failure_on_any_rank_ends_all_and_leaves_the_process_as_it_was(
    tmp_path, then, error, message
):
    forward = nn.SyncBatchNorm.forward
    with pytest.raises(error, match=message):
        Run(planned(talker(then)), tmp_path / 'failed')
    assert not torch.distributed.is_initialized() and nn.SyncBatchNorm.forward is forward
    assert Run(planned(talker()), tmp_path / 'next').runner.iter == 8


def test_no_thread_keeps_a_piece_alive(tmp_path, monkeypatch):
    monkeypatch.setitem(ACTS, 'nothing', lambda output: SEEN.append(weakref.ref(output['loss'])))
    Run(planned(talker()), tmp_path)
    assert len(SEEN) == 32 and not any(loss() is not None for loss in SEEN)


@pytest.mark.parametrize(
    ('options', 'message'),
    [(dict(remedies='recompute'), 'cannot recompute'), (dict(recipe_batch_size=2), 'Leave out')],
)
def test_options_that_do_not_go_with_lockstep_are_refused(options, message):
    with pytest.raises(AdaptError, match=message):
        StepPlanHook(global_batch_size=16, piece_size=4, lockstep=True, **options)
