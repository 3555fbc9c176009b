"""Each remedy gives the bits of the plain step, on the models that trip up checkpointing."""

import gc
import os
import random
import weakref
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmadapt._core.errors import AdaptError
from mmadapt._engine.patch import stand_in_parameters
from mmadapt._memory import host
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._state.backup import backup_bytes
from mmadapt._step import offload_stores, repeats
from mmadapt._step.remedies import exact_remedies, parse_remedy, stronger_remedies

CPU = torch.device('cpu')
REMEDIES = ['recompute 30%', 'recompute 60%', 'recompute 100%', 'recompute and offload', 'offload']
DEVICES = ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)]
WIDTH, ROWS = 64, 512  # an activation is 128 KiB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.relu = nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)

    def branch(self, x):
        return self.second(self.relu(self.norm(self.first(x))).tanh())

    def forward(self, x):
        return self.relu(self.branch(x).add_(x))


class Draws(Block):
    def forward(self, x):
        scale = random.random() + np.random.rand()
        x = nn.functional.rrelu(nn.functional.dropout(x * scale), training=True)
        return self.branch(x).tanh()


class OverwritesItsInput(Block):
    def forward(self, x):
        return self.branch(x.mul_(0.9))


class LeavesItsInputUnsaved(Block):
    def forward(self, x):
        return self.branch(x + 1).tanh()


class ReadsItsState(Block):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.spectral_norm(self.first) if random.random() < 0.5 else self.first
        self.register_buffer('shift', torch.zeros(()))
        self.register_buffer('calls_so_far', torch.zeros(()))
        self.calls, self.history, self.gain = 0, [], torch.ones(())

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.calls_so_far = torch.tensor(float(self.calls + len(self.history)))
        shift = self.shift.add_(0.1) + self.gain.mul_(0.9).to(x.device) + self.calls_so_far
        return self.branch(x + shift).tanh()


class Checkpoints(Block):
    reentrant = False

    def forward(self, x):
        return checkpoint(self.branch, x, use_reentrant=self.reentrant).tanh()


class CheckpointsReentrantly(Checkpoints):
    reentrant = True


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(WIDTH, 2, 0.1), nn.LayerNorm(WIDTH)

    def forward(self, x):
        tokens = self.norm(x).view(8, -1, WIDTH).transpose(0, 1)
        mixed, _ = self.attention(tokens, tokens, value=tokens)
        return x + mixed.transpose(0, 1).reshape(x.shape)


class TakesAGradient(Block):
    def forward(self, x):
        y = self.second(self.first(x).tanh()).tanh()
        return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class WritesItsWeights(Block):
    def forward(self, x):
        with torch.no_grad():
            self.first.weight.mul_(0.9)
        return self.branch(x)


class WritesItsWeightsData(Block):
    def forward(self, x):
        self.first.weight.data.mul_(0.9)
        return self.branch(x)


class HooksOnce(Block):
    is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.is_hooked = True
            self.first.weight.register_hook(lambda gradient: gradient / 2)
        return super().forward(x)


class DropsRows(Block):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        kept = torch.rand(len(x), 1, generator=self.generator) > 0.01
        return super().forward(x * kept.to(x.device))


class Net(nn.Module):
    def __init__(self, block=Block, depth=4):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        return self.body(self.stem(x)).float().square().mean()

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class WritesAfterwards(Net):
    def body(self, x):
        for block in self.blocks:
            x += block(x)
        return x


class SharesItsBlocks(Net):
    def body(self, x):
        return super().body(x) + super().body(x[:, :].flip(0))


class CheckpointsAround(Net):
    def body(self, x):
        return checkpoint(super().body, x, use_reentrant=False)


class MapsItsBlocks(Net):
    def body(self, x):
        x = torch.vmap(self.blocks[0].first)(x.view(8, -1, WIDTH)).view(x.shape)
        return super().body(x)


def layers():
    kinds = (lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.BatchNorm1d(WIDTH), lambda: nn.ReLU(True))
    order = iter(kinds * 4)
    return Net(lambda: next(order)(), depth=12)


