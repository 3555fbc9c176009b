"""A fault costs speed, never a wrong sample, and the folder stays within its budget."""

import errno
import json
import os
import resource
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import xxhash
from safetensors import safe_open

from mmadapt._cli import main
from mmadapt._video.storage import ledger
from mmadapt._video.storage.folder import OVERHEAD_BYTES, FolderStore
from tests.video.harness import (
    FIXED,
    TRAIN,
    VIDEOS,
    AfterEachIteration,
    cache_hook,
    counts,
    disk_usage,
    log_of,
    records,
    seen,
    train,
    video_dataset,
    write_clip,
)
from tests.video.processes import CONTEXT, TIMEOUT, Run, die_at


@pytest.fixture
def run(own_clips, cache, tmp_path):
    def run(budget=50, *hooks, pipeline=TRAIN, **options):
        hooks = [cache_hook(cache, budget), *hooks]
        return train(tmp_path, video_dataset(own_clips, pipeline), hooks, **options)

    return run


@pytest.fixture
def truth(run):
    return seen(run(0))


def within(cache, budget):
    def check(runner=None):
        assert disk_usage(cache) <= cache_hook(cache, budget)['max_size']

    return check


@pytest.mark.parametrize('budget', [0, 0.1, 1.5])
def test_the_folder_never_exceeds_max_size(budget, run, cache, own_clips):
    check = AfterEachIteration(within(cache, budget))
    run(budget, check, epochs=6, val=video_dataset(own_clips, FIXED))
    assert cache.exists() == bool(budget)


def test_a_smaller_budget_trims_what_an_earlier_run_left(run, cache, truth):
    run(50, seed=2)
    runner = run(1, AfterEachIteration(within(cache, 1)))
    assert seen(runner) == truth
    assert counts(runner)['hits'] > VIDEOS


def _flip_a_bit(path, other, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    'spoil',
    [
        pytest.param(lambda path, other: os.truncate(path, 2000), id='truncated'),
        pytest.param(lambda path, other: os.truncate(path, 0), id='emptied'),
        pytest.param(lambda path, other: os.truncate(path, 10**5), id='extended'),
        pytest.param(partial(_flip_a_bit, at=-100), id='pixel'),
        pytest.param(partial(_flip_a_bit, at=400), id='header'),
        pytest.param(lambda path, other: shutil.copy(other, path), id='another epoch'),
    ],
)
def test_a_spoiled_record_is_made_again(spoil, run, cache):
    first = run()
    for path in records(cache)[VIDEOS : VIDEOS + 3]:
        spoil(path, path.parents[1] / '0' / path.name)
    second = run()
    assert seen(second) == seen(first)
    assert counts(second)['decodes'] == 3


def test_a_changed_video_is_noticed_even_with_its_size_and_time_kept(run, own_clips, tmp_path):
    path = own_clips / '3.mp4'
    path.write_bytes(path.read_bytes().ljust(50_000, b'\0'))
    before, stat = seen(run()), path.stat()
    path.write_bytes(write_clip(tmp_path / 'new.mp4', 99).read_bytes().ljust(50_000, b'\0'))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = run()
    assert seen(after) == seen(run(0)) != before
    assert counts(after)['decodes'] == 1


def test_a_copy_of_the_videos_elsewhere_still_hits(run, clips, cache, tmp_path):
    run()
    runner = train(tmp_path, video_dataset(clips), [cache_hook(cache, 50)])
    assert counts(runner)['decodes'] == 0
    assert all(str(clips) in sample[-1]['filename'] for sample in seen(runner))


def test_a_changed_label_is_noticed(run, own_clips):
    pipeline = [*TRAIN[:-3], dict(type='Flip', flip_label_map={5: 6}), *TRAIN[-2:]]
    run(pipeline=pipeline)
    listing = own_clips / 'list.txt'
    listing.write_text(listing.read_text().replace('5.mp4 5', '5.mp4 0'))
    assert seen(run(pipeline=pipeline)) == seen(run(0, pipeline=pipeline))


def test_a_changed_pipeline_does_not_read_the_old_records(run):
    before = seen(run())
    pipeline = [*TRAIN[:-3], dict(type='Flip', flip_ratio=1.0), *TRAIN[-2:]]
    assert seen(run(pipeline=pipeline)) == seen(run(0, pipeline=pipeline)) != before


def test_a_pipeline_switched_during_the_run_takes_effect(run):
    def switch(runner):
        dataset = runner.train_dataloader.dataset
        if runner.iter == 5:
            dataset.pipeline = type(dataset.pipeline)(dataset.pipeline.transforms)
            dataset.pipeline.transforms[5].scale = (16, 16)

    sizes = [sample[2][-1] for sample in seen(run(50, AfterEachIteration(switch)))]
    assert sizes == [32] * VIDEOS + [16] * 3 * VIDEOS


@pytest.mark.parametrize(('function', 'call'), [('replace', 9), ('unlink', 3), ('pwrite', 30)])
def test_sigkill_during_writes(function, call, run, truth, own_clips, cache, tmp_path):
    hooks = [cache_hook(cache, 1.5)]
    victim = Run(tmp_path, video_dataset(own_clips), hooks, prepare=partial(die_at, function, call))
    assert victim.wait() == -signal.SIGKILL
    assert disk_usage(cache) <= FolderStore(cache).status()[0] <= hooks[0]['max_size']
    for leftover in cache.rglob('*.tmp'):
        os.truncate(leftover, 100)  # As if it had died earlier in the write.
    runner = run(1.5, AfterEachIteration(within(cache, 1.5)))
    assert seen(runner) == truth
    assert counts(runner)['hits'] > 2 * VIDEOS
    assert not list(cache.rglob('*.tmp'))


