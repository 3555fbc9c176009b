"""The plan, the stored values and the way batches travel."""

import json

import numpy as np
import pytest
import torch

from mmadapt._video.pipeline.json_values import from_plain, to_plain
from mmadapt._video.policy.compression import compression_pays
from mmadapt._video.policy.windows import mean_window, window_length
from mmadapt._video.storage import record
from mmadapt._video.storage.formats import Clip, Codec, decode, encode
from mmadapt._video.storage.yuv import Picture, YuvStack
from tests.video.harness import FIXED, VIDEOS, cache_hook, counts, train, video_dataset


@pytest.mark.parametrize('budget', [0.25, 0.5, 1, 1.7, 3.5, 16])
def test_the_plan_uses_the_budget_and_spreads_the_decodes_evenly(budget):
    samples, window = 2000, mean_window(budget)
    served_until = np.zeros(samples, int)
    for epoch in range(40):
        misses = np.flatnonzero(served_until <= epoch).tolist()
        for sample in misses:
            served_until[sample] = epoch + window_length(sample, epoch, window, cold=epoch == 0)
        assert (served_until - epoch - 1).mean() == pytest.approx(budget, rel=0.02)
        assert epoch == 0 or len(misses) / samples == pytest.approx(1 / window, abs=0.005)


@pytest.mark.parametrize('budget', [0, 0.5, 1, 3.5, 4])
def test_the_window_is_twice_the_budget_plus_one(budget):
    assert mean_window(budget) == 2 * budget + 1


def test_a_real_run_avoids_the_planned_share_of_decodes(clips, tmp_path, monkeypatch):
    dataset = dict(type='RepeatDataset', dataset=video_dataset(clips, FIXED), times=2)
    hook = cache_hook(tmp_path, 2 * 3.5 * 4 / 3)  # These records fill four blocks, not three.
    monkeypatch.setattr('mmadapt._video.cache.compression_pays', lambda *args: False)
    runner = train(tmp_path, dataset, [hook], epochs=30, loading=dict(batch_size=24))
    after_the_first_epoch = counts(runner)['hits'] / (29 * 2 * VIDEOS)
    assert after_the_first_epoch == pytest.approx(7 / 8, abs=0.04)


def test_exact_records_are_compressed_only_when_the_budget_is_tight():
    tsn = dict(visits=100, plain_bytes=540_000, frames=300, pixels=340 * 256)
    assert compression_pays(1.7, **tsn)
    assert not compression_pays(20, **tsn)
    assert not compression_pays(1.7, **dict(tsn, visits=2))


@pytest.mark.parametrize('codec', [Codec.NONE, Codec.LOSSLESS])
def test_noise_comes_back_exactly(codec):
    frames = np.random.default_rng(0).integers(256, size=(3, 37, 51, 3), dtype=np.uint8)
    stack = YuvStack.of([Picture.from_rgb(frame) for frame in frames])
    for stored, expected in ((frames, frames), (stack, stack.rgb())):
        (clip,) = record.unpack(record.pack([encode(Clip(stored, {}), codec, 90)], {})).clips
        assert np.array_equal(decode(*clip).frames, expected)


def test_a_clip_taller_than_any_jpeg():
    frames = [np.full((256, 16, 3), number // 2, np.uint8) for number in range(300)]
    stack = YuvStack.of([Picture.from_rgb(frame) for frame in frames])
    pieces, notes = encode(Clip(stack, {}), Codec.JPEG, 90)
    assert np.abs(decode(np.concatenate(pieces), notes).frames.astype(int) - frames).max() <= 2


def test_fields_keep_their_types():
    values = [
        *(None, True, 3, 0.1, float('inf'), 'é', (1, [2, (3,)]), {1: 2, 'tuple': ()}),
        *(np.float32(0.1), np.bool_(True), np.zeros((0, 4), np.float32), np.eye(2, dtype=np.int32)),
        torch.tensor([0.1, 1.0]),
    ]
    assert repr(from_plain(json.loads(json.dumps(to_plain(values))))) == repr(values)
    with pytest.raises(TypeError, match='set'):
        to_plain([{1}])
