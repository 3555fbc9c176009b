"""What a run changes outside ``state_dict`` comes back, or is named."""

import itertools
import random
import signal
import uuid
import weakref
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from torch import nn

from mmadapt._resume.changes.values import Packed, refill, unpack
from tests.faults import jobs
from tests.faults.jobs import HOOK, At, Job, Samples, assert_same_weights, loader, send

KILL, TERM = send(signal.SIGKILL), send(signal.SIGTERM)


class Ramp:
    __slots__ = ('steps',)


class Reading:
    def __init__(self, loss):
        self.loss = loss


class Stateful(jobs.Net):
    """Its loss depends on state in each kind of place."""

    calls = 0

    def __init__(self, threshold=0.5):
        super().__init__()
        self.threshold, self.size, self.history = threshold, (4, 4), []
        self.counts, self.ramp, self.random = {}, Ramp(), np.random.RandomState(0)
        self.mean, self.last, self.factor = torch.zeros(()), None, 1.0
        self.register_buffer('peak', torch.zeros(()), persistent=False)
        self.ramp.steps = ticks = 0

        def tick():
            nonlocal ticks
            return (ticks := ticks + 1)

        self.tick = tick

    def parse_losses(self, losses):
        loss = losses['loss_fit']
        type(self).calls += 1
        self.ramp.steps += 1
        self.history.append(np.float32(loss.item()))
        self.counts[len(self.history)] = self.counts.get(len(self.history), 0) + 1
        if len(self.history) == 4:
            self.threshold, self.history = float(np.median(self.history)), []
            self.size = (self.size[0] + 1, 4)
        self.mean.lerp_(loss.detach(), 0.3)
        self.peak = torch.maximum(self.peak, loss.detach())
        terms = [self.calls, self.ramp.steps, self.tick(), *self.counts.values(), *self.size]
        terms += [
            self.threshold,
            self.random.rand(),
            self.mean,
            self.peak,
            self.last[0].loss if self.last else 0,
        ]
        self.last = [Reading(loss.detach())]
        return super().parse_losses(dict(loss=loss * self.factor * (1 + sum(terms) / 500)))


class Curriculum(Hook):
    """A user's hook with counters, a teacher, and a freeze that it makes once."""

    def __init__(self):
        self.epochs = self.steps = self.validated = 0
        self.is_frozen = self.is_epoch_new = False
        self.teacher = nn.Linear(6, 16)

    def before_train(self, runner):
        self.model = getattr(runner.model, 'module', runner.model)

    def before_train_epoch(self, runner):
        self.epochs, self.is_epoch_new = self.epochs + 1, True

    def after_train_iter(self, runner, **_):
        self.steps += 1 + self.is_epoch_new + get_rank()
        self.is_epoch_new = False
        self.teacher.weight.data.copy_(self.model.layers[0].weight)
        if self.steps > 3 and not self.is_frozen and runner.world_size == 1:
            self.is_frozen = True
            self.model.layers[3].bias.requires_grad_(False)

    def before_train_iter(self, runner, **_):
        taught = self.teacher.weight.sum().item() if self.steps else 0
        self.model.factor = 1 + (self.epochs + self.steps + self.validated + taught) / 100

    def after_val_iter(self, runner, **_):
        self.validated += 1


@pytest.mark.parametrize('setup', ['epochs', 'iterations', 'ranks'])
def test_the_state_of_a_model_and_of_a_users_hook_comes_back(tmp_path, setup):
    def run(folder, *hooks):
        options = dict(ranks=2, train_dataloader=loader(Samples(48))) if setup == 'ranks' else {}
        options.update(jobs.by_iteration() if setup == 'iterations' else {})
        return Job(folder, Curriculum(), *hooks, model=Stateful, **options)

    stops = At(2, TERM), At(6, TERM, 'after_val_iter'), At(13, KILL)
    for stop in stops[setup == 'ranks' :]:
        assert run(tmp_path, HOOK, stop).codes[0] in (143, -9)
    last = run(tmp_path, HOOK)
    assert_same_weights(last, run(tmp_path / 'whole'))
    assert 'Restoring what the run had changed: model.' in last.log
    assert 'not restored' not in last.log and 'afresh' not in last.log


def test_the_record_holds_only_what_safe_loading_takes(tmp_path):
    Job(tmp_path, HOOK, Curriculum(), At(8, TERM), model=Stateful)
    checkpoint = torch.load(tmp_path / 'interrupted.pth', weights_only=False)
    torch.save(checkpoint['mmadapt_progress']['changes'], tmp_path / 'changes')
    assert 'model.threshold' in torch.load(tmp_path / 'changes', weights_only=True)['values']


def test_an_edit_of_a_first_value_wins(tmp_path):
    def show(runner):
        print('>>', runner.model.threshold, runner.model.size)

    Job(tmp_path, HOOK, At(4, TERM), model=Stateful)
    job = Job(tmp_path, HOOK, At(5, show), model=lambda: Stateful(threshold=0.25))
    assert '>> 0.25 (5, 4)' in job.log
    assert 'a value for model.threshold, but this run sets that up in another way' in job.log


def test_early_stopping_starts_afresh_for_another_metric(tmp_path):
    class Both(jobs.Error):
        def compute_metrics(self, results):
            return dict(error=0, other=1)

    def run(monitor, *hooks):
        stop = dict(type='EarlyStoppingHook', monitor=monitor, rule='less', patience=1)
        options = dict(val_evaluator=dict(type=Both), train_cfg=dict(by_epoch=True, max_epochs=9))
        return Job(tmp_path, HOOK, stop, *hooks, **options)

    run('toy/error', At(7, TERM))
    assert run('toy/other').steps[-1] == 17


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, values):
        self.calls += self.training
        return values / (2 + self.calls / 10)


