"""A dataset that adds code of its own around the pipeline keeps both that code and the cache."""

import numpy as np
import pytest
from mmaction.datasets import VideoDataset
from mmengine.dataset import Compose

from tests.video.harness import (
    FIXED,
    FORMATS,
    TRAIN,
    VIDEOS,
    cache_hook,
    counts,
    log_of,
    seen,
    train,
    video_dataset,
)


class Retries(VideoDataset):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except RuntimeError:  # decord's
            return self[np.random.randint(len(self))]


class Rejects(VideoDataset):
    def prepare_data(self, index):
        try:
            return super().prepare_data(index)
        except RuntimeError:
            return None


class Relabels(VideoDataset):
    def prepare_data(self, index):
        sample = self.pipeline(dict(self.get_data_info(index), label=100 + index))
        return dict(sample, inputs=255 - sample['inputs'])


class Multigrid(VideoDataset):
    def prepare_data(self, index):
        self.pipeline.transforms[4].crop_size = (20 + index, 20)
        return super().prepare_data(index)


class OneByOne(VideoDataset):
    def prepare_data(self, index):
        return Compose(self.pipeline.transforms)(self.get_data_info(index))


class TwoViews(VideoDataset):
    def prepare_data(self, index):
        first, second = super().prepare_data(index), super().prepare_data(index)
        return dict(first, inputs=first['inputs'].int() - second['inputs'].int())


def dataset_of(kind, clips, pipeline=TRAIN):
    return dict(video_dataset(clips, pipeline), type=kind)


@pytest.mark.parametrize('kind', [Retries, Rejects])
@pytest.mark.parametrize('format', FORMATS)
def test_a_dataset_that_skips_broken_videos(kind, format, own_clips, tmp_path):
    (own_clips / '7.mp4').write_bytes(b'not a video')
    cold, warm = (
        train(tmp_path, dataset_of(kind, own_clips), [cache_hook(tmp_path, 20, format=format)])
        for _ in range(2)
    )
    assert seen(cold) == seen(warm)
    assert len({sample[0] for sample in seen(cold)}) == 4 * VIDEOS
    assert [7] not in [sample[3] for sample in seen(cold)]
    assert counts(cold)['hits'] >= 3 * (VIDEOS - 1)
    assert type(cold.train_dataloader.dataset.pipeline) is Compose


@pytest.mark.parametrize(('kind', 'hits'), [(Relabels, VIDEOS), (Multigrid, 0), (OneByOne, 0)])
def test_what_a_dataset_does_around_its_pipeline_is_kept(kind, hits, clips, tmp_path):
    stock, cached = (
        train(tmp_path, dataset_of(kind, clips, FIXED), hooks, epochs=2)
        for hooks in ([], [cache_hook(tmp_path, 20)])
    )
    assert seen(cached) == seen(stock)
    assert counts(cached)['hits'] == hits
    assert (f'{kind.__name__} changes its transforms' in log_of(cached)) == (not hits)


def test_a_second_view_is_another_draw(clips, tmp_path):
    runner = train(tmp_path, dataset_of(TwoViews, clips), [cache_hook(tmp_path, 20)], epochs=2)
    assert all(difference.any() for difference in runner.model.pixels['loss'])