MODELS = {
    'residual': Net,
    'bare layers': layers,
    'draws': lambda: Net(Draws),
    'overwritten input': lambda: Net(OverwritesItsInput),
    'input written afterwards': lambda: WritesAfterwards(LeavesItsInputUnsaved),
    'state': lambda: SharesItsBlocks(ReadsItsState),
    'own checkpoint': lambda: Net(Checkpoints),
    'own reentrant checkpoint': lambda: Net(CheckpointsReentrantly),
    'checkpoint around': CheckpointsAround,
    'attention': lambda: Net(Attends),
    'gradient in forward': lambda: Net(TakesAGradient),
    'written weights': lambda: Net(WritesItsWeights),
    'written data': lambda: Net(WritesItsWeightsData),
    'hook set once': lambda: Net(HooksOnce),
    'own generator': lambda: Net(DropsRows),
    'scripted': lambda: Net(lambda: torch.jit.script(nn.Linear(WIDTH, WIDTH))),
}


if torch.__version__ >= (2, 2):  # Before, vmap refused every remedy, which is then one that failed.
    MODELS['vmap'] = MapsItsBlocks


def applied(model, *remedies):
    stack = ExitStack()
    for remedy in remedies:
        stack.enter_context(parse_remedy(remedy).applied(model))
    return stack


def outcome(make_model, *remedies, autocast=False, device='cpu'):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = make_model().to(device)
    for _ in range(2):
        with applied(model, *remedies):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = model(torch.randn(ROWS, WIDTH, device=device))
            loss.backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    draws = torch.tensor([random.random(), np.random.rand(), torch.rand((), device=device).item()])
    return [loss.detach(), draws, *gradients, *model.state_dict().values()]


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('autocast', [False, True])
@pytest.mark.parametrize('name', MODELS)
def test_gradients_buffers_and_later_draws_are_those_of_the_plain_step(name, autocast, device):
    options = dict(autocast=autocast and name not in ('draws', 'scripted'), device=device)
    expected = outcome(MODELS[name], **options)
    for remedy in REMEDIES:
        assert_same(outcome(MODELS[name], remedy, **options), expected)


def test_a_compiled_step_can_be_recomputed():
    def gradients(*remedies):
        def step(x):
            model(x).backward()

        torch.manual_seed(0)
        model = Net(depth=2)
        with applied(model, *remedies):
            torch.compile(step, backend='eager')(torch.randn(ROWS, WIDTH))
        return [parameter.grad for parameter in model.parameters()]

    assert_same(gradients('recompute 30%'), gradients())


def activations_alive(*remedies, make_model=lambda: Net(depth=8)):
    """How many storages of an activation's size are held between forward and backward."""
    model, storages = make_model(), []

    def note(module, inputs, output):
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(output.untyped_storage()))

    with applied(model, *remedies):
        with nn.modules.module.register_module_forward_hook(note):
            loss = model.body(model.stem(torch.randn(ROWS, WIDTH))).exp().exp().sum()
        alive = len({each.cdata for each in storages if not each.expired()})
        loss.backward()
    return alive


def test_each_remedy_holds_less_than_the_one_before():
    plain = activations_alive()
    some, most, everything, both, offload = map(activations_alive, REMEDIES)
    assert plain > some > most > everything > both >= offload
    assert everything <= plain / 3


def test_bare_layers_are_recomputed_in_runs():
    plain = activations_alive(make_model=layers)
    assert activations_alive('recompute', make_model=layers) <= plain / 2


def test_the_layers_of_a_block_that_overwrites_its_input_are_recomputed_from_then_on():
    model = Net(OverwritesItsInput)
    first, second = (activations_alive('recompute', make_model=lambda: model) for _ in range(2))
    assert second < first


@pytest.mark.parametrize('inner', REMEDIES)
@pytest.mark.parametrize('outer', REMEDIES)
def test_nested_remedies_act_as_the_stronger(outer, inner):
    stronger = max(outer, inner, key=REMEDIES.index)
    assert activations_alive(outer, inner) == activations_alive(stronger)
    assert_same(outcome(Net, outer, inner), outcome(Net))