class Swaps(Hook):
    """At an epoch that only its own count knows, and with a flag."""

    def __init__(self, after=1):
        self.after, self.epochs, self.has_swapped = after, 0, False

    def before_train_epoch(self, runner):
        if self.epochs == self.after and not self.has_swapped:
            runner.model.layers[2], self.has_swapped = Halves(), True
            runner.model.layers[3].bias.data.zero_()
        self.epochs += 1


def test_a_users_switch_is_made_again(tmp_path):
    for stop in (At(8, TERM), At(13, KILL), At(14, TERM)):
        Job(tmp_path, HOOK, Swaps(), stop)
    last = Job(tmp_path, HOOK, Swaps())
    assert_same_weights(last, Job(tmp_path / 'whole', Swaps()))
    assert 'afresh' not in last.log


def test_an_edit_calls_a_switch_off(tmp_path):
    def show(runner):
        print('>>', type(runner.model.layers[2]).__name__)

    Job(tmp_path, HOOK, Swaps(), At(14, TERM))
    assert '>> Dropout' in Job(tmp_path, HOOK, Swaps(after=5), At(15, show)).log


class Attaches(Hook):
    is_attached = False

    def before_train_iter(self, runner, **_):
        if not self.is_attached:
            self.is_attached = True
            runner.model.layers.register_forward_hook(lambda *args: args[-1] / 2)


class Reads(Hook):
    def __init__(self):
        self.is_open, self.numbers = False, (number for number in itertools.count())

    def before_train_iter(self, runner, **_):
        if not self.is_open:
            self.is_open, self.name = True, uuid.uuid4()
        assert self.name


def test_what_cannot_be_stored_is_named_and_no_flag_claims_it(tmp_path):
    first = Job(tmp_path, HOOK, Attaches(), Reads(), At(8, TERM))
    assert first.log.count('cannot hold model.layers, Reads.name, Reads.numbers') == 1
    last = Job(tmp_path, HOOK, Attaches(), Reads())
    assert 'model.layers, Reads.name, Reads.numbers, Attaches.is_attached.' in last.log
    assert_same_weights(last, Job(tmp_path / 'whole', Attaches()))


def test_odd_objects_and_a_hook_that_saves_its_own_dict(tmp_path):
    class Odd(jobs.Net):
        def __init__(self):
            super().__init__()
            self.scripted = torch.jit.script(nn.BatchNorm1d(2, affine=False))
            self.owners = [weakref.proxy(self)]
            self.seen = dict.fromkeys(range(250), 0)

        def parse_losses(self, losses):
            self.seen[len(self.seen)] = 1
            return super().parse_losses(dict(loss=losses['loss_fit'] * len(self.seen) / 250))

    class SavesItself(Hook):
        def before_train_epoch(self, runner):
            self.epoch = runner.epoch

        def before_save_checkpoint(self, runner, checkpoint):
            checkpoint['own'] = dict(vars(self))

    for stop in (At(2, TERM), At(8, TERM)):
        first = Job(tmp_path, HOOK, SavesItself(), stop, model=Odd)
        assert 'Saved' in first.log and 'cannot hold' not in first.log, first.log
    assert_same_weights(Job(tmp_path, HOOK, model=Odd), Job(tmp_path / 'whole', model=Odd))


@pytest.mark.parametrize('declared', [{}, dict(keeps_state_on_resume=True)])
def test_a_recorder_starts_afresh_unless_it_asks_not_to(tmp_path, declared):
    class Recorder(type('Declared', (Hook,), declared)):
        def __init__(self):
            self.iterations = []

        def after_train_iter(self, runner, **_):
            self.iterations.append(runner.iter)

        def after_train(self, runner):
            print('>> from', self.iterations[0])

    Job(tmp_path, HOOK, Recorder(), At(8, TERM))
    log = Job(tmp_path, HOOK, Recorder()).log
    assert ('>> from 0' in log) == bool(declared)
    assert ('What Recorder had collected starts afresh' in log) != bool(declared)


def test_a_hook_may_decline(tmp_path):
    class Declines(Hook):
        keeps_state_on_resume = False
        steps = 0

        def after_train_iter(self, runner, **_):
            self.steps += 1

        def after_train(self, runner):
            print('>>', self.steps)

    Job(tmp_path, HOOK, Declines(), At(8, TERM))
    assert '>> 9' in Job(tmp_path, HOOK, Declines()).log


@pytest.mark.parametrize(
    'value',
    [
        (1, [2.5, 'a', None], {3}, frozenset({(1, 2)}), b'\xff', torch.Size([2]), torch.half),
        deque([1], maxlen=3),
        Counter(a=2),
        defaultdict(list, {(1, 2): [np.int64(3), np.float16(0.1), np.bool_(True)]}),
        [np.arange(6).reshape(2, 3).T, np.array(['a', 'bc']), np.zeros(0), np.array(1.5)],
        [torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), torch.zeros(0, 4)],
    ],
)
def test_values_keep_their_types(value):
    packed = Packed(value)
    found = unpack(packed.to_plain(), torch.device('cpu'))
    assert repr(found) == repr(value) and Packed(found).checksum() == packed.checksum()


@pytest.mark.parametrize('make', [random.Random, np.random.default_rng, torch.Generator])
def test_generators_are_put_back_in_place(make):
    used, other = make(), make()
    if make is torch.Generator:
        used.seed()
    assert refill(other, unpack(Packed(used).to_plain(), torch.device('cpu')))
    assert Packed(other).checksum() == Packed(used).checksum()
