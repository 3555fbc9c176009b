"""Modules with random nests of state, under each user of the walk."""

import array
import random
from collections import OrderedDict, defaultdict, deque
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmadapt._state.backup import ModuleBackup
from mmadapt._state.frozen import MOST_COPIED_ELEMENTS
from mmadapt._state.snapshot import Snapshot
from mmadapt._state.tensors import SpillFile, checksums
from mmadapt._step.remedies import Recompute
from mmadapt._step.virtual_ranks.state import DeviceStates

SEEDS = range(25)
CALLS = []


class Slotted:
    __slots__ = ('held',)


def in_place(value, change, read):
    """A leaf is a value, and what to do with it in a forward pass: it returns the next value."""
    return value, lambda held: (change(held), held)[1], read


def tensor_leaf(tensor):
    return in_place(tensor, lambda t: t.data.add_(1), lambda t: t.flatten()[0].item())


LEAVES = [
    lambda: (0, lambda n: n + 1, float),
    lambda: (torch.zeros(2), lambda t: t + 1, lambda t: t[0].item()),
    lambda: in_place(torch.zeros(3), lambda t: t.add_(1), lambda t: t[0].item()),
    lambda: tensor_leaf(torch.zeros(2**15)),
    lambda: tensor_leaf(nn.Parameter(torch.zeros(3), requires_grad=False)),
    lambda: tensor_leaf(nn.Parameter(torch.zeros(MOST_COPIED_ELEMENTS + 1), requires_grad=False)),
    lambda: in_place(np.zeros(3), lambda a: np.add(a, 1, out=a), lambda a: a[0]),
    lambda: in_place([], lambda items: items.append(1), len),
    lambda: in_place(set(), lambda items: items.add(len(items)), len),
    lambda: in_place(deque([0], 2), lambda items: items.append(items[-1] + 1), lambda d: d[-1]),
    lambda: in_place(array.array('i'), lambda items: items.append(1), len),
    lambda: in_place(defaultdict(int), lambda d: d[len(d)], len),
    lambda: in_place(random.Random(0), lambda g: g.random(), lambda g: g.getstate()[1][-1] % 624),
    lambda: in_place(np.random.RandomState(0), lambda g: g.rand(), lambda g: g.get_state()[2]),
    lambda: in_place(
        np.random.default_rng(0), lambda g: g.random(),
        lambda g: g.bit_generator.state['state']['state'] % 97,
    ),
    lambda: in_place(
        torch.Generator().manual_seed(0), lambda g: torch.rand(1, generator=g),
        lambda g: g.get_state()[:32].sum().item(),
    ),
]  # fmt: skip


def by_item(holder, key):
    return lambda value: (holder, lambda h: h[key], lambda h, v: h.__setitem__(key, v), value)


def by_attribute(holder):
    return lambda value: (holder, lambda h: h.held, lambda h, v: setattr(h, 'held', v), value)


def in_buffer(value):
    module = nn.Module()
    if type(value) is torch.Tensor:
        module.register_buffer('held', value)
    return by_attribute(module)(value)


def in_closure(value):
    def access(*new):
        nonlocal value
        (value,) = new or (value,)
        return value

    return (access,), lambda h: h[0](), lambda h, v: h[0](v), value


def in_class(value):
    instance = type('Counter', (), {})()
    return instance, lambda h: h.held, lambda h, v: setattr(type(h), 'held', v), value


def in_tuple(value):
    return ([value],), lambda h: h[0][0], lambda h, v: h[0].__setitem__(0, v), value


HOLDERS = [
    lambda value: by_item({}, 'key')(value),
    lambda value: by_item(OrderedDict(), 3)(value),
    lambda value: by_item([None, None], 1)(value),
    lambda value: by_item(deque([None]), 0)(value),
    lambda value: by_attribute(SimpleNamespace())(value),
    lambda value: by_attribute(Slotted())(value),
    lambda value: by_attribute(nn.ReLU())(value),
    *(in_buffer, in_closure, in_class, in_tuple),
]


def nest(rng, depth):
    if not depth:
        return rng.choice(LEAVES)()
    value, advance, read = nest(rng, depth - 1)
    holder, get, put, _ = rng.choice(HOLDERS)(value)
    put(holder, value)
    return in_place(holder, lambda h: put(h, advance(get(h))), lambda h: read(get(h)))


