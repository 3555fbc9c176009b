"""``mmadapt cache``."""

import json
import time

import pytest
from mmengine.config import Config
from mmengine.hooks import Hook

from mmadapt._cli import main
from tests.video.harness import (
    FIXED,
    PACK,
    VIDEOS,
    Stop,
    build,
    cache_hook,
    counts,
    disk_usage,
    loader,
    records,
    seen,
    stop_at,
    train,
    video_dataset,
)
from tests.video.processes import CONTEXT, TIMEOUT


@pytest.fixture
def config(clips, cache, tmp_path):
    def config(budget, workers=0, **changes):
        settings = dict(
            default_scope='mmaction',
            work_dir=str(tmp_path),
            train_dataloader=loader(video_dataset(clips), workers),
            train_cfg=dict(by_epoch=True, max_epochs=4),
            custom_hooks=[cache_hook(cache, budget)],
            randomness=dict(seed=1),
        )
        Config({**settings, **changes}).dump(tmp_path / 'config.py')
        return str(tmp_path / 'config.py')

    return config


def test_after_fill_every_read_is_a_hit(config, clips, cache, truth, tmp_path, capsys):
    val = video_dataset(clips, FIXED)
    assert main(['cache', 'fill', config(8, workers=2, val_dataloader=loader(val))]) == 0
    assert 'Epoch 4/4' in capsys.readouterr().out
    runner = train(tmp_path, video_dataset(clips), [cache_hook(cache, 8)], val=val)
    assert seen(runner) == truth
    assert counts(runner)['decodes'] == counts(runner, 'val')['decodes'] == 0


