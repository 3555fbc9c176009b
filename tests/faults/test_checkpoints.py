"""A kill or a failed write never costs the last checkpoint, and resuming finds the newest."""

import os
import resource
import shutil
import signal

import pytest

import mmadapt
from mmadapt._resume.hook import Resumable
from tests.faults.jobs import At, Job, assert_same_weights, send

HOOK = dict(type='mmadapt.OOMRecoveryHook')
KILL = send(signal.SIGKILL)


def limit_files(kills=True, size=None):
    """By default, to a little less than a checkpoint with its optimizer."""

    def limit(runner):
        runner.logger.handlers.clear()
        # The kernel then ends the process in the middle of the write.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kills else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        most = size or os.path.getsize(f'{runner.work_dir}/epoch_1.pth') - 500
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

    return limit


@pytest.mark.parametrize(
    ('kills', 'has_cache_alone'), [(True, False), (False, False), (True, True)]
)
def test_the_only_checkpoint_outlives_a_write_that_fails(tmp_path, whole, kills, has_cache_alone):
    cache = dict(type='mmadapt.FrameCacheHook', cache_dir=str(tmp_path / 'cache'), max_size=0)
    hook, options = cache if has_cache_alone else HOOK, dict(checkpoint=dict(max_keep_ckpts=1))
    first = Job(tmp_path, hook, At(8, limit_files(kills)), **options)
    assert first.codes == [-signal.SIGXFSZ if kills else 1]
    assert first.checkpoints == ['epoch_1.pth']
    second = Job(tmp_path, hook, **options)
    assert_same_weights(second, whole)
    assert (second.steps[0], second.checkpoints) == (6, ['epoch_3.pth'])
    assert not list(tmp_path.glob('.*'))


@pytest.mark.parametrize('iteration', [6, 12])
def test_save_best_destroys_no_good_file(tmp_path, whole, iteration):
    options = dict(checkpoint=dict(max_keep_ckpts=1, save_best='toy/error', rule='less'))
    # At 6 the best one fits, and writing the last one again does not.
    limit = limit_files(size=None if iteration == 6 else 4000)
    first = Job(tmp_path, HOOK, At(iteration, limit, 'before_val'), **options)
    assert first.codes == [-signal.SIGXFSZ]
    assert first.checkpoints == ['best_toy_error_epoch_1.pth', f'epoch_{iteration // 6}.pth']
    second = Job(tmp_path, HOOK, **options)
    assert_same_weights(second, whole)
    assert (second.steps[0], len(second.checkpoints)) == (iteration, 2)


@pytest.fixture(scope='module')
def killed(tmp_path_factory):
    return Job(tmp_path_factory.mktemp('killed'), HOOK, At(14, KILL)).folder


@pytest.fixture
def folder(killed, tmp_path):
    """With the checkpoints of two epochs."""
    shutil.copytree(killed, tmp_path, dirs_exist_ok=True)
    (tmp_path / 'last_checkpoint').write_text(str(tmp_path / 'epoch_2.pth'))
    return tmp_path


@pytest.mark.parametrize('state', ['missing', 'empty', 'of another folder', 'behind'])
def test_the_newest_is_found_whatever_the_pointer_says(folder, whole, state):
    pointer = folder / 'last_checkpoint'
    targets = {'of another folder': folder / 'gone/epoch_2.pth', 'behind': folder / 'epoch_1.pth'}
    pointer.write_text(str(targets.get(state, '')))
    os.utime(pointer, (0, 0))
    if state == 'missing':
        pointer.unlink()
    job = Job(folder, HOOK)
    assert_same_weights(job, whole)
    assert job.steps[0] == 12


def test_a_pointer_that_was_set_back_by_hand_is_followed(folder):
    (folder / 'last_checkpoint').write_text(str(folder / 'epoch_1.pth'))
    assert Job(folder, HOOK).steps[0] == 6


@pytest.mark.parametrize('how', ['cut', 'zeroed'])
def test_a_damaged_checkpoint_is_named_and_passed_over(folder, whole, how):
    data = (folder / 'epoch_2.pth').read_bytes()
    rest = b'' if how == 'cut' else bytes(500) + data[1500:]
    (folder / 'epoch_2.pth').write_bytes(data[:1000] + rest)
    by_name = Job(folder, HOOK, load_from=str(folder / 'epoch_2.pth'))
    assert by_name.codes == [1] and 'epoch_2.pth is damaged' in by_name.log
    job = Job(folder, HOOK)
    assert_same_weights(job, whole)
    assert job.steps[0] == 6 and 'epoch_2.pth is damaged' in job.log


def test_a_run_never_starts_again_over_damaged_checkpoints(folder):
    (folder / 'last_checkpoint').unlink()
    for path in folder.glob('*.pth'):
        os.truncate(path, 1000)
    job = Job(folder, HOOK)
    assert (job.codes, job.steps) == ([1], [])
    assert 'no whole checkpoint' in job.log and 'epoch_1.pth is damaged' in job.log


def test_checkpoints_in_out_dir_are_found(tmp_path, whole):
    options = dict(checkpoint=dict(out_dir=str(tmp_path / 'out')))
    Job(tmp_path / 'work', HOOK, At(14, KILL), **options)
    (tmp_path / 'work/last_checkpoint').unlink()
    job = Job(tmp_path / 'work', HOOK, **options)
    assert_same_weights(job, whole)
    assert job.steps[0] == 12


def test_every_hook_of_ours_protects_checkpoints():
    hooks = [getattr(mmadapt, name) for name in mmadapt.__all__ if name.endswith('Hook')]
    assert len(hooks) >= 5 and all(issubclass(hook, Resumable) for hook in hooks)