class Block(nn.Module):
    """Its output depends on its state, which each forward pass advances."""

    def __init__(self, seed):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        rng = random.Random(seed)
        self.ways = []
        for at in range(4):
            value, advance, read = nest(rng, rng.randrange(4))
            setattr(self, f'nest{at}', value)
            self.ways.append((f'nest{at}', advance, read))

    def state(self):
        return [read(getattr(self, name)) for name, _, read in self.ways]

    def forward(self, inputs):
        CALLS.append(1)
        for name, advance, _ in self.ways:
            setattr(self, name, advance(getattr(self, name)))
        return (self.linear(inputs).sin() * (1 + sum(self.state()) % 7)).sin()


INPUTS = torch.linspace(-1, 1, 128 * 64).view(128, 64)


def model_of(seed):
    torch.manual_seed(seed)
    return nn.ModuleList([Block(seed)])


def state_after(steps, seed):
    (block,) = model_of(seed)
    for _ in range(steps):
        block(INPUTS)
    return block.state()


@pytest.mark.parametrize('seed', SEEDS)
def test_a_pass_changes_every_nest(seed):
    assert all(a != b for a, b in zip(state_after(0, seed), state_after(1, seed)))


@pytest.mark.parametrize('seed', SEEDS)
def test_the_probe_leaves_no_trace(seed):
    model = model_of(seed)
    with closing(SpillFile()) as file:
        snapshot = Snapshot({'model': model}, file)
        for _ in range(2):
            model[0](INPUTS)
            assert snapshot.restore() == []
            assert model[0].state() == state_after(0, seed)


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize('on_host', [False, True])
def test_a_failed_attempt_leaves_no_trace(seed, on_host):
    model = model_of(seed)
    cache = {}
    for step in range(3):
        backup = ModuleBackup(model, on_host, cache)
        model[0](INPUTS)
        assert backup.try_to_restore() == []
        assert model[0].state() == state_after(step, seed)
        model[0](INPUTS)


@pytest.mark.parametrize('seed', SEEDS)
def test_recomputing_advances_the_state_once(seed):
    plain, recomputed = model_of(seed), model_of(seed)
    CALLS.clear()
    for _ in range(2):
        (plain[0](INPUTS) + plain[0](INPUTS * 2)).sum().backward()
        with Recompute().applied(recomputed):
            (recomputed[0](INPUTS) + recomputed[0](INPUTS * 2)).sum().backward()
    assert len(CALLS) == 4 + 2 * 4
    assert recomputed[0].state() == plain[0].state()
    assert torch.equal(recomputed[0].linear.weight.grad, plain[0].linear.weight.grad)


@pytest.mark.parametrize('seed', SEEDS)
def test_each_virtual_rank_advances_its_own_state(seed):
    model = model_of(seed)
    states = DeviceStates(model)
    for step in (1, 2, 3):
        states.begin_iteration()
        for rank in (3, 2, 1):
            with states.as_rank(rank):
                model[0](INPUTS)
                assert model[0].state() == state_after(step, seed)
        with states.as_rank(0):
            model[0](INPUTS)
        states.end_iteration()
        assert model[0].state() == state_after(step, seed)


def test_a_frozen_backbone_is_not_copied_at_every_step():
    model = nn.Sequential(nn.Linear(512, 512, bias=False).requires_grad_(False), nn.Linear(2, 2))
    cpu, before = torch.device('cpu'), model[0].weight.clone()
    assert [ModuleBackup(model).bytes_on(cpu) for _ in range(2)] == [0, 0]
    backup = ModuleBackup(model)
    model[0].weight.data.mul_(0.5)
    assert backup.try_to_restore() == []
    assert torch.equal(model[0].weight, before)
    assert ModuleBackup(model).bytes_on(cpu) == before.nbytes


def test_what_cannot_be_copied_is_named(monkeypatch):
    monkeypatch.setattr('mmadapt._state.frozen.MOST_FILE_BYTES', 0)
    model = nn.Sequential(nn.Linear(512, 512).requires_grad_(False))
    model[0].schedule = {'ramps': [(step for step in range(9))]}
    backup = ModuleBackup(model)
    model[0].weight.data.mul_(0.5)
    assert backup.try_to_restore() == ["Sequential.0.schedule['ramps'][0]", 'Sequential.0.weight']


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    'change',
    [lambda t: t / 2, torch.neg, lambda t: t.roll(1, 0), lambda t: t.roll(1, 1), torch.zeros_like],
)
def test_a_checksum_shows_changes_that_cancel_in_a_sum(dtype, change):
    tensor = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    before, same, after = checksums([tensor, tensor.clone(), change(tensor)])
    assert before == same != after
