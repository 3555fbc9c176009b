"""The probe leaves data sets and models as they were, and trains what stock mmengine trains."""

import array
import io
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from mmcv.transforms import RandomResize
from mmengine.dataset import BaseDataset
from mmengine.hooks import Hook
from torch.utils.data import IterableDataset, get_worker_info

from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.toys import Run, assert_same_run, with_hook

pytestmark = pytest.mark.usefixtures('device')
HERE = __name__


def short(recipe=toys.epoch_recipe, dataset=None, **overrides):
    cfg = recipe(val_cfg=None, val_dataloader=None, val_evaluator=None, **overrides)
    cfg.default_hooks = dict(checkpoint=None)
    cfg.train_cfg.update(max_epochs=2) if cfg.train_cfg.by_epoch else cfg.train_cfg.update(
        max_iters=32
    )
    cfg.train_dataloader.dataset = dataset or dict(type=f'{toys.HERE}.Images', length=16)
    return cfg


class Resized(BaseDataset):
    """A sample shows the side to which it was resized, and how many were read before it."""

    def __init__(self):
        self.lock, self.reads = threading.Lock(), itertools.count()
        resize = RandomResize(scale=(16, 16), ratio_range=(0.5, 2.0), keep_ratio=True)
        super().__init__(pipeline=[self.load, resize, self.pack])

    def load_data_list(self):
        return [dict(label=index % 4) for index in range(16)]

    def load(self, results):
        return dict(results, img=np.ones((16, 16, 3), np.uint8))

    def pack(self, results):
        with self.lock:
            value = results['img'].shape[0] / 32 + next(self.reads) % 5
        return dict(inputs=value * torch.rand(3, 4, 4), labels=results['label'])


class Renamed:
    metainfo = {}

    def __init__(self, inner):
        self.source = inner

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[index]


class Forwarding(Renamed):
    def __getattr__(self, name):
        return getattr(self.source, name)


class Slotted:
    __slots__ = ('parts',)
    metainfo = {}

    def __init__(self, inner):
        self.parts = {'only': inner}

    def __len__(self):
        return len(self.parts['only'])

    def __getitem__(self, index):
        return self.parts['only'][index]


class ReadsAFile(Renamed):
    """Goes on from wherever its file stands, and closes that when it is collected."""

    def __init__(self, inner):
        super().__init__(inner)
        self.file = io.FileIO(__file__)

    def __getitem__(self, index):
        sample = self.source[index]
        return dict(sample, inputs=sample['inputs'] + self.file.read(1)[0] / 100)

    def __del__(self):
        self.file.close()


class Caching(Renamed):
    def __init__(self, inner):
        super().__init__(inner)
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, self.source[index])


WRAPPERS = {cls.__name__: cls for cls in (Renamed, Forwarding, Slotted, ReadsAFile, Caching)}


def wrapped(names):
    dataset = Resized()
    for name in names:
        dataset = WRAPPERS[name](dataset)
    return dataset


class Tally:
    __slots__ = ('count',)

    def __call__(self):
        self.count = getattr(self, 'count', 0) + 1
        return self.count


class Advancing:
    def __init__(self, iterator):
        self.iterator = iterator

    def __call__(self):
        return next(self.iterator)


def in_a_closure():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def in_a_class():
    class Shared:
        count = 0

        def __call__(self):
            type(self).count += 1
            return self.count

    return Shared()


def increase(items):
    items[0] += 1
    return int(items[0])


def write(file):
    file.write('x')
    return file.tell()


STATES = {
    'slots': Tally,
    'bound method': lambda: Tally().__call__,
    'count': lambda: Advancing(itertools.count()),
    'cycle': lambda: Advancing(itertools.cycle(range(11))),
    'list iterator': lambda: Advancing(iter(list(range(999)))),
    'closure': in_a_closure,
    'class attribute': in_a_class,
    'bytearray': lambda: partial(increase, bytearray(1)),
    'array': lambda: partial(increase, array.array('i', [0])),
    'tensor': lambda: partial(increase, torch.zeros(1)),
    'generator of numbers': lambda: partial(random.Random(0).randrange, 99),
    'text buffer': lambda: partial(write, io.StringIO()),
}


class Stateful(toys.Net):
    def __init__(self, states):
        super().__init__()
        self.states = [STATES[name]() for name in states]

    def forward(self, inputs, labels, mode='tensor'):
        weight = 1 + sum(state() for state in self.states) / 100
        return dict(loss=super().forward(inputs * weight, labels, mode)['loss'] / weight)


def draw_cases(count):
    """Random mixtures, dealt so that every wrapper and every state is in some."""
    rng = random.Random(0)
    wrappers, states = rng.sample(sorted(WRAPPERS), 5), rng.sample(sorted(STATES), 12)
    for case in range(count):
        names = [wrappers[case % 5], *rng.choices(wrappers, k=rng.randrange(3))]
        workers = 0 if 'ReadsAFile' in names else rng.randrange(2)
        loop = rng.choice([toys.epoch_recipe, toys.iteration_recipe])
        yield names, [*states[case::count], *rng.choices(states, k=2)], workers, loop