def test_only_stronger_remedies_are_offered_inside_another():
    assert stronger_remedies(CPU) == exact_remedies(CPU)
    with applied(Net(), 'recompute'):
        assert stronger_remedies(CPU) == [(parse_remedy('offload'),)]


@pytest.mark.parametrize('remedy', REMEDIES)
def test_no_trace_is_left_even_without_the_garbage_collector(remedy):
    model, x = Net(), torch.randn(ROWS, WIDTH)
    before = [set(vars(module)) for module in model.modules()], os.listdir('/proc/self/fd')
    gc.disable()
    try:
        with stand_in_parameters(model, model.parameters()), applied(model, remedy):
            with torch.no_grad():
                model(x)
            model(x)  # a graph that is dropped
            model(x).backward()
        storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
        del x
        assert storage.expired()
    finally:
        gc.enable()
    assert ([set(vars(m)) for m in model.modules()], os.listdir('/proc/self/fd')) == before
    assert all(parameter.grad is None for parameter in model.parameters())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize('remedy', REMEDIES)
def test_a_retained_graph_can_be_walked_twice(remedy):
    def gradients(*remedies):
        torch.manual_seed(0)
        model = Net()
        with applied(model, *remedies):
            loss = model(torch.randn(ROWS, WIDTH))
            loss.backward(retain_graph=True)
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same(gradients(remedy), gradients())


@pytest.mark.parametrize('remedy', REMEDIES)
def test_a_write_that_autograd_forbids_still_raises(remedy):
    with pytest.raises(RuntimeError, match='modified by an inplace operation'):
        outcome(lambda: WritesAfterwards(Block), remedy)


def test_a_norm_with_large_statistics_that_is_called_twice_is_recomputed():
    def step(*remedies):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8192), nn.BatchNorm1d(8192), nn.Tanh())
        with ExitStack() as stack:
            for remedy in remedies:
                stack.enter_context(parse_remedy(remedy).applied(model))
            (model(torch.randn(4, 4)) * model(torch.randn(4, 4))).sum().backward()
        return [each.grad for each in model.parameters()], [*model.buffers()]

    torch.testing.assert_close(step('recompute'), step(), rtol=0, atol=0)


def test_a_hook_inside_a_block_fires_once():
    def make_model():
        model = Net()
        model.blocks[1].norm.register_forward_hook(lambda *_: calls.append(1))
        return model

    calls = []
    outcome(make_model, 'recompute')
    assert len(calls) == 2


OUTSIDE_THE_MODEL = torch.Generator()


def test_a_block_that_cannot_repeat_itself_fails_once_and_is_then_left_alone():
    class Noisy(Block):
        def forward(self, x):
            return self.branch(x + torch.randn(x.shape, generator=OUTSIDE_THE_MODEL))

    def gradient(*remedies):
        OUTSIDE_THE_MODEL.manual_seed(0)
        model.zero_grad()
        with applied(model, *remedies):
            model(torch.ones(ROWS, WIDTH)).backward()
        return model.stem.weight.grad

    model = Net(Noisy, depth=1)
    with pytest.raises(RuntimeError, match='Noisy gave another result') as caught:
        gradient('recompute')
    assert is_out_of_memory(caught.value)
    assert torch.equal(gradient('recompute'), gradient())


class HidesItsNoise(Block):
    """Its output shows nothing of its draws, but its gradients do."""

    def forward(self, x):
        noise = torch.rand(x.shape, generator=OUTSIDE_THE_MODEL) * NOISE[0]
        return x + 0 * self.branch(x + noise)


class ClampsBetweenBlocks(Net):
    def body(self, x):
        for block in self.blocks:
            x = block(x)
            x.data.clamp_(-0.5, 0.5)
        return x


NOISE = [1]


@pytest.mark.parametrize(
    'make_model',
    [
        lambda: Net(HidesItsNoise),
        ClampsBetweenBlocks,
        lambda: ClampsBetweenBlocks(LeavesItsInputUnsaved, depth=1),
    ],
)
def test_what_does_not_come_back_bit_for_bit_is_a_remedy_that_failed(make_model):
    with pytest.raises(RuntimeError, match='gave another result') as caught:
        outcome(make_model, 'recompute')
    assert is_out_of_memory(caught.value)