def test_a_disk_that_fills_up(run, truth, cache, monkeypatch):
    """The kernel really refuses the writes, through a limit on the size of files."""
    write, limits = FolderStore.write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def write_to_a_full_disk(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            return write(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(FolderStore, 'write', write_to_a_full_disk)
    runner = run()
    assert seen(runner) == truth
    assert log_of(runner).count('FrameCacheHook cannot write') == 1
    assert not list(cache.glob('*/*/*/*'))


def test_room_is_left_on_the_disk_for_checkpoints(run, truth, cache, monkeypatch):
    """Emulates a disk with 500 MiB free."""
    usage = shutil.disk_usage('/')._replace(total=2**40, free=500 * 2**20)
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: usage)
    assert seen(run()) == truth
    assert not records(cache)


def test_a_read_only_disk_still_gives_its_records(run, truth, cache, monkeypatch):
    """Emulated, because permissions do not bind root. Every write begins with ``os.open``."""
    run(epochs=2)
    before, real_open = records(cache), os.open

    def read_only(path, *args, **options):
        if str(cache) in str(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, 'open', read_only)
    runner = run(2)
    assert seen(runner) == truth
    assert counts(runner)['hits'] == 2 * VIDEOS
    assert records(cache) == before
    assert 'Read-only file system' in log_of(runner)


@pytest.mark.parametrize(
    'spoil',
    [
        pytest.param(shutil.rmtree, id='removed'),
        pytest.param(lambda cache: main(['cache', 'clear', str(cache)]), id='cleared'),
        pytest.param(
            lambda cache: (cache / 'mmadapt-frames/ledger').write_text('1 2 3' * 50), id='ledger'
        ),
    ],
)
def test_the_folder_is_spoiled_during_the_run(spoil, run, truth, cache):
    hook = AfterEachIteration(lambda runner: runner.iter == 8 and spoil(cache))
    runner = run(2, hook, AfterEachIteration(within(cache, 2)))
    assert seen(runner) == truth
    assert counts(runner)['hits'] > VIDEOS


def _hold_the_ledger(path, holding, done):
    with ledger.locked_ledger(path):
        holding.set()
        done.wait(TIMEOUT)


def test_a_stuck_process_does_not_stop_training(run, truth, cache, monkeypatch):
    store = FolderStore(cache)
    assert store.status() == (OVERHEAD_BYTES, [])
    holding, done = CONTEXT.Event(), CONTEXT.Event()
    holder = CONTEXT.Process(target=_hold_the_ledger, args=(store.ledger_path, holding, done))
    holder.start()
    try:
        assert holding.wait(TIMEOUT)
        monkeypatch.setattr(ledger, '_LOCK_SECONDS', 0.05)
        runner = run()
    finally:
        done.set()
        holder.join()
    assert seen(runner) == truth
    assert 'held the lock' in log_of(runner)


def test_eviction_and_clear_delete_only_what_the_cache_wrote(own_clips, tmp_path):
    train(tmp_path, video_dataset(own_clips), [cache_hook(own_clips, 50)])
    epoch = records(own_clips)[0].parent
    weights = own_clips / 'train-0123456789abcdef/0/1.safetensors'
    weights.parent.mkdir(parents=True)
    (epoch.parent / '77').symlink_to(weights.parent)
    (epoch.parents[1] / weights.parts[-3]).symlink_to(weights.parents[1])
    theirs = [weights, epoch / 'notes.txt', epoch / 'model.safetensors', epoch.parents[1] / 'a.tmp']
    for path in theirs:
        path.write_text('mine')
    theirs += [*own_clips.glob('*.mp4'), own_clips / 'list.txt']

    train(tmp_path, video_dataset(own_clips), [cache_hook(own_clips, 0.5)], seed=2)
    assert main(['cache', 'clear', str(own_clips)]) == 0
    left = [os.path.join(at, name) for at, _, names in os.walk(own_clips) for name in names]
    assert sorted(left) == sorted(map(str, theirs))


@pytest.mark.parametrize('format', ['raw', 'jpeg'])
def test_any_program_can_read_a_record(format, clips, cache, tmp_path):
    import cv2

    runner = train(tmp_path, video_dataset(clips, FIXED), [cache_hook(cache, 50, format=format)])
    (path,) = cache.glob(f'mmadapt-frames/train-*/0/{seen(runner)[0][3][0]}.safetensors')
    with safe_open(path, 'numpy') as record:
        frames, checksum = record.get_tensor('frames.0'), record.get_tensor('checksum')
        (clip,) = json.loads(record.metadata()['clips'])
    if format == 'jpeg':
        jpegs = np.split(frames, np.cumsum(clip['jpeg_bytes'])[:-1])
        frames = np.stack([cv2.imdecode(jpeg, cv2.IMREAD_COLOR)[..., ::-1] for jpeg in jpegs])
    served = runner.model.pixels['loss'][0].permute(0, 2, 3, 4, 1).reshape(clip['shape'])
    assert np.array_equal(frames, served)
    assert checksum.tobytes() == xxhash.xxh3_64_digest(path.read_bytes()[:-8])