@pytest.mark.parametrize('endless', [False, True])
def test_a_small_folder_gets_the_earliest_deadlines(
    endless, config, clips, cache, tmp_path, capsys
):
    loading = dict(sampler=dict(type='InfiniteSampler')) if endless else {}
    loop = dict(by_epoch=False, max_iters=24) if endless else dict(by_epoch=True, max_epochs=4)
    path = config(1.5, train_dataloader=loader(video_dataset(clips), **loading), train_cfg=loop)
    assert main(['cache', 'fill', path]) == 0
    assert 'The folder is full.' in capsys.readouterr().out
    assert disk_usage(cache) <= cache_hook(cache, 1.5)['max_size']
    made = {(int(path.parent.name), int(path.stem)) for path in records(cache)}
    hooks = [cache_hook(cache, 0)]
    runner = train(tmp_path, video_dataset(clips), hooks, loading=loading, train_cfg=loop)
    reads = [(at // VIDEOS, sample[3][0]) for at, sample in enumerate(seen(runner))]
    assert len(made) >= 1.5 * VIDEOS
    assert set(reads[: len(made) - 2]) <= made


def test_proxies_are_built_ahead_with_no_seed(config, clips, cache, tmp_path, capsys):
    hooks, val = [cache_hook(cache, 8, format='proxy')], video_dataset(clips, FIXED)
    path = config(8, workers=2, custom_hooks=hooks, randomness={}, val_dataloader=loader(val))
    assert main(['cache', 'fill', path]) == 0
    assert ': 12 proxies' in capsys.readouterr().out
    assert main(['cache', 'info', str(cache), '--json']) == 0
    assert json.loads(capsys.readouterr().out)['proxies'] == VIDEOS
    runner = train(tmp_path, video_dataset(clips), hooks, val=val, seed=5)
    assert counts(runner)['decodes'] == counts(runner, 'val')['decodes'] == 0


class SlowModel(Hook):
    """Starts the filler, and then reads no faster than it works."""

    priority = 100

    def __init__(self, filler, cache):
        self.filler, self.cache = filler, cache

    def before_train_epoch(self, runner):
        if runner.epoch == 0:
            self.filler.start()

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        upcoming = list(runner.train_dataloader.batch_sampler)[batch_idx + 1 :][:1]
        self._wait_for(runner.epoch, upcoming[0] if upcoming else [])

    def after_train_epoch(self, runner):
        if runner.epoch + 1 < runner.max_epochs:
            runner.train_dataloader.sampler.set_epoch(runner.epoch + 1)
            self._wait_for(runner.epoch + 1, next(iter(runner.train_dataloader.batch_sampler)))

    def _wait_for(self, epoch, samples):
        deadline = time.monotonic() + TIMEOUT
        while not all(list(self.cache.glob(f'*/*/{epoch}/{at}.safetensors')) for at in samples):
            assert self.filler.is_alive() or self.filler.exitcode == 0
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_beside_a_run_it_finds_the_seed_and_stays_ahead(
    config, clips, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr('mmadapt._video.hook._HEARTBEAT_SECONDS', 0)
    loop = dict(by_epoch=True, max_epochs=8)
    arguments = ['cache', 'fill', config(2.5, randomness={}, train_cfg=loop)]
    filler = CONTEXT.Process(target=main, args=(arguments,), daemon=True)
    hooks = [cache_hook(cache, 2.5), SlowModel(filler, cache)]
    runner = train(tmp_path, video_dataset(clips), hooks, seed=None, epochs=8)
    filler.join(TIMEOUT)
    assert filler.exitcode == 0
    assert counts(runner)['decodes'] == 2  # The batch that was read before the filler started.
    bare = train(tmp_path, video_dataset(clips), [cache_hook(cache, 0)], seed=runner.seed, epochs=8)
    assert seen(runner) == seen(bare)


def test_fill_for_a_resumed_run_takes_the_checkpoints_seed(config, clips, cache, tmp_path):
    options = dict(
        seed=None, default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=2))
    )
    with pytest.raises(Stop):
        build(tmp_path, video_dataset(clips), [stop_at(14)], **options).train()
    assert main(['cache', 'fill', config(3, randomness={}), '--cfg-options', 'resume=True']) == 0
    assert {path.parent.name for path in records(cache)} == {'2', '3'}
    runner = train(tmp_path, video_dataset(clips), [cache_hook(cache, 3)], resume=True, **options)
    assert counts(runner)['hits'] == counts(runner)['samples'] == 2 * VIDEOS


def test_fill_says_what_is_wrong(config, own_clips, capsys):
    def error(**changes):
        assert main(['cache', 'fill', config(4, **changes)]) == 1
        message = capsys.readouterr().err.splitlines()[-1]
        assert message.startswith('mmadapt: error:')
        return message

    assert 'randomness.seed=N' in error(randomness={})
    assert 'has no FrameCacheHook' in error(custom_hooks=[])
    assert 'decodes no video' in error(train_dataloader=loader(video_dataset(own_clips, PACK)))
    assert 'max_size' in error(custom_hooks=[cache_hook(own_clips, 0)])
    assert 'Cannot write' in error(custom_hooks=[cache_hook(own_clips / 'list.txt/cache')])
    (own_clips / '4.mp4').write_bytes(b'')
    for workers in (0, 1):
        assert '4.mp4' in error(train_dataloader=loader(video_dataset(own_clips), workers))


def test_info_and_clear(clips, cache, tmp_path, capsys):
    hook = cache_hook(cache, 50)
    train(tmp_path, video_dataset(clips), [hook])
    capsys.readouterr()
    assert main(['cache', 'info', str(cache), '--json']) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found['records'], found['hit_rate'], found['decodes_avoided']) == (48, 0.75, 36)
    assert found['max_size_bytes'] == hook['max_size']
    assert found['used_bytes'] == pytest.approx(disk_usage(cache), rel=0.1)
    assert found['wait_seconds'] > 0
    assert [(run['state'], run['seed']) for run in found['runs']] == [('finished', 1)]
    assert found['views'][0]['epochs'] == [0, 1, 2, 3]

    assert main(['cache', 'info', str(cache / 'mmadapt-frames')]) == 0
    assert 'hit rate 75.0%, 36 of 48 decodes avoided' in capsys.readouterr().out
    assert main(['cache', 'clear', str(cache)]) == 0
    assert main(['cache', 'info', str(cache)]) == 0
    assert list(cache.iterdir()) == []
    assert main(['cache', 'clear', str(cache / 'nowhere')]) == 1
    assert 'There is no folder' in capsys.readouterr().err
