"""The search, on simulated memory curves."""

import random

import pytest

from mmadapt._core.search import Trial, largest_fitting, search

GIB = 2**30
LIMIT = 24 * GIB
CEILING = 0.9 * LIMIT


def simulate(curve, sizes, baseline, preferred=None):
    def try_size(size):
        peak = int(curve(size))
        return Trial(size, peak if peak <= LIMIT else None, peak <= CEILING)

    return search(
        try_size, sizes, ceiling_bytes=CEILING, baseline_bytes=baseline, preferred=preferred
    )


def seeded_curve(rng, power=1.0):
    """A curve that meets the ceiling at a random size, and its baseline."""
    fixed = rng.uniform(0.2, 12) * GIB
    largest = 2 ** rng.uniform(1.1, 11)
    linear_share = rng.uniform(0.2, 0.9)

    def curve(size):
        x = size / largest
        return fixed + (CEILING - fixed) * (linear_share * x + (1 - linear_share) * x**power)

    return curve, fixed * rng.uniform(0.6, 1)


def assert_big_enough(trials, curve):
    best = largest_fitting(trials)
    assert best.peak_bytes >= 0.85 * CEILING or curve(best.batch_size + 1) > CEILING


def test_affine_memory_takes_at_most_four_trials_and_no_oom():
    rng = random.Random(0)
    for _ in range(500):
        curve, baseline = seeded_curve(rng)
        trials = simulate(curve, range(1, 10_000), baseline)
        assert len(trials) <= 4
        assert all(t.peak_bytes is not None for t in trials)
        assert_big_enough(trials, curve)


def test_so_does_affine_memory_of_which_the_weights_take_half():
    rng = random.Random(5)
    for _ in range(500):
        fixed, largest = rng.uniform(0.4, 0.75) * LIMIT, 2 ** rng.uniform(1.1, 15)

        def curve(size, fixed=fixed, largest=largest):
            return fixed + (CEILING - fixed) * size / largest

        trials = simulate(curve, range(1, 100_000), fixed * rng.uniform(0.6, 1))
        assert len(trials) <= 4
        assert_big_enough(trials, curve)


def test_memory_growing_faster_than_linearly_takes_at_most_seven_trials():
    rng = random.Random(1)
    for _ in range(500):
        curve, baseline = seeded_curve(rng, power=rng.uniform(1.2, 3))
        trials = simulate(curve, range(1, 10_000), baseline)
        assert len(trials) <= 7
        assert_big_enough(trials, curve)


@pytest.mark.parametrize('slope', [0, -(2**20)])
def test_flat_or_falling_readings_end_on_a_tried_size(slope):
    trials = simulate(lambda size: 4 * GIB + slope * size, range(1, 513), 3 * GIB)
    assert largest_fitting(trials) == trials[-1]
    assert trials[-1].batch_size == 512


def test_the_configured_size_is_kept_whenever_it_fits():
    rng = random.Random(2)
    for _ in range(500):
        curve, baseline = seeded_curve(rng)
        configured = max(size for size in range(1, 2100) if curve(size) <= CEILING)
        trials = simulate(curve, range(1, configured + 1), baseline, preferred=configured)
        assert largest_fitting(trials).batch_size == configured


def test_any_readings_end_within_the_bounds_on_a_tried_size_that_fits():
    rng = random.Random(3)
    for _ in range(1000):
        smooth, baseline = seeded_curve(rng, power=rng.uniform(0.3, 4))
        noise = rng.choice([0, 0.05, 0.5])
        step = rng.choice([1, 1, 8, 64])
        sizes = sorted(rng.sample(range(1, 3000), rng.choice([1, 2, 10, 2000])))

        def curve(size, smooth=smooth, noise=noise, step=step):
            return smooth(-(-size // step) * step) * (1 + rng.uniform(-noise, noise))

        trials = simulate(curve, sizes, baseline, preferred=rng.choice(sizes))
        tried = [t.batch_size for t in trials]
        assert len(set(tried)) == len(tried) <= 40
        assert set(tried) <= set(sizes)
        best = largest_fitting(trials)
        assert best.peak_bytes <= CEILING if best else sizes[0] in tried


def test_size_one_is_tried_only_when_two_does_not_fit():
    trials = simulate(lambda size: (2 + 15 * size) * GIB, range(1, 65), GIB)
    assert [(t.batch_size, t.fits) for t in trials] == [(2, False), (1, True)]


def test_on_affine_memory_the_trials_are_cheap_and_end_near_the_ceiling():
    rng = random.Random(4)
    shares = []
    for _ in range(500):
        curve, baseline = seeded_curve(rng)
        trials = simulate(curve, range(1, 10_000), baseline)
        best = largest_fitting(trials)
        # The smallest sizes are too coarse for the bound: 2, 4 and 5 may be tried to choose 4.
        assert sum(t.batch_size for t in trials) <= max(2.5 * best.batch_size, 11)
        shares.append(best.peak_bytes / CEILING)
    assert sum(shares) / len(shares) > 0.95


def test_a_size_that_clearly_cannot_fit_is_not_tried():
    trials = simulate(lambda size: (1 + 8.5 * size) * GIB, range(1, 65), GIB)
    assert [t.batch_size for t in trials] == [2]


def test_a_large_workspace_does_not_cost_the_configured_size():
    trials = simulate(lambda size: (19 + size / 10) * GIB, range(1, 17), 12 * GIB, preferred=16)
    assert largest_fitting(trials).batch_size == 16


def test_a_largest_size_far_below_the_ceiling_takes_two_trials():
    trials = simulate(lambda size: GIB + size * 2**20, range(1, 513), GIB, preferred=64)
    assert [t.batch_size for t in trials] == [2, 512]
