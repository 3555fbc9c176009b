"""What only the software device's counters show. Each property is also seen to fail when broken."""

import gc
import itertools

import pytest
import torch

from mmadapt._batch.plan import choice
from mmadapt._batch.probe import sandbox
from mmadapt._resume import hook as resume_hook
from mmadapt._step import offload_stores, repeats
from mmadapt._step.offload_stores import PinnedStore
from mmadapt._step.remedies import Offload
from tests.batch import toys
from tests.batch.toys import MIB, Run, with_hook
from tests.cuda.examples import MODES, PRECISIONS, RECOVERY
from tests.cuda.watch import Synchronizations, Watcher, hook_of
from tests.softgpu import card
from tests.step.test_remedies import Net, outcome

pytestmark = [pytest.mark.gpu, card.needs_software]
FAULTS = dict(type='mmadapt.FaultToleranceHook')


def recipe(*hooks, precision='float32', optimizer='SGD'):
    """Its batches are large enough to be recomputed and offloaded."""
    loader = toys.loader(4, sampler='InfiniteSampler')
    loader['dataset']['side'] = 32
    return toys.iteration_recipe(
        model=dict(type=f'{toys.HERE}.Net', width=8, depth=3),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=False, max_iters=16, val_interval=100),
        optim_wrapper=dict(PRECISIONS[precision], optimizer=dict(type=optimizer, lr=0.01)),
        param_scheduler=None,
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=8)),
        custom_hooks=[dict(type=Synchronizations), *hooks],
    )


