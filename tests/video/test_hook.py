"""The hook among the Runner's other parts."""

import json
import mmap
import os
import re
from pathlib import Path

import pytest
import torch
from mmengine.dataset import BaseDataset

from mmadapt import FrameCacheHook
from mmadapt._engine.view import RunnerView
from mmadapt._video.policy.visits import LONGEST_WINDOW
from tests.video import processes
from tests.video.harness import (
    FIXED,
    OPEN,
    PACK,
    SAMPLE,
    TRAIN,
    VIDEOS,
    AfterEachIteration,
    Stop,
    build,
    cache_hook,
    counts,
    log_of,
    records,
    seen,
    stop_at,
    train,
    video_dataset,
)

ENDLESS = dict(sampler=dict(type='InfiniteSampler'))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(format='png'), "format='png'.*'raw', 'jpeg' or 'proxy'"),
        (dict(quality=80), "means nothing with format='raw'"),
        (dict(format='jpeg', quality=0.9), 'quality=0.9.*1 to 100'),
        (dict(format='proxy', quality=101), 'quality=101'),
        (dict(match_decord='perhaps'), "match_decord='perhaps'"),
        (dict(cache_dir='$MMADAPT_UNSET/cache'), 'MMADAPT_UNSET, which is not set'),
        (dict(max_size='lots'), "max_size='lots'"),
        (dict(max_size=-1), 'max_size=-1'),
        (dict(max_size=None), 'max_size=None'),
        (dict(cache_dir=None), 'cache_dir=None'),
        (dict(cache_dir=''), "cache_dir=''"),
        (dict(cache_dir='s3://bucket/cache'), 'mounted file system'),
        (dict(cache_dir=__file__), 'is a file'),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        FrameCacheHook(**{'cache_dir': 'cache', 'max_size': '1GiB', **options})


def test_options_as_people_type_them():
    hook = FrameCacheHook(cache_dir=Path('~/cache'), max_size='2 GB', format='JPG')
    assert (hook.cache_dir, hook.max_size) == (str(Path.home() / 'cache'), 2 * 10**9)
    assert hook.format == 'jpeg'
    hook = FrameCacheHook(
        cache_dir='cache', max_size=0, format=' Proxy', quality='80', match_decord='False'
    )
    assert (hook.format, hook.quality, hook.match_decord) == ('proxy', 80, False)


@pytest.mark.parametrize('name', ['$SCRATCH/cache', '${SCRATCH}/cache'])
def test_an_environment_variable_in_the_folder(name, tmp_path, monkeypatch):
    monkeypatch.setenv('SCRATCH', str(tmp_path))
    assert FrameCacheHook(cache_dir=name, max_size=0).cache_dir == str(tmp_path / 'cache')
    monkeypatch.setenv('SCRATCH', '')
    with pytest.raises(ValueError, match='SCRATCH, which is not set'):
        FrameCacheHook(cache_dir=name, max_size=0)


@pytest.mark.parametrize(
    ('size', 'reason'),
    [(200, "max_size=200 is a number of bytes.*'200GiB'"), (66_000, 'one epoch of samples takes')],
)
def test_a_low_hit_rate_comes_with_its_reason(size, reason, clips, tmp_path):
    runner = train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, max_size=size)], epochs=2)
    assert re.search(f'epoch 2: hit rate 0.0%.*Few hits, because {reason}', log_of(runner))


def test_each_epoch_is_logged(clips, tmp_path):
    val = video_dataset(clips, FIXED)
    log = log_of(train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 20)], val=val))
    rest = r'decodes avoided, \d+ KiB of \d+ MiB used, [\d.]+ s waiting for data'
    assert re.search(f'Frame cache, epoch 1: hit rate 0.0%, 0 of 12 {rest}', log)
    assert re.search(f'Frame cache, epoch 4: hit rate 100.0%, 12 of 12 {rest}', log)
    assert re.search(f'Frame cache, validation: hit rate 100.0%, 12 of 12 {rest}', log)


