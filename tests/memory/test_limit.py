import multiprocessing
import resource

import pytest
import torch
from torch import nn

from mmadapt._memory.limit import enforce_memory_limit
from mmadapt._memory.oom import MemoryLimitError, is_out_of_memory
from tests.recovery.toy import host_bytes

CPU = torch.device('cpu')
MIB = 2**20


class Hoard(nn.Module):
    """Keeps 40 MiB more at each call, in forward or in backward."""

    def __init__(self, in_backward):
        super().__init__()
        self.in_backward = in_backward
        self.kept = []

    def keep(self, *_):
        self.kept.append(torch.ones(40 * MIB, dtype=torch.uint8))

    def forward(self, x):
        x = x * 2
        if self.in_backward:
            x.register_hook(self.keep)
        else:
            self.keep()
        return x


@pytest.mark.parametrize('in_backward', [False, True])
def test_it_stops_at_the_module_that_crosses(in_backward):
    hoard = Hoard(in_backward)
    x = torch.ones(1, requires_grad=True)
    x.sum().backward()
    with (
        pytest.raises(MemoryLimitError),
        enforce_memory_limit(CPU, host_bytes('VmRSS') + 100 * MIB),
    ):
        nn.Sequential(*[hoard] * 10)(x).backward()
    assert len(hoard.kept) == 3


def test_one_huge_allocation_is_refused_before_it_is_touched():
    limit = host_bytes('VmRSS') + 100 * MIB
    with pytest.raises(RuntimeError) as caught, enforce_memory_limit(CPU, limit):
        torch.empty(2**30 + 64 * MIB * torch.get_num_threads(), dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


def test_everything_is_put_back_after_a_failure_on_entry():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(MemoryLimitError, match='limit of 1 MiB'), enforce_memory_limit(CPU, MIB):
        pass
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
    assert not nn.modules.module._global_forward_hooks


def test_results_are_bit_identical_and_the_graph_outlives_the_context():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Linear(6, 2))
    x = torch.randn(2, 3, 8, 8)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    with enforce_memory_limit(CPU, 2**40):
        loss = model(x).sum()
    actual = torch.autograd.grad(loss, list(model.parameters()))
    assert all(map(torch.equal, actual, expected))
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_a_forked_worker_does_not_inherit_the_limit():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with enforce_memory_limit(CPU, 2**40), multiprocessing.get_context('fork').Pool(1) as pool:
        assert resource.getrlimit(resource.RLIMIT_DATA) != before
        assert pool.apply(resource.getrlimit, (resource.RLIMIT_DATA,)) == before


def test_an_unsupported_device_is_named():
    guard = enforce_memory_limit(torch.device('mps'), MIB)
    with pytest.raises(ValueError, match="cannot be enforced on 'mps'"), guard:
        pass


def test_a_crossing_outside_any_module_is_caught_on_exit():
    kept = []
    with pytest.raises(MemoryLimitError), enforce_memory_limit(CPU, host_bytes('VmRSS') + 20 * MIB):
        kept.append(torch.ones(40 * MIB, dtype=torch.uint8))
