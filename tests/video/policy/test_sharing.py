"""Ranks and jobs that use one folder at once."""

from functools import partial

from mmadapt._video.storage.ledger import locked_ledger
from tests.video.harness import (
    VIDEOS,
    AfterEachIteration,
    cache_hook,
    counts,
    disk_usage,
    seen,
    train,
    video_dataset,
)
from tests.video.processes import CONTEXT, InStep, Run, join_group

EPOCHS = 8


def _check_budget(cache, max_size, runner):
    with locked_ledger(f'{cache}/mmadapt-frames/ledger'):
        assert disk_usage(cache) <= max_size


def two_jobs(clips, tmp_path, budget, seeds):
    cache, barrier = tmp_path / 'cache', CONTEXT.Barrier(2)
    hook = cache_hook(cache, budget)
    check = AfterEachIteration(partial(_check_budget, cache, hook['max_size']))
    runs = [
        Run(
            tmp_path / f'job{number}',
            video_dataset(clips),
            [hook, InStep(barrier), check],
            seed=seed,
            epochs=EPOCHS,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01 * (number + 1))),
        )
        for number, seed in enumerate(seeds)
    ]
    return [run.result() for run in runs]


def alone(clips, tmp_path, budget, **options):
    hooks = [cache_hook(tmp_path / 'alone', budget)]
    return train(tmp_path, video_dataset(clips), hooks, epochs=EPOCHS, **options)


def test_two_jobs_of_a_sweep_decode_each_video_once_between_them(clips, tmp_path):
    first, second = two_jobs(clips, tmp_path, 20, seeds=(1, 1))
    assert first['seen'] == second['seen'] == seen(alone(clips, tmp_path, 0))
    assert first['decodes'] + second['decodes'] == VIDEOS


def test_they_share_their_decodes_on_a_small_budget_too(clips, tmp_path):
    first, second = two_jobs(clips, tmp_path, 3, seeds=(1, 1))
    single = alone(clips, tmp_path, 3)
    assert first['seen'] == second['seen'] == seen(single)
    assert first['decodes'] + second['decodes'] < 1.5 * counts(single)['decodes']


def test_two_different_jobs_split_one_budget(clips, tmp_path):
    for seed, job in enumerate(two_jobs(clips, tmp_path, 3, seeds=(0, 1))):
        assert job['seen'] == seen(alone(clips, tmp_path, 0, seed=seed))
        assert job['hits'] > EPOCHS * VIDEOS / 2


def test_two_ranks_read_what_one_would(clips, tmp_path):
    dataset = video_dataset(clips, indices=11)  # So that the sampler pads each epoch.
    options = dict(launcher='pytorch', randomness=dict(seed=1, diff_rank_seed=True))
    hooks = [cache_hook(tmp_path / 'cache', 3)]
    runs = [
        Run(
            tmp_path,
            dataset,
            hooks,
            prepare=partial(join_group, tmp_path / 'meet', rank),
            **options,
        )
        for rank in range(2)
    ]
    ranks = [run.result() for run in runs]
    together = {sample[0] for rank in ranks for sample in rank['seen']}
    single = {sample[0] for sample in seen(train(tmp_path, dataset, [cache_hook(tmp_path, 0)]))}
    assert single < together
    assert len(together) == 4 * 12
    assert sum(rank['hits'] for rank in ranks) >= 22
    assert 'of 12 decodes avoided' in ranks[0]['log']