def _noise(results):
    results['imgs'] = list(torch.randint(255, (4, 8, 8, 3), dtype=torch.uint8).numpy())
    return dict(results, num_clips=2, clip_len=2)


@pytest.mark.parametrize(
    ('pipeline', 'reason'),
    [
        ([_noise, *PACK], 'decodes no video'),
        ([OPEN, SAMPLE, lambda results: results, *TRAIN[2:]], 'does not begin with'),
        ([OPEN, SAMPLE, dict(type='DecordDecode', mode='efficient'), *TRAIN[3:]], 'keyframes'),
    ],
)
def test_it_warns_and_does_nothing_where_it_cannot_help(pipeline, reason, clips, tmp_path):
    dataset = video_dataset(clips, pipeline)
    runner = train(tmp_path, dataset, [cache_hook(tmp_path / 'cache')], epochs=1)
    assert re.search(
        f'WARNING - FrameCacheHook does nothing for training.*{reason}', log_of(runner)
    )
    assert isinstance(runner.train_dataloader.dataset, BaseDataset)
    assert seen(runner) == seen(train(tmp_path, dataset, [], epochs=1))
    assert not (tmp_path / 'cache').exists()


@pytest.mark.parametrize('loading', [ENDLESS, dict(ENDLESS, workers=2), {}], ids=str)
def test_iteration_based_loops(loading, clips, truth, tmp_path, monkeypatch):
    monkeypatch.setattr('mmengine.runner.loops.time', type('Clock', (), dict(sleep=abs)))
    loop = dict(by_epoch=False, max_iters=24)
    hooks = [cache_hook(tmp_path, 3)]
    runner = train(tmp_path, video_dataset(clips), hooks, loading=loading, train_cfg=loop)
    assert sorted(seen(runner), key=str) == sorted(truth, key=str)
    assert counts(runner)['hits'] >= 2 * VIDEOS
    assert 'Frame cache, pass 3: hit rate' in log_of(runner)


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('seed', [1, None])
def test_a_resumed_run_sees_what_an_uninterrupted_one_does(by_epoch, seed, clips, tmp_path):
    saving = dict(type='CheckpointHook', interval=2 if by_epoch else 12, by_epoch=by_epoch)
    options = dict(default_hooks=dict(checkpoint=saving), seed=seed)
    if not by_epoch:
        options.update(train_cfg=dict(by_epoch=False, max_iters=24), loading=ENDLESS)
    dataset, hook = video_dataset(clips), cache_hook(tmp_path / 'cache', 3)
    crashed = build(tmp_path, dataset, [hook, stop_at(14)], **options)
    with pytest.raises(Stop):
        crashed.train()
    resumed = train(tmp_path, dataset, [hook], resume=True, **options)
    options.update(seed=crashed.seed)
    whole = seen(train(tmp_path / 'whole', dataset, [cache_hook(tmp_path, 0)], **options))
    assert seen(resumed) == whole  # The model's list of what it has seen is resumed too.
    assert counts(resumed)['hits'] >= VIDEOS


@pytest.mark.parametrize(('cache_first', 'by_epoch'), [(True, True), (False, False)])
def test_with_auto_batch_size_in_either_order(cache_first, by_epoch, clips, tmp_path):
    options = (
        {} if by_epoch else dict(train_cfg=dict(by_epoch=False, max_iters=24), loading=ENDLESS)
    )
    options.update(val=video_dataset(clips, FIXED), from_config=True)
    dataset, cache = video_dataset(clips), cache_hook(tmp_path / 'cache', 50)
    plain = train(tmp_path, dataset, [cache], **options)
    hooks = [cache, dict(type='mmadapt.AutoBatchSizeHook', max_batch_size=4)]
    runner = build(tmp_path, dataset, hooks if cache_first else hooks[::-1], **options)
    runner.train()
    assert json.loads((tmp_path / 'auto_batch_size.json').read_text())['batch_size'] == 4
    assert (runner.train_dataloader.batch_size, runner.iter) == (4, 12)
    assert seen(runner)[-4 * VIDEOS :] == seen(plain)
    # The probe has read nothing from the cache, and the new batch size still finds every record.
    assert counts(runner)['hits'] == counts(runner)['samples'] == 4 * VIDEOS


