"""The cache changes when a sample is made, never what it is."""

import ast
import re

import numpy as np
import pytest
from mmcv.transforms import BaseTransform
from scipy.stats import ks_2samp

from tests.video.harness import (
    AUGMENT,
    DECODE,
    FIXED,
    JITTER,
    NATIVE,
    OPEN,
    PACK,
    RESIZE,
    SAMPLE,
    TRAIN,
    VIDEOS,
    cache_hook,
    counts,
    log_of,
    records,
    seen,
    train,
    video_dataset,
)


@pytest.mark.parametrize(
    ('budget', 'loading'),
    [
        (0.3, {}),
        (1, dict(workers=2)),
        (2, dict(workers=2, persistent_workers=True)),
        (100, dict(workers=1, batch_size=5)),
    ],
)
def test_samples_are_the_same_for_any_budget_and_workers(budget, loading, clips, truth, tmp_path):
    hooks = [cache_hook(tmp_path, budget)]
    runner = train(tmp_path, video_dataset(clips), hooks, loading=loading)
    assert seen(runner) == truth
    assert counts(runner)['hits'] > 0
    assert counts(runner)['decord_decodes'] == 0


def test_every_visit_and_every_seed_draws_its_own_sample(clips, truth, tmp_path):
    other = seen(train(tmp_path, video_dataset(clips), [cache_hook(tmp_path)], seed=2))
    assert len({sample[0] for sample in truth + other}) == 2 * 4 * VIDEOS


def test_with_random_transforms_off_the_run_equals_stock(clips, tmp_path):
    dataset = video_dataset(clips, FIXED)
    stock = train(tmp_path, dataset, [], val=dataset)
    cached = train(tmp_path, dataset, [cache_hook(tmp_path, 4)], val=dataset)
    assert seen(cached) == seen(stock)
    assert seen(cached, 'predict') == seen(stock, 'predict')
    assert cached.model.weight == stock.model.weight
    assert counts(cached)['hits'] > 0


def test_random_transforms_keep_their_distributions(clips, tmp_path):
    def draws(hooks):
        rows = []
        for *_, meta in seen(train(tmp_path, video_dataset(clips), hooks, epochs=30)):
            numbers = re.findall(r'\[.*\]', meta['frame_inds'] + '\n' + meta['crop_bbox'])
            frames, box = map(ast.literal_eval, numbers)
            rows.append([frames[0], frames[2], *box, 'True' in meta['flip']])
        return np.array(rows, float)

    stock, cached = draws([]), draws([cache_hook(tmp_path, 4)])
    for column in range(stock.shape[1]):
        assert ks_2samp(stock[:, column], cached[:, column], method='asymp').pvalue > 0.005
    # The streams of the stages and of the generators must not echo each other either.
    assert np.abs(np.corrcoef(stock.T) - np.corrcoef(cached.T)).max() < 0.2


PIPELINES = {
    'in-place flip of shared frames': [RESIZE, dict(type='RandomCrop', size=32), dict(type='Flip')],
    'no fixed resize': [dict(type='RandomRescale', scale_range=(34, 44)), *AUGMENT],
    'nothing after decoding': [],
    'lazy': [*({**step, 'lazy': True} for step in (RESIZE, *AUGMENT)), dict(type='Fuse')],
    'multi-scale crop': [RESIZE, dict(type='MultiScaleCrop', input_size=32, scales=(1, 0.8))],
    'yuv crops': NATIVE[3:-2],
    'two yuv crops and a flip': [
        *(dict(type='RandomCrop', size=size) for size in (45, 31)),
        dict(type='Flip'),
    ],
    'a yuv crop that shrinks': [dict(type='RandomResizedCrop'), dict(AUGMENT[1], scale=(16, 16))],
    'colour at read time': [RESIZE, JITTER, *AUGMENT, dict(type='RandomErasing')],
}


@pytest.mark.parametrize('name', PIPELINES)
def test_samples_equal_what_the_stock_pipeline_makes_of_the_same_draws(
    name, clips, tmp_path, monkeypatch
):
    """With every stream restarted at each transform, stock and cached draw the same numbers."""
    import random

    def call(transform, results):
        random.seed(results.get('sample_idx', 0))
        np.random.seed(results.get('sample_idx', 0))
        return transform.transform(results)

    monkeypatch.setattr(BaseTransform, '__call__', call)
    dataset = video_dataset(clips, [OPEN, SAMPLE, DECODE, *PIPELINES[name], *PACK])
    cached = train(tmp_path, dataset, [cache_hook(tmp_path, 20)], epochs=3)
    assert seen(cached) == seen(train(tmp_path, dataset, [], epochs=3))
    assert counts(cached)['hits'] == 2 * VIDEOS


@pytest.mark.parametrize('pipeline', [TRAIN, NATIVE], ids=['rgb', 'yuv'])
def test_compressed_records_give_the_same_samples(pipeline, clips, tmp_path, monkeypatch):
    bare = train(tmp_path, video_dataset(clips, pipeline), [cache_hook(tmp_path, 0)])
    monkeypatch.setattr('mmadapt._video.cache.compression_pays', lambda *args: True)
    runner = train(tmp_path, video_dataset(clips, pipeline), [cache_hook(tmp_path, 20)])
    assert seen(runner) == seen(bare)
    assert counts(runner)['hits'] == 3 * VIDEOS
    assert all(b'magicyuv' in path.read_bytes() for path in records(tmp_path))


