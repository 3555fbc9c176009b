"""``format='proxy'``."""

import numpy as np
import pytest

from mmadapt._video.storage.folder import FolderStore
from mmadapt._video.storage.jobs import Job
from tests.video.harness import (
    AUGMENT,
    DECODE,
    OPEN,
    PACK,
    RESIZE,
    SAMPLE,
    TRAIN,
    VIDEOS,
    cache_hook,
    counts,
    is_nearest,
    records,
    seen,
    train,
    video_dataset,
)


def proxy_run(tmp_path, dataset, budget=20, quality=None, **options):
    hooks = [cache_hook(tmp_path, budget, format='proxy', quality=quality)]
    return train(tmp_path, dataset, hooks, **options)


def error(ours, exact):
    pairs = zip(ours.model.pixels['loss'], exact.model.pixels['loss'])
    return np.mean([(one.float() - other.float()).abs().mean() for one, other in pairs])


@pytest.mark.parametrize(
    'steps',
    [
        pytest.param([RESIZE, *AUGMENT], id='to an odd width'),
        pytest.param([dict(RESIZE, scale=(-1, 60)), *AUGMENT], id='enlarged'),
        pytest.param([dict(type='RandomRescale', scale_range=(34, 44)), *AUGMENT], id='rescaled'),
    ],
)
def test_the_draws_are_the_exact_formats_and_so_is_each_frame(steps, clips, tmp_path):
    every_frame = dict(SAMPLE, clip_len=10, num_clips=4)
    dataset = video_dataset(clips, [OPEN, every_frame, DECODE, *steps, *PACK])
    exact = train(tmp_path, dataset, [cache_hook(tmp_path, 0)], epochs=2)
    lossy = proxy_run(tmp_path, dataset, quality=100, epochs=2)
    assert [one[1:] for one in seen(lossy)] == [one[1:] for one in seen(exact)]
    assert error(lossy, exact) > 0
    for pair in zip(lossy.model.pixels['loss'], exact.model.pixels['loss']):
        assert is_nearest(*(clip.transpose(1, 2).flatten(0, 1) for clip in pair))


def test_one_proxy_serves_every_epoch_seed_pipeline_and_path(own_clips, tmp_path):
    first = proxy_run(tmp_path, video_dataset(own_clips))
    assert counts(first)['decodes'] == len(records(tmp_path)) == VIDEOS
    assert seen(proxy_run(tmp_path, video_dataset(own_clips))) == seen(first)
    (tmp_path / 'link').symlink_to(own_clips)
    pipeline = [
        OPEN,
        dict(SAMPLE, num_clips=1),
        *TRAIN[2:4],
        dict(type='RandomCrop', size=30),
        *PACK,
    ]
    other = dict(type='RepeatDataset', dataset=video_dataset(tmp_path / 'link', pipeline), times=2)
    assert counts(proxy_run(tmp_path, other, seed=2, epochs=1))['decodes'] == 0


def test_another_size_gets_proxies_of_its_own(clips, tmp_path):
    for height in (40, 36):
        pipeline = [*TRAIN[:3], dict(RESIZE, scale=(-1, height)), *TRAIN[4:]]
        runner = proxy_run(tmp_path, video_dataset(clips, pipeline), epochs=1)
        assert counts(runner)['decodes'] == VIDEOS


@pytest.mark.parametrize('format', ['jpeg', 'proxy'])
def test_a_higher_quality_is_closer(format, clips, tmp_path):
    exact, low, high = (
        train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 20, **options)], epochs=1)
        for options in ({}, dict(format=format, quality=40), dict(format=format, quality=100))
    )
    assert error(high, exact) < error(low, exact)


def test_no_proxy_is_built_only_to_be_thrown_away(clips, truth, tmp_path):
    runner = proxy_run(tmp_path, video_dataset(clips), budget=0.1)
    kept = len(records(tmp_path))
    assert 0 < kept < VIDEOS
    assert counts(runner)['made'] <= kept + 1
    assert counts(runner)['hits'] == 3 * kept
    assert sum(ours == exact for ours, exact in zip(seen(runner), truth)) >= 4 * (VIDEOS - kept) - 1


def test_a_live_jobs_proxies_are_not_evicted_for_records(clips, tmp_path):
    proxy_run(tmp_path, video_dataset(clips), epochs=1)
    proxies = records(tmp_path)
    job = Job(2**30, namespace=proxies[0].parts[-3], progress=50, end_epoch=100, epoch_bytes=10**5)
    FolderStore(tmp_path).announce(job)
    runner = train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 1.5)])
    assert records(tmp_path, 'proxy') == proxies
    assert counts(runner)['hits'] > 0


def test_a_pyav_without_x264_is_named(clips, tmp_path, monkeypatch):
    monkeypatch.setattr('av.codecs_available', set())
    with pytest.raises(ValueError, match='needs a PyAV built with libx264'):
        proxy_run(tmp_path, video_dataset(clips))
