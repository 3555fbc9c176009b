"""The growth is real. The limit is simulated, so that the machine's own memory is never short."""

import mmap
import os
from pathlib import Path

import pytest

from mmadapt._faults import host_memory
from mmadapt._memory import host
from tests.faults.jobs import HOOK, At, Job, Samples, assert_same_weights, loader

MIB = 2**20
LEAKED = []


def leak(*_):
    """Past malloc, which could serve it from memory that earlier tests have freed."""
    LEAKED.append(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))
    LEAKED[-1].write(b'x' * MIB)


def used_bytes():
    children = Path(f'/proc/self/task/{os.getpid()}/children').read_text().split()
    return sum(map(host_memory._own_bytes, [os.getpid(), *map(int, children)]))


def limit(spare_bytes):
    def apply(_):
        most = used_bytes() + spare_bytes
        host.free_bytes = lambda: max(most - used_bytes(), 0)

    return At(0, apply)


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(host_memory, 'SECONDS_APART', 0)
    monkeypatch.setattr(host_memory, 'LEAST_RESERVE_BYTES', 24 * MIB)


def test_workers_that_grow_are_replaced(tmp_path):
    def options(on_read=None):
        return dict(train_dataloader=loader(Samples(40, on_read), num_workers=1, **persistent))

    persistent = dict(persistent_workers=True)
    job = Job(tmp_path, HOOK, limit(90 * MIB), **options(leak))
    assert 'The workers were replaced' in job.log
    assert_same_weights(job, Job(tmp_path / 'whole', **options()))


def test_a_training_process_that_grows_is_saved(tmp_path, whole):
    first = Job(tmp_path, HOOK, limit(70 * MIB), train_dataloader=loader(Samples(on_read=leak)))
    assert first.codes == [1] and 'the training process has grown by' in first.log
    second = Job(tmp_path, HOOK)
    assert first.steps + second.steps == whole.steps
    assert_same_weights(second, whole)


def test_a_run_that_is_tight_but_steady_goes_on(tmp_path, whole):
    assert_same_weights(Job(tmp_path, HOOK, limit(22 * MIB)), whole)


def test_validations_queue_is_cut_to_shared_memory(tmp_path, whole, monkeypatch):
    monkeypatch.setattr(host, 'free_shared_bytes', lambda: 700)  # for 4 batches of 128 bytes
    job = Job(tmp_path, HOOK, val_dataloader=loader(shuffle=False, num_workers=3))
    assert 'num_workers=2 and prefetch_factor=1' in job.log
    assert_same_weights(job, whole)