class Stamp:
    """A transform with state: it has to see the samples as they are read."""

    def __init__(self):
        self.calls = 0

    def __call__(self, results):
        self.calls += 1
        results['imgs'] = [np.full_like(image, self.calls) for image in results['imgs']]
        return results


def test_an_unknown_transform_runs_at_read_time(clips, tmp_path):
    dataset = video_dataset(clips, [OPEN, SAMPLE, DECODE, RESIZE, Stamp(), *AUGMENT, *PACK])
    runner = train(tmp_path, dataset, [cache_hook(tmp_path, 20)])
    assert [int(one.max()) for one in runner.model.pixels['loss']] == list(range(1, 49))
    assert counts(runner)['hits'] == 3 * VIDEOS
    assert 'for each sample: Stamp, RandomResizedCrop' in log_of(runner)


def test_a_rejected_sample_is_replaced_by_another(clips, tmp_path):
    pipeline = [*TRAIN[:-2], lambda results: results if results['label'] else None, *PACK]
    labels = [
        one[3]
        for one in seen(train(tmp_path, video_dataset(clips, pipeline), [cache_hook(tmp_path)]))
    ]
    assert len(labels) == 4 * VIDEOS
    assert [0] not in labels


def test_an_error_in_a_transform_at_read_time_stays_what_it_is(clips, tmp_path):
    pipeline = [*TRAIN[:-2], lambda results: results['missing'], *PACK]
    with pytest.raises(KeyError, match='missing'):
        train(tmp_path, video_dataset(clips, pipeline), [cache_hook(tmp_path)])


def _wrapped(kind, clips):
    plain = video_dataset(clips)
    if kind == 'ConcatDataset':
        return dict(type=kind, datasets=[plain, video_dataset(clips, FIXED, indices=4)]), {}
    if kind == 'RepeatDataset':
        return dict(type=kind, dataset=plain, times=2), {}
    collate = dict(collate_fn=dict(type='repeat_pseudo_collate'))
    return dict(plain, type=kind, num_repeats=3), collate


@pytest.mark.parametrize(
    ('kind', 'distinct'),
    [('ConcatDataset', 4 * 12 + 4), ('RepeatDataset', 4 * 24), ('RepeatAugDataset', 4 * 36)],
)
def test_dataset_wrappers(kind, distinct, clips, tmp_path):
    dataset, loading = _wrapped(kind, clips)
    bare, cached = (
        train(tmp_path, dataset, [cache_hook(tmp_path, budget)], loading=loading)
        for budget in (0, 5)
    )
    assert seen(cached) == seen(bare)
    assert len({sample[0] for sample in seen(cached)}) == distinct
    assert counts(cached)['hits'] >= counts(cached)['samples'] / 2


def test_repeat_aug_dataset_equals_stock_with_random_transforms_off(clips, tmp_path):
    dataset, loading = _wrapped('RepeatAugDataset', clips)
    dataset['pipeline'] = FIXED
    stock, cached = (
        train(tmp_path, dataset, hooks, loading=loading, epochs=2)
        for hooks in ([], [cache_hook(tmp_path, 10)])
    )
    assert seen(cached) == seen(stock)


def test_a_sampler_that_repeats_an_index_gets_a_new_draw_each_time(clips, tmp_path):
    loading = dict(sampler=[0, 1, 0, 0])
    runner = train(tmp_path, video_dataset(clips), [cache_hook(tmp_path)], loading=loading)
    assert len({sample[0] for sample in seen(runner)}) == 16


@pytest.mark.parametrize('format', ['JPG', 'Proxy'])
def test_deterministic_validation_is_made_once_and_never_lossy(format, clips, tmp_path):
    val = video_dataset(clips, FIXED, test_mode=True)
    hooks = [cache_hook(tmp_path, 4, format=format)]
    runner = train(tmp_path, video_dataset(clips), hooks, val=val)
    assert counts(runner, 'val')['decodes'] == len(records(tmp_path, 'val')) == VIDEOS
    stock = train(tmp_path, video_dataset(clips), [], val=val, epochs=1)
    assert seen(runner, 'predict') == 4 * seen(stock, 'predict')


@pytest.mark.parametrize(
    ('pipeline', 'stored'), [([*FIXED[:-2], JITTER, *PACK], VIDEOS), (TRAIN, 0)]
)
def test_random_validation_stays_random(pipeline, stored, clips, tmp_path):
    val = video_dataset(clips, pipeline)
    runner = train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 8)], val=val, epochs=2)
    assert len({sample[0] for sample in seen(runner, 'predict')}) == 2 * VIDEOS
    assert len(records(tmp_path, 'val')) == stored


@pytest.mark.parametrize('pipeline', [TRAIN, NATIVE], ids=['rgb', 'yuv'])
def test_jpeg_is_close_to_raw_and_the_same_on_a_hit_as_on_a_miss(pipeline, clips, tmp_path):
    raw, fresh, stored = (
        train(
            tmp_path, video_dataset(clips, pipeline), [cache_hook(tmp_path, budget, format=format)]
        )
        for format, budget in (('raw', 0), ('jpeg', 0), ('jpeg', 3))
    )
    assert seen(stored) == seen(fresh) != seen(raw)
    assert [one[1:] for one in seen(stored)] == [one[1:] for one in seen(raw)]
    errors = [
        (ours.float() - exact.float()).abs().mean()
        for ours, exact in zip(stored.model.pixels['loss'], raw.model.pixels['loss'])
    ]
    assert np.mean(errors) < 6
