"""Ranks that each have a folder of their own."""

import runpy
from functools import partial
from pathlib import Path

import pytest

from mmadapt._video.storage.folder import OVERHEAD_BYTES
from mmadapt._video.storage.layout import footprint
from tests.video.harness import FIXED, VIDEOS, cache_hook, seen, train, video_dataset
from tests.video.processes import Run, join_group

SIMULATION = Path(__file__).parents[3] / 'tools/benchmarks/video/nodes.py'
decodes_per_sample = runpy.run_path(str(SIMULATION))['decodes_per_sample']


def test_in_a_simulation_eight_nodes_decode_little_more_than_one():
    one, eight = (decodes_per_sample(nodes, 11, epochs=256, videos=200) for nodes in (1, 8))
    assert eight <= 1.7 * one


def _join(rendezvous, rank):
    from mmadapt._video import cache

    cache.compression_pays = lambda *args: False  # So that every record has one size.
    join_group(rendezvous, rank)


def two_ranks(tmp_path, dataset, hook, **options):
    runs = [
        Run(
            tmp_path,
            dataset,
            [dict(hook, cache_dir=str(tmp_path / f'disk{rank}'))],
            prepare=partial(_join, tmp_path / 'meet', rank),
            launcher='pytorch',
            **options,
        )
        for rank in range(2)
    ]
    return [run.result() for run in runs]


def test_two_real_ranks_decode_what_the_simulation_says(clips, tmp_path):
    videos, epochs, budget = 4 * VIDEOS, 20, 1.5
    dataset = dict(type='RepeatDataset', dataset=video_dataset(clips, FIXED), times=4)
    size = OVERHEAD_BYTES + int(budget * videos * footprint(4 * 32 * 32 * 3 + 1))
    hook = cache_hook(tmp_path, max_size=size)
    ranks = two_ranks(tmp_path, dataset, hook, epochs=epochs, loading=dict(batch_size=12))
    real = sum(rank['decodes'] for rank in ranks) / (videos * epochs)
    simulated = decodes_per_sample(2, budget, epochs, videos, seed=1)
    print(f'real {real:.3f}, simulated {simulated:.3f}')
    assert real == pytest.approx(simulated, rel=0.1)
    assert '1 of 2 ranks see this folder' in ranks[0]['log']


@pytest.mark.parametrize('endless', [False, True])
def test_each_folder_gets_only_what_its_rank_reads(endless, clips, tmp_path):
    dataset = video_dataset(clips, indices=11)  # So that the ranks' turns shift, or are padded.
    options = dict(loading=dict(batch_size=1))
    if endless:
        options['loading'].update(sampler=dict(type='InfiniteSampler'))
        options.update(train_cfg=dict(by_epoch=False, max_iters=22))
    ranks = two_ranks(tmp_path, dataset, cache_hook(tmp_path, 50), **options)
    alone = {sample[0] for sample in seen(train(tmp_path, dataset, [cache_hook(tmp_path, 0)]))}
    assert alone <= {sample[0] for rank in ranks for sample in rank['seen']}
    for number, rank in enumerate(ranks):
        own = [sample for sample in rank['seen'] if sample[0] in alone]
        assert len(list(tmp_path.glob(f'disk{number}/*/*/*/*.safetensors'))) == len(own)
        assert rank['hits'] == len(own) - len({sample[3][0] for sample in own})
