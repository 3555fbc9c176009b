"""The shortcuts against what they stand for, on noise, where any rounding would show."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco

from mmadapt._loading.fast.colour import _shift
from mmadapt._loading.fast.images import Window, defer, resized
from mmadapt._loading.fast.masks import Patch


def test_a_window_of_a_resize():
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(1400, 1400, 3), dtype=np.uint8)
    for number in range(1500):
        height, width = rng.integers(1, 1400 if number % 50 == 0 else 120, 2).tolist()
        ratios = rng.choice([0.5, 2, 1, 1 / 3, rng.uniform(0.1, 3), rng.uniform(0.95, 1.05)], 2)
        size = [max(round(n * r), 1) for n, r in zip((width, height), ratios[[0, number % 2]])]
        spans = [sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in size[::-1]]
        image, window = noise[:height, :width], Window(*spans[0], *spans[1])
        ours = resized(defer(image), *size).draw(window)
        assert np.array_equal(ours, window.of(cv2.resize(image, size))), (image.shape, size, window)


def test_every_shift_of_every_level():
    levels = np.arange(256)
    hsv = np.dstack([levels % 181, levels, levels[::-1]])
    for amount in range(-300, 301):
        ours = hsv.astype(np.uint8)
        _shift(ours, amount, amount, -amount)
        assert np.array_equal(ours[..., 0], (hsv[..., 0] + amount) % 180), amount
        assert np.array_equal(ours[..., 1:], (hsv[..., 1:] + [amount, -amount]).clip(0, 255))


def test_the_mean_of_every_pair_of_levels_is_cut_off():
    first, second = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    expected = (first.astype(int) + second) // 2
    assert np.array_equal(cv2.addWeighted(first, 0.5, second, 0.5, -0.25), expected)


@pytest.mark.parametrize('density', [0, 0.0005, 0.02, 0.5, 0.999, 1])
def test_run_lengths_decode_as_in_pycocotools(density):
    rng = np.random.default_rng(0)
    for _ in range(30):
        mask = (rng.random(rng.integers(1, 150, 2)) < density).astype(np.uint8)
        patch = Patch.of_runs(coco.encode(np.asfortranarray(mask))['counts'], len(mask))
        ours, (width, height) = np.zeros_like(mask), patch.columns.shape
        ours[patch.top : patch.top + height, patch.left : patch.left + width] = patch.columns.T
        assert np.array_equal(ours, mask)