def synchronizations(cfg, folder, **settings):
    """In an ordinary step: one with no log line, checkpoint or periodic check."""
    steps = hook_of(Run(cfg, folder, **settings), Synchronizations).per_step[-7:]
    return sorted(steps)[len(steps) // 2]


def plan(*remedies, pieces=1):
    sizes = dict(global_batch_size=4 * pieces, piece_size=4)
    return dict(type='mmadapt.StepPlanHook', remedies=remedies, **sizes)


def mode(name):
    options = dict(max_scale=1) if name in ('full', 'safe') else dict(base_batch_size=4)
    return dict(type='mmadapt.AutoBatchSizeHook', mode=name, **options)


HOOKS = {
    'recovery': RECOVERY,
    'recovery with a limit': dict(RECOVERY, memory_limit='4GiB'),
    'faults': FAULTS,
    'offloading': plan('offload'),
    **{name: mode(name) for name in MODES},
}


@pytest.fixture(scope='module')
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp('stock')
    return {each: synchronizations(recipe(precision=each), folder) for each in PRECISIONS}


@pytest.mark.parametrize(('hook', 'precision'), [*zip(HOOKS, itertools.cycle(PRECISIONS))])
def test_no_hook_synchronises_more_than_stock(tmp_path, stock, hook, precision):
    assert synchronizations(recipe(HOOKS[hook], precision=precision), tmp_path) <= stock[precision]


@pytest.mark.parametrize('on_nan', ['skip', 'rollback'])
def test_looking_for_nan_in_every_step_costs_one_synchronization(tmp_path, stock, on_nan):
    assert synchronizations(recipe(dict(FAULTS, on_nan=on_nan)), tmp_path) == stock['float32'] + 1


@pytest.mark.parametrize('lockstep', [False, True])
def test_each_piece_synchronises_no_more_than_a_stock_step(tmp_path, stock, lockstep):
    pieces = dict(plan(pieces=2), lockstep=lockstep)
    assert synchronizations(recipe(pieces), tmp_path) <= 2 * stock['float32']


class ReadsTheLoss(Watcher):
    def after_train_iter(self, runner, outputs, **_):
        assert outputs['loss'].item() > 0


def test_a_hook_that_reads_a_value_is_noticed(tmp_path, stock):
    assert synchronizations(recipe(dict(type=ReadsTheLoss)), tmp_path) == stock['float32'] + 1


@pytest.mark.parametrize('is_broken', [False, True])
def test_recomputing_adds_one_synchronization(tmp_path, stock, monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setattr(repeats, '_REPEATS_TO_SHOW', 100)
    added = synchronizations(recipe(plan('recompute')), tmp_path) - stock['float32']
    assert added > 3 if is_broken else added == 1


@pytest.mark.parametrize('is_broken', [False, True])
def test_a_resumed_adamw_run_synchronises_as_a_fresh_one(tmp_path, monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setattr(resume_hook, 'move_step_counters_to_host', lambda state: None)
    cfg = recipe(RECOVERY, optimizer='AdamW')
    fresh = synchronizations(cfg, tmp_path)
    again = synchronizations(cfg, tmp_path, resume=True, load_from=str(tmp_path / 'iter_8.pth'))
    assert (again > fresh) == is_broken


BREAKS_IN_OFFLOADING = {
    'none': None,
    'a copy does not wait for its tensor': (torch.cuda.Stream, 'wait_stream', lambda *_: None),
    'a tensor does not wait for its copy': (PinnedStore, '_land', lambda s: s._in_flight.popleft()),
}


@pytest.mark.parametrize('broken', BREAKS_IN_OFFLOADING)
@pytest.mark.parametrize('remedy', ['offload', 'recompute and offload'])
def test_no_buffer_is_used_on_two_streams_without_an_event(monkeypatch, remedy, broken):
    monkeypatch.setattr(offload_stores, '_MOST_BYTES_IN_FLIGHT', 0)
    if BREAKS_IN_OFFLOADING[broken]:
        monkeypatch.setattr(*BREAKS_IN_OFFLOADING[broken])
    with card.finding_races():
        outcome(Net, remedy, device='cuda')
    assert (card.state.races > 0) == (broken != 'none')


def test_a_whole_run_that_offloads_its_pieces_has_no_race(tmp_path):
    cfg = recipe(plan('offload', pieces=2), RECOVERY, FAULTS, precision='float16')
    cfg.train_cfg.max_iters, cfg.train_dataloader.pin_memory = 3, True
    with card.finding_races():
        Run(cfg, tmp_path)
    assert card.state.races == 0


class Held(Watcher):
    """The memory that is allocated and pinned, as it changes over the probe."""

    def before_run(self, runner):
        self.before = self.read()

    def before_train(self, runner):
        self.growth = [now - before for now, before in zip(self.read(), self.before)]

    @staticmethod
    def read():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # They are the run's too.
        return torch.cuda.memory_allocated(), card.state.pinned_bytes


@pytest.mark.usefixtures('without_values')
@pytest.mark.parametrize(
    ('name', 'broken'),
    [('full', None), ('full', 'close'), ('exact', None), ('exact', 'end_offloading')],
)
def test_nothing_stays_pinned_or_allocated_after_the_probe(tmp_path, monkeypatch, name, broken):
    monkeypatch.setattr(choice, 'exact_remedies', lambda device: [(Offload(),)])
    if broken == 'end_offloading':
        monkeypatch.setattr(sandbox, broken, lambda: None)
    elif broken == 'close':
        kept = []
        monkeypatch.setattr(sandbox.Sandbox, broken, lambda self: kept.append(self))
    cfg = recipe(dict(type=Held), optimizer='AdamW')
    cfg.model.update(width=64, depth=8)
    cfg.train_dataloader.dataset.side, cfg.train_cfg.max_iters = 128, 2
    cfg.default_hooks.checkpoint = None
    limit = torch.cuda.memory_reserved() + 300 * MIB
    run = Run(with_hook(cfg, mode=name, base_batch_size=8, memory_limit=limit), tmp_path)
    allocated, pinned = hook_of(run, Held).growth
    assert (allocated > 0) == (broken == 'close'), allocated
    # torch keeps a few pinned bytes for reading scalars.
    assert (pinned > MIB) == (broken == 'end_offloading'), pinned
