"""Each index gets the right epoch, however a resumed run passes over what it has seen."""

import itertools

import pytest
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import DataLoader

from mmadapt._engine.keyed_loader import KeyedLoader, epoch_orders

SAMPLES = range(7)


class Skipping(InfiniteSampler):
    """Stands in for onedl-mmengine's sampler, whose loop resumes by calling ``skip``."""

    def skip(self, num_samples):
        self.indices = itertools.islice(self._indices_of_rank(), num_samples, None)


def keyed(kind):
    return KeyedLoader(DataLoader(SAMPLES, 3, sampler=kind(SAMPLES, seed=1)), SAMPLES)


def first(batches, count):
    return list(itertools.islice(batches, count))


@pytest.fixture(params=[(0, 1), (1, 3)], ids=['alone', 'rank 1 of 3'])
def rank(request, monkeypatch):
    for module in ('mmengine.dataset.sampler', 'mmadapt._engine.keyed_loader'):
        monkeypatch.setattr(f'{module}.get_dist_info', lambda: request.param)
    return request.param


def test_an_endless_loader_starts_at_the_beginning_each_time(rank):
    loader = keyed(InfiniteSampler)
    batches = first(loader.indices, 6)
    assert first(loader.indices, 6) == batches
    orders = enumerate(first(epoch_orders(loader), 9))
    everything = [(sample, epoch, 0) for epoch, order in orders for sample in order]
    assert list(itertools.chain(*batches)) == everything[rank[0] :: rank[1]][:18]
    assert [[key.sample for key in batch] for batch in batches] == first(loader.batch_sampler, 6)


def test_keys_move_with_a_sampler_that_skips(rank):
    loader = keyed(Skipping)
    batches = first(loader.indices, 8)
    loader.sampler.skip(5 * 3)
    assert first(loader.indices, 3) == batches[5:]


def test_the_epoch_is_the_samplers_however_many_passes_were_prefetched():
    loader = keyed(DefaultSampler)
    for epoch in (0, 0, 4):
        loader.sampler.set_epoch(epoch)
        assert {key.epoch for batch in loader.indices for key in batch} == {epoch}


def test_each_lap_of_padding_is_a_read_of_its_own():
    loader = keyed(DefaultSampler)
    loader.sampler.total_size = loader.sampler.num_samples = 16
    keys = list(itertools.chain(*loader.indices))
    assert len(set(keys)) == 16
    assert [key.repeat for key in keys] == [0] * 7 + [1] * 7 + [2] * 2
