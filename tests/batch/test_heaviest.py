import numpy as np
import pytest

from mmadapt._batch.probe.heaviest import heaviest_draw


@pytest.mark.parametrize('batch_size', [4, 16, 64])
def test_the_draw_is_about_as_heavy_as_the_heaviest_batch_of_a_shuffled_run(batch_size):
    rng = np.random.default_rng(0)
    instances = rng.lognormal(1.5, 1, 6400).astype(int)
    epochs = [rng.permutation(instances).reshape(-1, batch_size) for _ in range(30)]
    real = np.concatenate(epochs).sum(axis=1)
    drawn = heaviest_draw(instances, batch_size, len(real))
    probed = instances.max() + drawn[1:].sum()
    assert 0.95 * real.max() <= probed <= 1.35 * real.max()


def test_no_sample_is_drawn_twice():
    assert heaviest_draw(np.array([1] * 9 + [50]), 3, 1e9).tolist() == [50, 1, 1]


def test_a_data_set_without_annotations_draws_zeros():
    assert heaviest_draw(np.zeros(5, int), 8, 100).tolist() == [0] * 8
