"""The software device against the CPU, and the ways in which it must act as a card does."""

import copy
import threading

import pytest
import torch
from torch import nn

from tests.softgpu import card

pytestmark = [pytest.mark.gpu, card.needs_software]


def test_values_are_the_cpus():
    x = torch.tensor([3.0, -1.0, 3.0, 8.0])
    for op in (
        lambda x: (x * 2).cumsum(0),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.topk(2).values,
        lambda x: x.view(2, 2).inverse(),
        lambda x: x.clone().index_put_((x < 0,), x[0]),
    ):
        result = op(x.cuda())
        assert result.is_cuda and torch.equal(result.cpu(), op(x))


def test_it_refuses_what_a_card_refuses():
    x = torch.ones(3, device='cuda')
    with pytest.raises(RuntimeError, match='same device'):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match='not implemented'):
        x.long()[None] @ x.long()[:, None]
    with card.with_room_for(room := torch.cuda.memory_reserved() + 2**26):
        torch.empty(2**25, dtype=torch.uint8, device='cuda')
        with pytest.raises(torch.cuda.OutOfMemoryError):
            torch.empty(room + 1, dtype=torch.uint8, device='cuda')


def test_draws_follow_cudas_generator_and_leave_the_cpus_alone():
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(5, device='cuda') for _ in range(2))
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(torch.rand(5, device='cuda'), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_host)


@pytest.mark.parametrize(
    ('dtype', 'tolerance'), [(None, 1e-5), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)]
)
def test_a_network_has_the_cpus_gradients_from_autograds_own_thread(dtype, tolerance):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(36, 3)]
    on_host, images, threads = nn.Sequential(*layers), torch.randn(6, 2, 5, 5), []
    on_device = copy.deepcopy(on_host).cuda()
    on_host(images).log_softmax(1).mean().backward()
    with torch.autocast('cuda', dtype, enabled=dtype is not None):
        output = on_device(images.cuda())
        output.register_hook(lambda _: threads.append(threading.get_ident()))
        loss = output.log_softmax(1).mean()
    loss.backward()
    assert output.dtype == (dtype or torch.float32) and threads != [threading.get_ident()]
    for ours, theirs in zip(on_device.parameters(), on_host.parameters()):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=tolerance, rtol=0)


def test_synchronizations_and_pinned_memory_are_counted():
    x, before = torch.ones(4, device='cuda'), card.state.synchronizations
    pinned = torch.empty(2**20, pin_memory=True)
    pinned[:4].copy_(x + 1, non_blocking=True)
    assert card.state.synchronizations == before and card.state.pinned_bytes >= pinned.nbytes
    assert x.sum().item() == 4 and card.state.synchronizations == before + 1


@pytest.mark.parametrize('waits', [True, False])
def test_two_streams_race_unless_one_waits(waits):
    other = torch.cuda.Stream()
    with card.finding_races():
        x = torch.ones(4, device='cuda')
        if waits:
            other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            x.add_(1)
    assert (card.state.races == 0) == waits
