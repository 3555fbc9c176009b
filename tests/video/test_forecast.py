"""The estimate for ``mmadapt probe`` and the log. Its speeds are left to the benchmarks."""

import json
import re

import pytest

from mmadapt._video import estimate, hook
from mmadapt._video.forecast import forecast
from mmadapt._video.storage.formats import FORMATS, Codec, Traits
from tests.video.harness import (
    NATIVE,
    PACK,
    TRAIN,
    build,
    cache_hook,
    counts,
    log_of,
    records,
    seen,
    train,
    video_dataset,
)


@pytest.fixture(autouse=True)
def few_videos(monkeypatch):
    monkeypatch.setattr(estimate, '_MAX_VIDEOS', 3)


def test_the_forecast_of_space_and_hits_comes_true(clips, cache, tmp_path):
    def runner(format):
        hooks = [cache_hook(cache, 1, format=format)]
        return build(tmp_path, video_dataset(clips, NATIVE), hooks, epochs=12)

    data, lines = forecast(runner('raw'))
    assert json.loads(json.dumps(data)) == data
    assert not cache.exists()
    assert [line.split("'")[1] for line in lines[1:]] == ['raw', 'jpeg', 'proxy']
    assert data['formats']['raw']['psnr_db'] is None
    for format in ('jpeg', 'proxy'):
        run, expected = runner(format), data['formats'][format]
        run.train()
        assert counts(run)['hits'] / counts(run)['samples'] == pytest.approx(
            expected['hit_rate'], abs=0.15
        )
        assert 25 < expected['psnr_db'] < 60
    sizes = [path.stat().st_size for path in records(cache, 'proxy')]
    assert min(sizes) <= expected['bytes_per_item'] <= max(sizes) + 4352


def test_a_new_format_is_one_entry(clips, truth, cache, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, 'packed', Traits((Codec.LOSSLESS,), is_exact=True))
    runner = build(tmp_path, video_dataset(clips), [cache_hook(cache, 20, format='packed')])
    assert forecast(runner).data['formats']['packed']['psnr_db'] is None
    runner.train()
    assert seen(runner) == truth
    assert {b'magicyuv' in path.read_bytes() for path in records(cache)} == {True}


def test_without_a_hook_the_budget_is_the_videos_size(own_clips, tmp_path):
    (own_clips / '0.mp4').write_bytes(b'')
    data, lines = forecast(build(tmp_path, video_dataset(own_clips), [], loading=dict(workers=1)))
    assert data['max_size_bytes'] == data['source_bytes'] > 0
    assert data['videos_timed'] == 2
    assert '0.mp4' in lines[-1]


def test_runs_that_it_cannot_help(clips, tmp_path):
    assert forecast(build(tmp_path, video_dataset(clips, PACK), [])) is None
    pipeline = [*TRAIN[:2], dict(type='DecordDecode', mode='efficient'), *TRAIN[3:]]
    data, (line,) = forecast(build(tmp_path, video_dataset(clips, pipeline), []))
    assert data['formats'] == {}
    assert 'only keyframes' in line


@pytest.mark.parametrize('workers', [0, 1])
def test_the_log_has_it_and_the_run_is_unchanged(workers, clips, tmp_path, monkeypatch):
    def run():
        hooks = [cache_hook(tmp_path)]
        return train(tmp_path, video_dataset(clips), hooks, loading=dict(workers=workers), epochs=1)

    without = run()
    monkeypatch.setattr(hook, 'time_formats', estimate.time_formats)
    runner = run()
    assert re.search(
        r"format='proxy': [\d.]+x (less|more) CPU than stock, \d+% hits", log_of(runner)
    )
    assert seen(runner) == seen(without)
    assert runner.model.weight == without.model.weight
