"""Host memory really runs out here: the kernel refuses an allocation, or the limit is crossed."""

import gc
import os
import tempfile

import pytest
import torch
from torch import nn

from tests.recovery import toy
from tests.recovery.toy import Cut, Relapse, Toy, assert_same_run, host_bytes, hungry, train

MIB = 2**20

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='the Runner would use the GPU')


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_a_real_allocator_failure_changes_nothing(tmp_path, phase):
    reference = train(tmp_path, Toy(), recover=False)
    with Cut(3, 700 * MIB) as cut, pytest.raises(RuntimeError, match="can't allocate memory"):
        train(tmp_path, hungry(256 * MIB, phase), hooks=[cut], recover=False)
    with Cut(3, 700 * MIB) as cut:
        runner = train(tmp_path, hungry(256 * MIB, phase), hooks=[cut])
    assert_same_run(runner, reference)
    assert runner.trace.said('iteration 4 (epoch 2, batch 1): going on in micro-batches of 2.')


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_crossing_the_memory_limit_counts(tmp_path, phase):
    short = dict(train_cfg=dict(by_epoch=True, max_epochs=1))
    reference = train(tmp_path, Toy(), recover=False, **short)
    limit = host_bytes('VmRSS') + 96 * MIB
    runner = train(tmp_path, hungry(32 * MIB, phase, touch=True), memory_limit=limit, **short)
    assert_same_run(runner, reference)
    assert runner.trace.said('micro-batches of 2.')


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_100_recoveries_leak_nothing(tmp_path, phase):
    def measure():
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return tensors, host_bytes('VmData'), host_bytes('VmRSS')

    # The allocator grants the first 7 x 128 MiB of each step, and refuses the second.
    model = hungry(128 * MIB, 'forward')
    model.stem.append(toy.Eat(128 * MIB, phase, touch=False))
    relapse = Relapse(measure)
    with Cut(0, 1500 * MIB) as cut:
        runner = train(
            tmp_path, model, hooks=[cut, relapse], train_cfg=dict(by_epoch=True, max_epochs=35)
        )
    assert runner.trace.said('recovered from 105 out-of-memory errors')
    tensors, mapped, resident = (b - a for a, b in zip(relapse.readings[4], relapse.readings[104]))
    print(
        f'after 100 recoveries: {tensors:+} tensors, {mapped:+} B mapped, {resident:+} B resident'
    )
    assert tensors <= 0
    assert mapped < 8 * MIB
    assert resident < 8 * MIB


def test_100_exact_recoveries_leak_no_memory_and_no_file(tmp_path, monkeypatch):
    def measure():
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return tensors, len(os.listdir('/proc/self/fd')), host_bytes('VmRSS')

    def when(phase, indices):
        """Simulated: each step fails plainly, with each remedy, and once more while offloading."""
        if phase == 'backward':
            open_files.append(len(os.listdir('/proc/self/fd')))
        return phase == 'backward' and len(open_files) % 5 != 0

    monkeypatch.setenv('TMPDIR', str(tmp_path / 'scratch'))
    monkeypatch.setattr(tempfile, 'tempdir', None)
    (tmp_path / 'scratch').mkdir()
    open_files, relapse, model = [], Relapse(measure), Toy(toy.Faults(when))
    model.body = nn.Sequential(nn.Linear(16, 2**13), nn.GELU(), nn.Linear(2**13, 16))
    schedule = dict(by_epoch=True, max_epochs=35)
    runner = train(tmp_path, model, remedy='exact', hooks=[relapse], train_cfg=schedule)
    assert runner.trace.said('recovered from 420 out-of-memory errors')
    tensors, files, resident = (b - a for a, b in zip(relapse.readings[4], relapse.readings[104]))
    print(f'after 100 recoveries: {tensors:+} tensors, {files:+} files, {resident:+} B resident')
    assert max(open_files) == relapse.readings[-1][1] + 1
    assert tensors <= 0 and files == 0
    assert resident < 8 * MIB
    assert not list((tmp_path / 'scratch').glob('mmadapt*'))
