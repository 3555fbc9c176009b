import os
from types import SimpleNamespace

import pytest
import torch

from mmadapt._memory import devices, host
from mmadapt._memory.meters import CudaMeter, meter_for

GIB = 2**30


class SimulatedAllocator:
    """A simulated 24 GiB card, as torch.cuda reports it."""

    def __init__(self, others, context, fraction, is_integrated=0):
        self.is_integrated = is_integrated
        self.outside, self.fraction = others + context, fraction
        self.live = self.reserved = self.peak = 2 * GIB

    def step(self, activations):
        self.reserved = max(self.reserved, self.live + activations)
        self.peak = max(self.peak, self.reserved)

    def mem_get_info(self, device):
        return 24 * GIB - self.outside - self.reserved, 24 * GIB

    def memory_reserved(self, device):
        return self.reserved

    def max_memory_reserved(self, device):
        return self.peak

    def reset_peak_memory_stats(self, device):
        self.peak = self.reserved

    def get_device_properties(self, device):
        return SimpleNamespace(is_integrated=self.is_integrated)

    def empty_cache(self):
        self.reserved = self.live

    def get_per_process_memory_fraction(self, device):
        return self.fraction


def simulated_meter(monkeypatch, **card):
    allocator = SimulatedAllocator(**card)
    for name in vars(SimulatedAllocator):
        if not name.startswith('_') and name != 'step':
            monkeypatch.setattr(torch.cuda, name, getattr(allocator, name), raising=False)
    return allocator, CudaMeter(torch.device('cuda', 0))


@pytest.mark.parametrize(
    ('others', 'fraction', 'available'), [(0, 1.0, 23), (12, 1.0, 11), (0, 0.25, 6), (20, 0.5, 3)]
)
def test_cuda_counts_other_processes_the_context_and_the_fraction(
    monkeypatch, others, fraction, available
):
    allocator, meter = simulated_meter(
        monkeypatch, others=others * GIB, context=GIB, fraction=fraction
    )
    allocator.step(GIB)
    assert meter.available_bytes() == available * GIB


def test_unified_memory_counts_the_page_cache_as_free(monkeypatch):
    _, meter = simulated_meter(monkeypatch, others=20 * GIB, context=0, fraction=1, is_integrated=1)
    monkeypatch.setattr(host, 'free_bytes', lambda: 15 * GIB)
    assert meter.available_bytes() == (15 + 2) * GIB


@pytest.mark.parametrize(
    ('backend', 'visible', 'others', 'available'),
    [
        ('gloo', '3,5', '3', 12),
        ('gloo', '3,5', '5', 22),
        ('gloo', 'MIG-a', 'MIG-b', 22),
        ('nccl', '0', '0', 22),
    ],
)
def test_ranks_that_share_a_card_share_what_is_free(
    monkeypatch, backend, visible, others, available
):
    _, meter = simulated_meter(monkeypatch, others=0, context=2 * GIB, fraction=1)
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', visible)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'current_device', lambda: 0)
    monkeypatch.setattr(devices, '_ranks_on_card', 1)
    monkeypatch.setattr(devices, 'get_backend', lambda: backend)
    monkeypatch.setattr(devices, 'get_world_size', lambda: 2)
    monkeypatch.setattr(devices, 'all_gather_object', lambda card: [card, (card[0], others)])
    devices.count_ranks_on_card()
    assert meter.available_bytes() == available * GIB


def test_the_cuda_peak_of_a_small_trial_forgets_the_cache_of_a_large_one(monkeypatch):
    allocator, meter = simulated_meter(monkeypatch, others=0, context=GIB, fraction=1.0)
    allocator.step(10 * GIB)
    meter.release()
    meter.reset_peak()
    allocator.step(GIB)
    assert meter.peak_bytes() == 3 * GIB


def test_the_cpu_meter_sees_memory_that_was_touched_and_freed_again():
    meter = meter_for(torch.device('cpu'))
    meter.release()
    meter.reset_peak()
    before = meter.peak_bytes()
    torch.ones(256 * 2**20, dtype=torch.uint8)
    assert meter.peak_bytes() - before == pytest.approx(GIB / 4, rel=0.1)
    meter.reset_peak()
    assert meter.peak_bytes() - before < GIB / 16


def test_other_devices_have_no_meter():
    assert meter_for(torch.device('mps')) is None


@pytest.mark.parametrize(
    ('files', 'free'),
    [
        ({}, 64),
        ({'proc/self/cgroup': '0::/', 'sys/fs/cgroup/memory.max': 'max'}, 64),
        (
            {
                'proc/self/cgroup': '0::/job/step',
                'sys/fs/cgroup/job/step/memory.max': 'max',
                'sys/fs/cgroup/job/memory.max': 8 * GIB,
                'sys/fs/cgroup/job/memory.current': 7 * GIB,
                'sys/fs/cgroup/job/memory.stat': f'anon 1\nactive_file {GIB}\ninactive_file {GIB}',
            },
            3,
        ),
        (
            {
                'proc/self/cgroup': '5:cpu:/other\n4:memory:/docker/abc',
                'sys/fs/cgroup/memory/memory.limit_in_bytes': 4 * GIB,
                'sys/fs/cgroup/memory/memory.usage_in_bytes': 3 * GIB,
                'sys/fs/cgroup/memory/memory.stat': f'total_inactive_file {GIB}',
            },
            2,
        ),
        (
            {
                'proc/self/cgroup': '0::/',
                'sys/fs/cgroup/memory.max': 'max',
                'sys/fs/cgroup/memory.high': 6 * GIB,
                'sys/fs/cgroup/memory.current': GIB,
                'sys/fs/cgroup/memory.stat': 'anon 1',
            },
            5,
        ),
    ],
    ids=['no cgroup', 'no limit', 'v2 limit on a parent', 'v1 in a container', 'v2 throttle'],
)
def test_free_host_memory_respects_the_cgroup(tmp_path, files, free):
    for name, text in {'proc/meminfo': f'MemAvailable:  {64 * 2**20} kB', **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f'{text}\n')
    assert host.free_bytes(tmp_path) == free * GIB


@pytest.mark.parametrize(('kind', 'is_on_disk'), [('ext4', True), ('tmpfs', False)])
def test_a_folder_in_memory_is_told_from_one_on_a_disk(tmp_path, kind, is_on_disk):
    device = tmp_path.stat().st_dev
    (tmp_path / 'proc/self').mkdir(parents=True)
    (tmp_path / 'proc/self/mountinfo').write_text(
        '20 1 999:1 / /run rw - tmpfs tmpfs rw\n'
        f'21 1 {os.major(device)}:{os.minor(device)} / /tmp rw shared:1 - {kind} none rw\n'
    )
    assert host.is_on_disk(str(tmp_path), tmp_path) is is_on_disk
    assert not host.is_on_disk(str(tmp_path / 'missing'), tmp_path)
