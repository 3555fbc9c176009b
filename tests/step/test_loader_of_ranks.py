"""The virtual ranks get the samples that the recipe's own samplers would give them."""

import tracemalloc
from itertools import islice

import pytest
from mmengine.dataset import DefaultSampler, InfiniteSampler

from mmadapt._step.virtual_ranks.loader import as_rank
from mmadapt._step.virtual_ranks.shared_order import share_order


def samplers(kind, ranks, samples, **options):
    found = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            found.append(kind(range(samples), seed=7, **options))
    return found


@pytest.mark.parametrize(('ranks', 'samples'), [(4, 23), (4, 24), (7, 3)])
@pytest.mark.parametrize(
    ('kind', 'options'),
    [
        (DefaultSampler, {}),
        (DefaultSampler, dict(round_up=False, shuffle=False)),
        (InfiniteSampler, {}),
        (InfiniteSampler, dict(shuffle=False)),
    ],
)
def test_a_shared_shuffle_gives_each_rank_its_own_samples(kind, options, ranks, samples):
    stock, shared = (samplers(kind, ranks, samples, **options) for _ in range(2))
    share_order(shared)
    for epoch in range(2):
        for theirs, ours in zip(stock, shared):
            theirs.set_epoch(epoch)
            ours.set_epoch(epoch)
            assert [*islice(ours, 30)] == [*islice(theirs, 30)]


@pytest.mark.parametrize('kind', [DefaultSampler, InfiniteSampler])
def test_a_thousand_ranks_keep_no_list_of_a_million_samples(kind):
    shared = samplers(kind, 1024, 10**6)
    share_order(shared)
    tracemalloc.start()
    try:
        streams = [*map(iter, shared)]
        assert len({*map(next, streams)}) == 1024
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