def test_validation_on_its_own(clips, tmp_path):
    dataset = video_dataset(clips, FIXED)
    for hits in (0, VIDEOS):
        runner = build(tmp_path, dataset, [cache_hook(tmp_path, 4)], val=dataset, seed=hits)
        assert runner.val() == {'test/count': VIDEOS}
        assert counts(runner, 'val')['hits'] == hits


def test_workers_that_are_not_forked(clips, truth, tmp_path):
    loading = dict(workers=2, persistent_workers=True, multiprocessing_context='forkserver')
    assert processes.CONTEXT.get_start_method() == 'forkserver'
    runner = train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 3)], loading=loading)
    assert seen(runner) == truth
    assert counts(runner)['hits'] >= 2 * VIDEOS


def test_no_deadlock_when_the_main_process_decodes_before_workers_start(clips, truth, tmp_path):
    loading = dict(workers=2, timeout=120)
    val = video_dataset(clips, FIXED)
    runner = build(
        tmp_path, video_dataset(clips), [cache_hook(tmp_path, 0)], loading=loading, val=val
    )
    runner.val_loop.dataloader.dataset[0]
    runner.train()
    assert seen(runner) == truth


@pytest.mark.skipif(not os.path.isdir('/proc'), reason='reads /proc')
@pytest.mark.parametrize(('format', 'budget'), [('raw', 0), ('jpeg', 25), ('proxy', 25)])
def test_memory_and_open_files_stay_flat_over_many_videos(format, budget, clips, tmp_path):
    readings = []

    def read(runner):
        if runner.iter in (14, 74):
            (worker,) = runner.train_dataloader._iterator._workers
            pages = int(Path(f'/proc/{worker.pid}/statm').read_text().split()[1])
            readings.append((pages * mmap.PAGESIZE, len(os.listdir(f'/proc/{worker.pid}/fd'))))

    dataset = dict(type='RepeatDataset', dataset=video_dataset(clips), times=25)
    loading = dict(workers=1, persistent_workers=True, batch_size=4, prefetch_factor=1)
    train(
        tmp_path,
        dataset,
        [cache_hook(tmp_path, budget, format=format), AfterEachIteration(read)],
        epochs=1,
        loading=loading,
    )
    (early_bytes, early_files), (late_bytes, late_files) = readings
    # 240 samples lie between the readings.
    assert late_bytes - early_bytes < 10 * 2**20
    assert late_files <= early_files + 8


@pytest.mark.parametrize(('loading', 'depth'), [({}, 24), (dict(prefetch_factor=3), 3)])
def test_small_batches_get_a_deeper_queue_unless_one_is_set(loading, depth, clips, tmp_path):
    loading = dict(loading, workers=1)
    runner = build(
        tmp_path, video_dataset(clips), [cache_hook(tmp_path)], loading=loading, epochs=1
    )
    (hook,) = RunnerView(runner).hooks(FrameCacheHook)
    assert hook.prefetch_factor(runner.train_dataloader) == depth
    assert not (tmp_path / 'mmadapt-frames').exists()
    runner.train()
    assert runner.train_dataloader.prefetch_factor == depth


def test_a_long_run_over_a_few_videos_gets_its_first_batch_after_one_window(clips, cache, tmp_path):
    hooks = [cache_hook(cache, 100_000), stop_at(0)]
    loop = dict(by_epoch=False, max_iters=200_000)
    runner = build(tmp_path, video_dataset(clips), hooks, loading=ENDLESS, train_cfg=loop)
    with pytest.raises(Stop):
        runner.train()
    assert len(records(cache)) == 2 * LONGEST_WINDOW


def test_a_small_disk_is_not_blamed_for_the_first_pass(clips, tmp_path):
    hook = dict(cache_hook(tmp_path), max_size='900TiB')
    log = log_of(train(tmp_path, video_dataset(clips), [hook], epochs=1))
    assert 'is short of room' in log
    assert 'Few hits, because this is the first pass' in log
