"""A fault costs speed, never a wrong sample, and the folder stays within its budget."""

import errno
import io
import json
import os
import re
import resource
import shutil
import signal
from functools import partial

import av
import cv2
import numpy as np
import pytest
import xxhash
from safetensors import safe_open

from mmadapt._cli import main
from mmadapt._video.storage import ledger
from mmadapt._video.storage.folder import OVERHEAD_BYTES, FolderStore
from mmadapt._video.storage.yuv import YuvStack
from tests.video.harness import (
    FIXED,
    NATIVE,
    RESIZE,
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

# Each way in which frames are stored: the format, the pipeline, and whether to compress.
FORMS = {
    'rgb': ('raw', TRAIN, False),
    'compressed yuv': ('raw', NATIVE, True),
    'jpeg': ('jpeg', NATIVE, False),
    'proxy': ('proxy', NATIVE, False),
}
every_form = pytest.mark.parametrize('form', FORMS)
every_format = pytest.mark.parametrize('form', list(FORMS)[1:])


@pytest.fixture
def form():
    return 'rgb'


@pytest.fixture
def run(form, own_clips, cache, tmp_path, monkeypatch):
    format, usual, compresses = FORMS[form]
    monkeypatch.setattr('mmadapt._video.cache.compression_pays', lambda *args: compresses)

    def run(budget=50, *hooks, pipeline=usual, folder=cache, **options):
        hooks = [cache_hook(folder, budget, format=format), *hooks]
        return train(tmp_path, video_dataset(own_clips, pipeline), hooks, **options)

    return run


@pytest.fixture
def is_right(form, run, tmp_path, _answers={}):  # noqa: B006
    """Whether a run saw the right samples. A video with no proxy is read from its source."""
    if form not in _answers:
        budgets = (0, 50) if form == 'proxy' else (0,)
        _answers[form] = [_pixels(run(each, folder=tmp_path / 'other')) for each in budgets]
    return lambda runner: (
        len(seen(runner)) == 4 * VIDEOS
        and all(ours in right for ours, *right in zip(_pixels(runner), *_answers[form]))
    )


def _pixels(runner):
    return [sample[:4] for sample in seen(runner)]


def within(cache, budget):
    def check(runner=None):
        assert disk_usage(cache) <= cache_hook(cache, budget)['max_size']

    return check


@pytest.mark.parametrize(
    ('form', 'budget'), [('rgb', 0), ('rgb', 1.5), *((form, 0.1) for form in FORMS)]
)
def test_the_folder_never_exceeds_max_size(budget, run, cache, own_clips):
    check = AfterEachIteration(within(cache, budget))
    run(budget, check, epochs=6, val=video_dataset(own_clips, FIXED))
    assert cache.exists() == bool(budget)


def test_a_smaller_budget_trims_what_an_earlier_run_left(run, cache, is_right):
    run(50, seed=2)
    runner = run(1, AfterEachIteration(within(cache, 1)))
    assert is_right(runner)
    assert counts(runner)['hits'] > VIDEOS


def _flip_a_bit(path, other, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


SPOILS = [
    lambda path, other: os.truncate(path, 1000),
    lambda path, other: os.truncate(path, 0),
    lambda path, other: os.truncate(path, 10**5),
    partial(_flip_a_bit, at=-100),
    partial(_flip_a_bit, at=400),
    lambda path, other: shutil.copy(other, path),
]


@every_form
def test_a_spoiled_record_is_made_again(form, run, cache):
    first = run()
    paths = records(cache)[-VIDEOS:]
    for spoil, path in zip(SPOILS, paths):
        spoil(path, paths[-1] if form == 'proxy' else path.parents[1] / '0' / path.name)
    second = run()
    assert seen(second) == seen(first)
    assert counts(second)['decodes'] == len(SPOILS)


@pytest.mark.parametrize('form', ['compressed yuv'])
def test_a_lossless_codec_that_loses_is_not_believed(run, is_right, monkeypatch):
    """Emulates a fault in FFmpeg."""
    fill_from = YuvStack.fill_from

    def faulty(stack, frame):
        fill_from(stack, frame)
        stack.data[0] ^= 64

    monkeypatch.setattr(YuvStack, 'fill_from', faulty)
    runner = run()
    assert is_right(runner)
    assert counts(runner)['hits'] < VIDEOS  # The largest crops are stored in RGB.


@every_format
def test_a_changed_video_is_noticed_even_with_its_size_and_time_kept(run, own_clips, tmp_path):
    path = own_clips / '3.mp4'
    path.write_bytes(path.read_bytes().ljust(50_000, b'\0'))
    before, stat = seen(run()), path.stat()
    path.write_bytes(write_clip(tmp_path / 'new.mp4', 99).read_bytes().ljust(50_000, b'\0'))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = run()
    assert seen(after) == seen(run(folder=tmp_path / 'fresh')) != before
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


@pytest.mark.parametrize(
    ('form', 'function', 'call'),
    [('rgb', 'unlink', 3), ('rgb', 'pwrite', 30), *((form, 'replace', 9) for form in FORMS)],
)
def test_sigkill_during_writes(form, function, call, run, is_right, own_clips, cache, tmp_path):
    format, pipeline, _ = FORMS[form]
    hooks = [cache_hook(cache, 1.5, format=format)]
    victim = Run(
        tmp_path, video_dataset(own_clips, pipeline), hooks, prepare=partial(die_at, function, call)
    )
    assert victim.wait() == -signal.SIGKILL
    assert disk_usage(cache) <= FolderStore(cache).status()[0] <= hooks[0]['max_size']
    for leftover in cache.rglob('*.tmp'):
        os.truncate(leftover, 100)  # As if it had died earlier in the write.
    runner = run(1.5, AfterEachIteration(within(cache, 1.5)))
    assert is_right(runner)
    assert counts(runner)['hits'] > 2 * VIDEOS
    assert not list(cache.rglob('*.tmp'))


@every_format
def test_a_disk_that_fills_up(run, is_right, cache, monkeypatch):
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
    assert is_right(runner)
    assert log_of(runner).count('FrameCacheHook cannot write') == 1
    assert not list(cache.glob('*/*/*/*'))


@every_format
def test_room_is_left_on_the_disk_for_checkpoints(run, is_right, cache, monkeypatch):
    """Emulates a disk with 500 MiB free."""
    usage = shutil.disk_usage('/')._replace(total=2**40, free=500 * 2**20)
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: usage)
    runner = run()
    assert is_right(runner)
    assert not records(cache)
    assert re.search('WARNING.*short of room: the disk under .* the reserve', log_of(runner))
    assert re.search('epoch 4: hit rate 0.0%.*because the disk under', log_of(runner))


@every_format
def test_a_read_only_disk_still_gives_its_records(form, run, is_right, cache, monkeypatch):
    """Emulated, because permissions do not bind root. Every write begins with ``os.open``."""
    run(epochs=2)
    before, real_open = records(cache), os.open

    def read_only(path, *args, **options):
        if str(cache) in str(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, 'open', read_only)
    runner = run(2)
    assert is_right(runner)
    assert counts(runner)['hits'] == (4 if form == 'proxy' else 2) * VIDEOS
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
@pytest.mark.parametrize('form', ['jpeg', 'proxy', 'rgb'])
def test_the_folder_is_spoiled_during_the_run(spoil, run, is_right, cache):
    hook = AfterEachIteration(lambda runner: runner.iter == 8 and spoil(cache))
    runner = run(2, hook, AfterEachIteration(within(cache, 2)))
    assert is_right(runner)
    assert counts(runner)['hits'] > VIDEOS


def _hold_the_ledger(path, holding, done):
    with ledger.locked_ledger(path):
        holding.set()
        done.wait(TIMEOUT)


@every_format
def test_a_stuck_process_does_not_stop_training(run, is_right, cache, monkeypatch):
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
    assert is_right(runner)
    assert 'held the lock' in log_of(runner)


@pytest.mark.parametrize('format', ['raw', 'proxy'])
def test_eviction_and_clear_delete_only_what_the_cache_wrote(format, own_clips, tmp_path):
    train(tmp_path, video_dataset(own_clips), [cache_hook(own_clips, 50, format=format)])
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


def test_a_newer_folder_is_left_alone(run, is_right, cache, capsys):
    run(seed=2)
    (cache / 'mmadapt-frames/version').write_text('3 something new')
    before = {path: path.read_bytes() for path in cache.rglob('*') if path.is_file()}
    runner = run(1)
    assert is_right(runner)
    assert 'a newer mmadapt manages it' in log_of(runner)
    for action in ('clear', 'info'):
        assert main(['cache', action, str(cache)]) == 1
        assert 'a newer mmadapt manages it' in capsys.readouterr().err
    assert {path: path.read_bytes() for path in cache.rglob('*') if path.is_file()} == before


def test_a_job_with_an_unknown_field_keeps_its_place_and_its_records(run, cache):
    run(seed=2)
    theirs, path = records(cache), cache / 'mmadapt-frames/ledger'
    head, _, text = path.read_text().partition('\n')
    (entry,) = json.loads(text)
    entry.update(finished=False, progress=0, priority=[7])
    path.write_text(f'{head}\n{json.dumps([entry, "nonsense"])}')
    run(4.5)
    assert set(theirs[:VIDEOS]) <= set(records(cache))
    assert entry in json.loads(path.read_text().partition('\n')[2])


def test_the_ledger_has_only_the_fields_of_the_first_release(run, cache):
    """That release drops every job if it meets another."""
    run()
    (entry,) = json.loads((cache / 'mmadapt-frames/ledger').read_text().partition('\n')[2])
    assert ' '.join(entry) == (
        'max_size id is_filler work_dir seed sampler_seed family view val_view first_epoch '
        'end_epoch progress epoch_bytes val_bytes totals host pid heartbeat finished'
    )


@every_form
def test_any_program_can_read_a_record(form, run, cache):
    """It follows docs/frame-cache.md, and uses none of the cache's code."""
    runner = run(pipeline=[*FIXED[:3], RESIZE if form == 'rgb' else NATIVE[3], *FIXED[4:]])
    served = runner.model.pixels['loss'][0].permute(0, 2, 3, 4, 1).flatten(0, 1).numpy()
    for path in records(cache):
        with safe_open(path, 'numpy') as record:
            data, checksum = record.get_tensor('frames.0'), record.get_tensor('checksum')
            (clip,) = json.loads(record.metadata()['clips'])
        assert checksum.tobytes() == xxhash.xxh3_64_digest(path.read_bytes()[:-8])
        if path.stem == str(seen(runner)[0][3][0]):
            break
    count, height, width = clip['shape'][:3]
    if form == 'rgb':
        assert np.array_equal(data.reshape(clip['shape']), served)
        return
    if form == 'proxy':
        frames = av.open(io.BytesIO(data), format='h264').decode(video=0)
        assert [(frame.height, frame.width) for frame in frames] == count * [(height, width)]
        return
    if form == 'jpeg':
        jpegs = np.split(data, np.cumsum(clip['jpeg_bytes'])[:-1])
        planes = np.concatenate([cv2.imdecode(jpeg, 0).ravel() for jpeg in jpegs])
        tall = av.VideoFrame.from_ndarray(planes.reshape(-1, width), 'yuv420p')
    else:
        decoder = av.CodecContext.create(clip['codec'], 'r')
        (tall,) = decoder.decode(av.Packet(data.tobytes()))
    tall.colorspace, tall.color_range = clip['colour']
    top, left, rows, columns = clip['box']
    frames = tall.to_ndarray(format='rgb24').reshape(count, height, width, 3)
    assert np.array_equal(frames[:, top : top + rows, left : left + columns], served)
