"""Workers that die or hang are replaced, and unreadable samples are named."""

import json
import os
import signal
import time

import pytest
import torch
from mmengine.dist import get_rank

from tests.faults.jobs import (
    HOOK,
    At,
    Job,
    Samples,
    assert_same_weights,
    by_iteration,
    loader,
    once,
    send,
)

DIE = send(signal.SIGKILL)
READS = []  # of a forked rank; a checkpoint would bring back a count that its data set kept


def hang():
    time.sleep(600)


def damaged(*indices, how=None):
    def on_read(index):
        if index in indices:
            if how:
                how()
            raise OSError('truncated image')

    return Samples(on_read=on_read)


@pytest.mark.parametrize('action', [DIE, hang])
def test_a_worker_is_replaced(tmp_path, whole, action):
    samples = Samples(on_read=once(tmp_path, action, 5, skip=1))
    hook = dict(HOOK, worker_timeout=1 if action is hang else 'auto')
    job = Job(tmp_path, hook, train_dataloader=loader(samples, num_workers=2))
    assert_same_weights(job, whole)
    assert 'the workers were replaced' in job.log


@pytest.mark.parametrize('by_epoch', [True, False])
def test_persistent_workers_are_killed_at_any_point(tmp_path, by_epoch):
    def kill_workers(_):
        with open(f'/proc/self/task/{os.getpid()}/children') as file:
            for pid in file.read().split():
                os.kill(int(pid), signal.SIGKILL)

    def options():
        workers = dict(num_workers=2, persistent_workers=True)
        train = dict(train_dataloader=loader(**workers)) if by_epoch else by_iteration(**workers)
        return dict(train, val_dataloader=loader(shuffle=False, **workers))

    kills = [At(0, kill_workers), At(6, kill_workers, 'after_val_iter'), At(11, kill_workers)]
    job = Job(tmp_path, HOOK, *kills, **options())
    assert_same_weights(job, Job(tmp_path / 'whole', **options()))


@pytest.mark.parametrize(('workers', 'how'), [(0, None), (2, None), (2, DIE)])
def test_a_bad_sample_stops_the_run_with_its_name_and_a_checkpoint(tmp_path, whole, workers, how):
    first = Job(tmp_path, HOOK, train_dataloader=loader(damaged(7, how=how), num_workers=workers))
    assert first.codes == [1]
    assert 'cannot read sample 7 (images/7.jpg)' in first.log
    assert ('its worker died' if how else 'OSError: truncated image') in first.log
    mended = Job(tmp_path, HOOK)
    assert first.steps + mended.steps == whole.steps
    assert_same_weights(mended, whole)


def test_a_sample_that_hangs_is_named(tmp_path):
    data = loader(damaged(7, how=hang), num_workers=1)
    job = Job(tmp_path, dict(HOOK, worker_timeout=1), train_dataloader=data)
    assert 'sample 7 (images/7.jpg): its worker gave no batch for 1 s' in job.log


@pytest.mark.parametrize('workers', [0, 2])
def test_bad_samples_are_replaced_and_listed(tmp_path, workers):
    def run(folder, most, *hooks):
        options = by_iteration(damaged(3, 20), num_workers=workers)
        return Job(folder, dict(HOOK, max_bad_samples=most), *hooks, **options)

    whole = run(tmp_path / 'whole', 2)
    lines = (whole.folder / 'bad_samples.jsonl').read_text().splitlines()
    names = {json.loads(line)['sample'] for line in lines}
    assert names == {'sample 3 (images/3.jpg)', 'sample 20 (images/20.jpg)'}
    assert 'max_bad_samples above 1' in run(tmp_path, 1).log
    assert_same_weights(run(tmp_path, 2), whole)


def test_a_validation_sample_is_never_replaced(tmp_path, whole):
    job = Job(tmp_path, dict(HOOK, max_bad_samples=5), val_dataloader=loader(damaged(7)))
    assert 'Validation cannot read sample 7' in job.log
    assert_same_weights(Job(tmp_path, HOOK), whole)


def test_an_error_that_no_sample_repeats_is_not_hidden(tmp_path, whole):
    samples = Samples(on_read=once(tmp_path, lambda: 1 / 0, 5, skip=1))
    job = Job(tmp_path, dict(HOOK, max_bad_samples=5), train_dataloader=loader(samples))
    assert 'ZeroDivisionError, though each of its samples can be read alone' in job.log
    assert_same_weights(Job(tmp_path, HOOK), whole)


def test_on_two_ranks(tmp_path):
    samples = Samples(on_read=once(tmp_path, DIE, 5, skip=1))
    job = Job(tmp_path, HOOK, ranks=2, train_dataloader=loader(samples, num_workers=1))
    assert_same_weights(job, Job(tmp_path / 'whole', ranks=2))


def fails(rank, at_read):
    """A data set whose files are all unreadable on one rank, from some read on."""

    def on_read(_):
        READS.append(True)
        if rank in (None, get_rank()) and len(READS) > at_read:
            raise OSError('truncated image')

    return Samples(48, on_read)


@pytest.mark.parametrize('accumulation', [1, 4])
def test_a_rank_that_saves_by_itself_gets_the_draws_and_statistics_of_the_other(
    tmp_path, accumulation
):
    def run(folder, *hooks, train=None, val=None):
        data = dict(train_dataloader=loader(train or Samples(48)))
        data['train_dataloader']['sampler'].update(seed=1)
        data.update(val_dataloader=loader(val or Samples(48), shuffle=False))
        own_draws = At(0, lambda _: torch.manual_seed(5), rank=1)
        hooks = (*hooks, own_draws)
        return Job(folder, *hooks, ranks=2, accumulation=accumulation, **data)

    stops = [dict(train=fails(1, 16)), dict(val=fails(1, 8)), dict(train=fails(0, 20))]
    for stop in (*stops, dict(train=fails(None, 36))):
        job = run(tmp_path, HOOK, **stop)
        assert job.codes == [1, 1] and 'interrupted.pth; continue' in job.log, job.log
    last = run(tmp_path, HOOK)
    assert 'no random state' not in last.log
    assert_same_weights(last, run(tmp_path / 'whole'))
