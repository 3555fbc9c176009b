"""A run with FastPipelineHook ends with the weights of one without it."""

import os
from functools import partial

import pytest
from mmcv.transforms import Resize
from mmengine.registry import TRANSFORMS
from mmengine.runner import Runner

from mmadapt._batch.probe.timing import Timer
from mmadapt._core.pace import Cost
from mmadapt._loading.check import SAMPLES
from mmadapt._loading.fast import colour, known, pipeline
from mmadapt._loading.transfer import SharedMemoryCollate
from tests.integration import recipes
from tests.integration.conftest import digits  # noqa: F401
from tests.loading.pipelines import (
    BOXES,
    FLIP,
    LOAD,
    MASKS,
    PACK,
    build,
    holders_of,
    read_all,
    rtmdet,
    segmentation,
    speed_up,
    step,
    yolox,
)
from tests.loading.runs import FAST, Run, assert_same_weights, data_set, noted
from tests.resume.conftest import device, quick_runs  # noqa: F401

WORKERS = dict(num_workers=1)
PERSISTENT = dict(num_workers=2, persistent_workers=True)
pytestmark = pytest.mark.usefixtures('quick_runs')


@pytest.fixture
def scenes(records):
    return lambda folder: data_set(records[:12], noted(segmentation(), folder))


def compare(tmp_path, scope, dataset, hooks=lambda folder: [], place=0, checked=1, **options):
    """Train without the hook and with it. Only the check at the start may run stock pipelines."""

    def with_hook(folder):
        others = hooks(folder)
        return [*others[:place], FAST, *others[place:]]

    stock = Run(tmp_path / 'stock', scope, dataset, hooks, **options)
    fast = Run(tmp_path / 'fast', scope, dataset, with_hook, **options)
    assert_same_weights(stock, fast)
    assert 'F' not in stock.notes
    assert fast.notes.count('S') == checked * SAMPLES < fast.notes.count('F')
    assert 'leaves the pipeline unchanged' not in fast.log
    return fast


@pytest.mark.parametrize(
    ('iters', 'loader'),
    [
        (0, {}),
        (0, WORKERS),
        (0, PERSISTENT),
        (9, PERSISTENT),
        (9, dict(WORKERS, sampler=dict(type='DefaultSampler'))),
    ],
)
def test_each_loop_and_kind_of_worker(tmp_path, scenes, iters, loader):
    run = compare(tmp_path, 'mmseg', scenes, iters=iters, loader=loader)
    assert isinstance(run.runner.train_dataloader.collate_fn, SharedMemoryCollate) == bool(loader)
    assert 'takes over LoadImageFromFile' in run.log and 'run as they are: NoteRunner.' in run.log


@pytest.mark.ops
def test_a_spawned_worker(tmp_path, records):
    def dataset(folder):
        return data_set(records[:9], noted(rtmdet(MASKS), folder))

    forked = dict(num_workers=1, persistent_workers=True)
    stock = Run(tmp_path / 'stock', 'mmdet', dataset, [], loader=forked)
    spawned = dict(forked, multiprocessing_context='spawn')
    fast = Run(tmp_path / 'fast', 'mmdet', dataset, [FAST], loader=spawned)
    assert_same_weights(stock, fast)
    assert fast.notes.count('S') == SAMPLES


def test_wrapped_data_sets(tmp_path, records):
    def dataset(folder):
        parts = [data_set(records[:6], noted(segmentation(side), folder)) for side in (16, 32)]
        parts[0] = dict(type='RepeatDataset', dataset=parts[0], times=2)
        return dict(type='ConcatDataset', datasets=parts)

    compare(tmp_path, 'mmseg', dataset, checked=2, loader=dict(WORKERS, num_batch_per_epoch=4))


