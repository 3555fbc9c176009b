import shutil

import pytest

from tests.video.harness import (
    VIDEOS,
    cache_hook,
    leave_out_slow_logging,
    seen,
    train,
    video_dataset,
    write_clip,
    write_list,
)


@pytest.fixture(scope='session')
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp('clips')
    names = [write_clip(folder / f'{seed}.mp4', seed).name for seed in range(VIDEOS)]
    return write_list(folder, names)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / 'cache'


@pytest.fixture
def own_clips(clips, tmp_path):
    """A copy that the test may alter."""
    return shutil.copytree(clips, tmp_path / 'clips')


@pytest.fixture(scope='session')
def _truth():
    return []


@pytest.fixture
def truth(_truth, clips, tmp_path):
    """The samples of the default four epochs, made with nothing stored."""
    if not _truth:
        _truth.extend(seen(train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 0)])))
    return _truth


@pytest.fixture(autouse=True)
def quick_runners(monkeypatch):
    leave_out_slow_logging(monkeypatch.setattr)