@pytest.mark.parametrize(('wrappers', 'states', 'workers', 'loop'), list(draw_cases(10)))
def test_safe_at_an_unchanged_size_equals_stock(tmp_path, wrappers, states, workers, loop):
    model = dict(type=f'{HERE}.Stateful', states=states)
    cfg = short(loop, dict(type=f'{HERE}.wrapped', names=wrappers), model=model, custom_hooks=[])
    cfg.train_dataloader.num_workers = workers
    run = Run(with_hook(cfg, mode='safe'), tmp_path / 'hook')
    assert_same_run(run, Run(cfg, tmp_path / 'stock'))
    assert 'cannot restore' not in run.log and 'without a child' not in run.log


class Threaded(Renamed):
    """Reads in a thread, which a forked child does not have."""

    def __init__(self):
        super().__init__(Resized())
        self.pool = ThreadPoolExecutor(1)
        self.pool.submit(int).result()

    def __getitem__(self, index):
        return self.pool.submit(self.source.__getitem__, index).result()


class Unforkable(Renamed):
    """Fails in a child, as a pipeline that uses CUDA does (simulated)."""

    def __init__(self):
        super().__init__(Resized())
        self.process = os.getpid()

    def __getitem__(self, index):
        assert os.getpid() == self.process, 'Cannot re-initialize CUDA in forked subprocess'
        return self.source[index]


@pytest.mark.parametrize('name', ['Threaded', 'Unforkable'])
def test_a_data_set_that_cannot_be_forked_is_read_here_and_restored(tmp_path, monkeypatch, name):
    monkeypatch.setattr('mmadapt._engine.isolation.PATIENCE_SECONDS', 0.5)
    cfg = short(dataset=dict(type=f'{HERE}.{name}'))
    run = Run(with_hook(cfg, mode='safe'), tmp_path / 'hook')
    assert 'without a child process' in run.log
    assert_same_run(run, Run(cfg, tmp_path / 'stock'))


class Ramp(toys.Net):
    def __init__(self):
        super().__init__()
        self.head.ramp = (step for step in itertools.count())


def test_state_that_cannot_be_restored_is_named(tmp_path):
    cfg = short(model=dict(type=f'{HERE}.Ramp'), custom_hooks=[])
    assert 'cannot restore model.head.ramp.' in Run(with_hook(cfg, mode='safe'), tmp_path).log


class Videos(BaseDataset):
    def __init__(self, crashes):
        self.crashes = crashes
        super().__init__(pipeline=[self.decode])

    def load_data_list(self):
        return [dict(filename=f'clips/{index}.mp4') for index in range(8)]

    def decode(self, results):
        if results['filename'] == 'clips/5.mp4':
            if self.crashes:
                os._exit(11)
            raise RuntimeError('Invalid data found')
        return toys.Images()[0]


@pytest.mark.parametrize(
    ('workers', 'crashes', 'words'),
    [(0, False, 'Invalid data found'), (1, False, 'Invalid data found'), (1, True, 'exit code 11')],
)
def test_a_corrupt_video_is_named(tmp_path, workers, crashes, words):
    videos = dict(type=f'{HERE}.Videos', crashes=crashes)
    cfg = short(dataset=dict(type='RepeatDataset', dataset=videos, times=1))
    cfg.train_dataloader.num_workers = workers
    with pytest.raises(AdaptError, match=rf'sample 5 \(clips/5.mp4\): .*{words}'):
        Run(with_hook(cfg), tmp_path)


class NeedsAPackage:
    def __init__(self):
        raise ImportError('albumentations is not installed')


def test_a_pipeline_switch_is_tried_only_if_the_run_reaches_it(tmp_path):
    def recipe(epoch):
        pipeline = [dict(type=f'{HERE}.NeedsAPackage')]
        hook = dict(type='mmdet.PipelineSwitchHook', switch_epoch=epoch, switch_pipeline=pipeline)
        return short(dataset=dict(type=f'{HERE}.Resized'), custom_hooks=[hook])

    run = Run(with_hook(recipe(2), mode='safe'), tmp_path / 'never')
    assert_same_run(run, Run(recipe(2), tmp_path / 'stock'))
    assert 'was not probed' not in run.log
    with pytest.raises(ImportError):
        Run(with_hook(recipe(1), mode='safe'), tmp_path / 'reached')
    log = next((tmp_path / 'reached').glob('*/*.log')).read_text()
    assert 'PipelineSwitchHook turns on later was not probed' in log and 'albumentations' in log