@pytest.mark.ops
@pytest.mark.parametrize(('loader', 'place'), [({}, 1), (PERSISTENT, 0)])
def test_it_follows_rtmdets_switch(tmp_path, records, loader, place):
    """Without workers, a trace of the check in the mosaic's cache would change the run."""

    def hooks(folder):
        later = noted([LOAD, MASKS, step('Resize', scale=(200, 180)), FLIP, PACK], folder)
        return [dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=later)]

    def dataset(folder):
        return data_set(records[:9], noted(rtmdet(MASKS), folder))

    compare(tmp_path, 'mmdet', dataset, hooks, place, checked=2, loader=loader)


@pytest.mark.ops
def test_it_follows_yoloxs_switch(tmp_path, records):
    def dataset(folder):
        inner = data_set(records[:6], [LOAD, BOXES])
        return dict(type='MultiImageMixDataset', dataset=inner, pipeline=noted(yolox(), folder))

    switch = dict(type='YOLOXModeSwitchHook', num_last_epochs=0)
    compare(tmp_path, 'mmdet', dataset, lambda folder: [switch], loader=PERSISTENT)


@pytest.mark.usefixtures('device')
@pytest.mark.parametrize(
    ('mode', 'iters', 'place'),
    [('full', 8, 0), ('safe', 0, 2), ('auto', 0, 1), ('exact', 8, 2), ('finetune', 8, 1)],
)
def test_beside_the_other_hooks(tmp_path, scenes, monkeypatch, mode, iters, place):
    # A simulated slow device, for which no mode adds the hook to the stock run.
    monkeypatch.setattr(Timer, 'training', lambda *_: Cost(1.0, 0))
    batch = dict(type='mmadapt.AutoBatchSizeHook', mode=mode, max_batch_size=6)
    if mode in ('auto', 'exact'):
        batch.update(base_batch_size=6, max_batch_size=3)
    hooks = [batch, dict(type='mmadapt.FaultToleranceHook')]
    compare(tmp_path, 'mmseg', scenes, lambda folder: hooks, place, iters=iters, loader=WORKERS)


def test_a_resumed_run(tmp_path, scenes):
    train = partial(Run, scope='mmseg', dataset=scenes, iters=7, loader=WORKERS)
    train(tmp_path / 'first', hooks=[])
    resumed = dict(resume=True, load_from=str(tmp_path / 'first/iter_4.pth'))
    faults = dict(type='mmadapt.FaultToleranceHook')
    compare(tmp_path, 'mmseg', scenes, lambda _: [faults], iters=7, loader=WORKERS, **resumed)


@pytest.mark.ops
def test_mask_rcnn(tmp_path, digits):  # noqa: F811
    weights = []
    for hooks in ([], [FAST]):
        cfg = recipes.mask_rcnn(digits)
        cfg.train_dataloader.update(num_workers=1)
        cfg.train_dataloader.dataset.indices = 8
        cfg.update(custom_hooks=hooks, work_dir=str(tmp_path))
        runner = Runner.from_cfg(cfg)
        weights.append(runner.train().state_dict())
    assert isinstance(runner.train_dataloader.dataset.pipeline, pipeline._FastHolder)
    assert all(value.equal(weights[1][name]) for name, value in weights[0].items())


def assert_steps_aside(tmp_path, dataset, *words):
    stock = Run(tmp_path / 'stock', 'mmseg', dataset, [])
    fast = Run(tmp_path / 'fast', 'mmseg', dataset, [FAST])
    assert_same_weights(stock, fast)
    assert fast.notes.endswith(stock.notes) and fast.log.count('leaves the pipeline unchanged') == 1
    assert all(word in fast.log for word in words), fast.log


def test_it_steps_aside_if_a_pixel_differs(tmp_path, scenes, monkeypatch):
    monkeypatch.setattr(colour, '_HUES', 179)
    assert_steps_aside(tmp_path, scenes, 'WARNING', 'inputs of sample')


def test_it_steps_aside_under_an_unknown_opencv(tmp_path, scenes, monkeypatch):
    monkeypatch.setattr('cv2.__version__', '5.0.0')
    assert_steps_aside(tmp_path, scenes, 'OpenCV', '5.0.0')