def test_once_a_block_is_shown_to_repeat_the_host_does_not_wait_for_it(monkeypatch):
    """Simulated: the CPU is treated as a device for which the host would have to wait."""
    model, reads, warnings = Net(HidesItsNoise), [], []
    monkeypatch.setattr(repeats, '_NEVER_WAITED_FOR', ())
    monkeypatch.setattr(repeats, 'print_log', lambda text, **_: warnings.append(text))

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads[-1] += func.__name__ in ('item', 'equal', '__bool__')
            return func(*args, **kwargs or {})

    item = torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, 'item', lambda t: reads.append(reads.pop() + 1) or item(t))
    monkeypatch.setitem(globals(), 'NOISE', [0])
    for step in range(5):
        NOISE[0] = int(step == 4)
        reads.append(0)
        with applied(model, 'recompute'), Reads():
            model(torch.randn(ROWS, WIDTH)).backward()
        assert len(warnings) == (step == 4)
    assert reads[0] and reads[3:] == [0, 0] and 'may be slightly wrong' in warnings[0]


def test_a_model_that_uses_torch_func_is_a_remedy_that_failed():
    with (
        pytest.raises(RuntimeError, match='cannot run with offload') as caught,
        applied(Net(), 'offload'),
    ):
        torch.func.grad(torch.sin)(torch.ones(()))
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize('fault', ['bound', 'full disk', 'tmpfs'])
def test_no_room_for_the_file_is_a_remedy_that_failed(monkeypatch, fault):
    if fault == 'bound':
        monkeypatch.setattr(offload_stores, 'LARGEST_SHARE', 1e-9)
    elif fault == 'tmpfs':
        monkeypatch.setattr(host, 'is_on_disk', lambda folder: False)
    else:
        full = open('/dev/full', 'r+b')  # noqa: SIM115
        monkeypatch.setattr(offload_stores.tempfile, 'TemporaryFile', lambda **_: full)
    with pytest.raises(RuntimeError, match='TMPDIR') as caught:
        outcome(Net, 'offload')
    assert is_out_of_memory(caught.value)
    assert fault != 'full disk' or full.closed


@pytest.mark.gpu
def test_tensors_that_span_slabs_come_back_and_a_full_host_is_a_remedy_that_failed(monkeypatch):
    monkeypatch.setattr(offload_stores, 'SLAB_BYTES', 50_000)
    monkeypatch.setattr(offload_stores, '_MOST_BYTES_IN_FLIGHT', 0)
    assert_same(outcome(Net, 'offload', device='cuda'), outcome(Net, device='cuda'))
    offload_stores.release_pinned_memory()
    monkeypatch.setattr(host, 'free_bytes', lambda: 200_000)
    with pytest.raises(RuntimeError, match="host's memory") as caught:
        outcome(Net, 'offload', device='cuda')
    assert is_out_of_memory(caught.value)


def test_remedies_are_values_that_are_read_back_from_their_names():
    for remedy in (*(each for rung in exact_remedies(CPU) for each in rung), *REMEDIES):
        assert str(parse_remedy(str(remedy))) == str(remedy)
    assert len({parse_remedy(text) for text in (' Recompute  100 %\r\n', 'recompute')}) == 1


@pytest.mark.parametrize('text', ['', 'recompute 0%', 'recompute 101%', 'recompute 0.5', None])
def test_other_text_is_refused(text):
    with pytest.raises(AdaptError, match='is not a remedy'):
        parse_remedy(text)


def test_the_size_of_the_backups():
    model, batch = nn.BatchNorm1d(10), dict(inputs=torch.zeros(100), mask=np.zeros(7, np.uint8))
    assert backup_bytes(model, batch, accumulates=False) == (2 * 40 + 8) + 400 + 7
    assert backup_bytes(model, batch, accumulates=True) == (2 * 40 + 8) + 400 + 7 + 2 * 40