class BareStream(IterableDataset):
    """Keeps its place, as a reader of records does."""

    metainfo = {}

    def __init__(self):
        self.place = 0

    def __iter__(self):
        assert get_worker_info() is None or get_worker_info().dataset is self
        while True:
            self.place += 1
            yield toys.Images()[self.place]


class Stream(BareStream):
    def __len__(self):
        return 256


def streaming(name='Stream', workers=0):
    cfg = short(toys.iteration_recipe, dict(type=f'{HERE}.{name}'))
    cfg.train_dataloader.update(sampler=None, num_workers=workers)
    if name == 'BareStream':  # Both would ask for the loader's length.
        cfg.default_hooks.logger = cfg.param_scheduler = None
    return cfg


@pytest.mark.parametrize(('name', 'workers'), [('Stream', 0), ('Stream', 1), ('BareStream', 0)])
def test_a_stream_trains_in_safe_and_full(tmp_path, name, workers):
    cfg = streaming(name, workers)
    assert_same_run(Run(with_hook(cfg, mode='safe'), tmp_path / 'a'), Run(cfg, tmp_path / 'b'))
    full = Run(with_hook(cfg, max_scale=4), tmp_path / 'full')
    assert full.trace.sizes == [16] * 8
    assert_same_run(full, Run(full.adapted_config, tmp_path / 'adapted'))


@pytest.mark.parametrize(('mode', 'name'), [('auto', 'Stream'), ('exact', 'BareStream')])
def test_a_stream_trains_at_the_recipes_batch(tmp_path, mode, name):
    cfg = with_hook(streaming(name), mode=mode, base_batch_size=16, max_batch_size=4)
    run = Run(cfg, tmp_path / 'hook')
    assert (run.trace.sizes, run.record['plan']['piece_size']) == ([16] * 32, 4)
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))


CUDNN_FLAGS = set()


class Limited(toys.Net):
    """Raises a simulated error on more than ``largest`` samples."""

    def __init__(self, largest=99, error=''):
        super().__init__()
        self.largest, self.error = largest, error

    def forward(self, inputs, labels, mode='tensor'):
        CUDNN_FLAGS.add((torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic))
        if len(inputs) > self.largest:
            raise RuntimeError(self.error)
        return super().forward(inputs, labels, mode)


def limited(largest, error):
    model = dict(type=f'{HERE}.Limited', largest=largest, error=error)
    return short(toys.iteration_recipe, model=model)


@pytest.mark.parametrize(
    ('largest', 'error'),
    [
        (3, 'upsample_nearest3d only supports output tensors with less than INT_MAX elements'),
        (3, 'Expected canUse32BitIndexMath(input) to be true, but got false.'),
        (3, 'cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.'),
        (8, 'a limit in words that nobody has seen'),
    ],
)
def test_a_kernels_size_limit_bounds_the_search(tmp_path, largest, error):
    run = Run(with_hook(limited(largest, error)), tmp_path)
    assert (run.trace.sizes[0], run.record['limited_by']) == (largest, 'size_limit')
    assert error in run.log


@pytest.mark.parametrize('mode', ['full', 'auto'])
def test_when_nothing_fits_the_error_that_was_taken_for_an_oom_is_shown(tmp_path, mode):
    error = 'GET was unable to find an engine to execute this computation'
    with pytest.raises(AdaptError, match=f'No batch size fits.*{error}'):
        Run(with_hook(limited(0, error), mode=mode), tmp_path)


def test_trials_use_another_key_of_cudnns_plan_cache_than_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'benchmark', False)
    monkeypatch.setattr(torch.backends.cudnn, 'deterministic', False)
    CUDNN_FLAGS.clear()
    Run(with_hook(limited(99, ''), mode='safe'), tmp_path, env_cfg=dict(cudnn_benchmark=True))
    assert {(False, True), (True, False)} == CUDNN_FLAGS


class DeepQueue(Hook):
    def __init__(self, below):
        self.below = below

    def prefetch_factor(self, loader):
        return 8 if loader.batch_size < self.below else loader.prefetch_factor


@pytest.mark.parametrize(('below', 'size'), [(99, 8), (6, 20)])
def test_the_queue_that_a_hook_will_set_counts_in_shared_memory(tmp_path, monkeypatch, below, size):
    # Room for 80 samples: 10 batches of 8, or 4 of 20.
    monkeypatch.setattr('mmadapt._memory.host.free_shared_bytes', lambda: 80.5 * 192 / 0.8)
    cfg = short(toys.iteration_recipe, dict(type=f'{toys.HERE}.Images'))
    cfg.custom_hooks = [dict(type=f'{HERE}.DeepQueue', below=below)]
    cfg.train_dataloader.num_workers = 1
    record = Run(with_hook(cfg), tmp_path).record
    assert (record['batch_size'], record['limited_by']) == (size, 'shared_memory')