@TRANSFORMS.register_module()
class Unrepeatable:
    def __call__(self, results):
        results['data_samples'].set_metainfo(dict(token=os.urandom(8)))
        return results


def test_it_steps_aside_if_samples_cannot_be_repeated(tmp_path, records):
    def dataset(folder):
        return data_set(records, noted([*segmentation(), step('Unrepeatable')], folder))

    assert_steps_aside(tmp_path, dataset, 'metainfo.token', 'cannot be seeded')


def test_an_unreadable_file_is_left_to_the_run(tmp_path, records):
    broken = [dict(records[0], img_path=str(tmp_path / 'missing.jpg')), *records[1:6]]
    hooks = [dict(type='mmadapt.FaultToleranceHook', max_bad_samples=1)]
    dataset = data_set(broken, segmentation())
    runs = [
        Run(tmp_path / name, 'mmseg', lambda _: dataset, [*hooks, *more], loader=WORKERS)
        for name, more in dict(stock=[], fast=[FAST]).items()
    ]
    assert_same_weights(*runs)
    assert 'takes over' in runs[1].log and 'Replacing sample 0' in runs[1].log


def invert(self, results):
    results['img'] = 255 - results['img']


class Inverting(Resize):
    _resize_img = invert


@pytest.mark.parametrize('change', ['subclass', 'class', 'instance', 'function'])
def test_changed_code_runs_as_it_is(records, monkeypatch, request, change):
    def forget():
        known.is_known.cache_clear()
        pipeline._twin_class.cache_clear()

    forget()
    request.addfinalizer(forget)
    transform = (Inverting if change == 'subclass' else Resize)(scale=(20, 20))
    if change == 'class':
        monkeypatch.setattr(Resize, '_resize_img', invert)
    if change == 'instance':
        transform._resize_img = partial(invert, transform)
    if change == 'function':
        monkeypatch.setattr('mmcv.imresize', lambda image, *_, **__: (255 - image, 1.0, 1.0))
    stock, fast = (build('mmseg', records, [LOAD, transform]) for _ in range(2))
    assert pipeline.sort_transforms(holders_of(fast))[0] == ['LoadImageFromFile']
    assert read_all(speed_up(fast)) == read_all(stock)


def test_an_option_that_changes_during_the_run_is_obeyed(records):
    stock, fast = (build('mmseg', records, segmentation()) for _ in range(2))
    assert read_all(speed_up(fast)) == read_all(stock)
    for dataset in (stock, fast):
        steps = dataset.pipeline.transforms
        steps[2].resize.interpolation, steps[3].crop_size = 'bicubic', (9, 11)
        del steps[4]
    assert read_all(fast) == read_all(stock)


@pytest.mark.parametrize('iters', [0, 9])
def test_a_mode_adds_the_hook_when_the_loader_cannot_keep_up(tmp_path, scenes, monkeypatch, iters):
    """The device's speed is simulated."""

    def train(folder, step_seconds, **settings):
        monkeypatch.setattr(Timer, 'training', lambda *_: Cost(step_seconds, 0))
        hooks = [dict(type='mmadapt.AutoBatchSizeHook', mode='exact', base_batch_size=6)]
        options = dict(iters=iters, loader=dict(num_workers=2), **settings)
        return Run(tmp_path / folder, 'mmseg', scenes, hooks, **options)

    fed, starved = train('fed', 1.0), train('starved', 1e-6)
    assert_same_weights(fed, starved)
    assert 'F' not in fed.notes and starved.notes.endswith('F' * 24)
    assert 'FastPipelineHook is added' in starved.log
    for name, expected in (('fed', False), ('starved', True)):
        written = (tmp_path / name / 'adapted_config.py').read_text()
        assert ("type='mmadapt.FastPipelineHook'" in written) == expected
    if iters:  # On a slower device, the resumed run has no need of the hook.
        path = str(tmp_path / 'starved/iter_4.pth')
        resumed = train('resumed', 1.0, resume=True, load_from=path)
        assert resumed.runner.iter == iters and 'applied: custom_hooks' not in resumed.log
