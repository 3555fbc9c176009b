import inspect
import uuid
from functools import partial

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.utils.data import BatchSampler, IterableDataset

from mmadapt import _torch
from mmadapt._engine.keyed_loader import KeyedLoader, SampleKey
from mmadapt._engine.loader import install_train_loader, stop_train_workers
from mmadapt._resume.skip import skip_trained_batches
from tests.stack import IS_ONEDL

SIZE, END = 10, 20
# In shared memory, so that workers count too.
LOADS = torch.zeros(SIZE, dtype=torch.int64).share_memory_()


class Numbers:
    def __len__(self):
        return SIZE

    def __getitem__(self, key):
        index, epoch = key[:2] if isinstance(key, SampleKey) else (key, 0)
        LOADS[index] += 1
        return dict(x=float(index + SIZE * epoch))

    def before_pass(self):
        pass


class Stream(IterableDataset):
    def __iter__(self):
        return (dict(x=float(number)) for number in range(1000))


class OddsAndEvens(BatchSampler):
    """Holds samples back between batches, as mmdet's AspectRatioBatchSampler does."""

    def __init__(self, sampler, batch_size):
        super().__init__(sampler, batch_size, drop_last=False)
        self.waiting = [[], []]

    def __iter__(self):
        for index in self.sampler:
            self.waiting[index % 2].append(index)
            if len(self.waiting[index % 2]) == self.batch_size:
                batch, self.waiting[index % 2] = self.waiting[index % 2], []
                yield batch


class Line(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def forward(self, x, mode='loss'):
        self.seen.append(x.tolist())
        return dict(loss=(self.weight - x).square().mean())


class Keys(Hook):
    """Replaces the loader as FrameCacheHook does."""

    def before_train_epoch(self, runner):
        loader = runner.train_dataloader
        install_train_loader(runner, KeyedLoader(loader, loader.dataset))


class AsksToSkip(Hook):
    def before_train(self, runner):
        skip_trained_batches(runner)


class NeverAdvances(IterBasedTrainLoop):
    def run(self):
        self.runner.call_hook('before_train')
        self.runner.call_hook('before_train_epoch')
        while self._iter < self._max_iters:
            self.run_iter(next(self.dataloader_iterator))


class LoadsPastBatches(IterBasedTrainLoop):
    def run(self):
        self.runner.call_hook('before_train')
        self.runner.call_hook('before_train_epoch')
        for _ in range(self._iter):
            assert next(self.dataloader_iterator) is not None
        while self._iter < self._max_iters:
            self.run_iter(next(self.dataloader_iterator))


class CallsStockRun(IterBasedTrainLoop):
    def run(self):
        return super().run()


class AdvancesByItself(IterBasedTrainLoop):
    """A stand-in for OneDL's loop, which asks its iterator to skip."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        stock = type(self.dataloader_iterator)
        self.dataloader_iterator.__class__ = type('Own', (stock,), dict(skip_iter=None))

    def run(self):
        self.runner.call_hook('before_train')
        self.runner.call_hook('before_train_epoch')
        self.dataloader_iterator.skip_iter(self._iter)
        while self._iter < self._max_iters:
            self.run_iter(next(self.dataloader_iterator))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr('mmengine.runner.loops.time.sleep', lambda seconds: None)
    monkeypatch.setattr(Runner, '_log_env', lambda self, env_cfg: None)


def train(folder, resume_at=None, *, hooks=(), loop=IterBasedTrainLoop, seed=1, **loader):
    sampler = loader.pop('sampler', 'InfiniteSampler')
    runner = Runner(
        Line(),
        str(folder),
        train_dataloader={
            'batch_size': 3,
            'dataset': dict(type=Numbers),
            'sampler': dict(type=sampler),
            'collate_fn': dict(type='default_collate'),
            **loader,
        }
        if sampler
        else torch.utils.data.DataLoader(Stream(), batch_size=3),
        train_cfg=dict(type=loop, max_iters=END),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        default_hooks=dict(
            logger=None,
            checkpoint=None
            if resume_at
            else dict(type='CheckpointHook', by_epoch=False, interval=1),
        ),
        custom_hooks=[hook() for hook in hooks],
        randomness=dict(seed=seed),
        resume=bool(resume_at),
        load_from=str(folder / f'iter_{resume_at}.pth') if resume_at else None,
        experiment_name=uuid.uuid4().hex,
        log_level='ERROR',
        cfg=Config(format_python_code=False),
    )
    LOADS.zero_()
    runner.train()
    stop_train_workers(runner)
    return runner.model


def assert_carries_on(resumed, whole, at):
    assert resumed.seen == whole.seen[at:]
    assert resumed.weight == whole.weight


@pytest.mark.parametrize('sampler', ['InfiniteSampler', 'DefaultSampler'])
@pytest.mark.parametrize(
    'options',
    [{}, dict(hooks=[Keys]), dict(batch_sampler=dict(type=OddsAndEvens))],
    ids=['plain', 'keyed', 'batch sampler'],
)
def test_a_resumed_run_loads_only_the_batches_that_it_trains(tmp_path, sampler, options):
    run = partial(train, tmp_path, sampler=sampler, **options)
    whole = run()
    for at in (1, 4, 8, 14):
        resumed = run(at)
        assert_carries_on(resumed, whole, at)
        assert LOADS.sum() == sum(map(len, resumed.seen))


@pytest.mark.parametrize(
    'options',
    [
        {},
        dict(persistent_workers=True, hooks=[Keys]),
        dict(persistent_workers=True, sampler='DefaultSampler'),
        dict(sampler='DefaultSampler', prefetch_factor=6),
    ],
    ids=['plain', 'keyed', 'finite', 'a whole pass prefetched'],
)
def test_workers_load_no_more_than_they_prefetch(tmp_path, options):
    run = partial(train, tmp_path, num_workers=1, **options)
    whole = run()
    assert_carries_on(run(1), whole, 1)
    assert_carries_on(run(14), whole, 14)
    assert LOADS.sum() <= 3 * (END - 14 + 2 * 4)


@pytest.mark.parametrize('sampler', ['InfiniteSampler', 'DefaultSampler'])
def test_a_run_with_no_seed_keeps_its_order(tmp_path, monkeypatch, sampler):
    seeds = iter([5, 6])
    monkeypatch.setattr('mmengine.runner.utils.sync_random_seed', lambda: next(seeds))
    run = partial(train, tmp_path, sampler=sampler, seed=None)
    whole = run()
    assert_carries_on(run(6), whole, 6)


def test_a_hook_can_ask_for_the_skip_without_the_repairs(tmp_path, monkeypatch):
    monkeypatch.setattr(IterBasedTrainLoop, 'run', inspect.unwrap(IterBasedTrainLoop.run))
    whole = train(tmp_path, hooks=[Keys])
    assert_carries_on(train(tmp_path, 14, hooks=[AsksToSkip, AsksToSkip, Keys]), whole, 14)
    assert LOADS.sum() == 3 * (END - 14)


def test_a_loop_that_skips_by_itself_skips_once(tmp_path):
    whole = train(tmp_path)
    assert_carries_on(train(tmp_path, 14, hooks=[AsksToSkip], loop=AdvancesByItself), whole, 14)


def test_a_loop_that_skips_nothing_is_left_alone(tmp_path):
    whole = train(tmp_path)
    assert train(tmp_path, 14, hooks=[AsksToSkip], loop=NeverAdvances).seen == whole.seen[:6]


@pytest.mark.parametrize('loop', [LoadsPastBatches, CallsStockRun])
def test_a_loop_with_its_own_run_keeps_its_order_with_no_seed(tmp_path, monkeypatch, loop):
    seeds = iter([5, 6])
    monkeypatch.setattr('mmengine.runner.utils.sync_random_seed', lambda: next(seeds))
    run = partial(train, tmp_path, hooks=[AsksToSkip, Keys], loop=loop, seed=None)
    whole = run()
    assert_carries_on(run(14), whole, 14)


def test_a_stream_is_read_up_to_its_place(tmp_path):
    whole = train(tmp_path, sampler=None)
    assert_carries_on(train(tmp_path, 14, sampler=None), whole, 14)


def test_loading_the_past_batches_can_be_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv('MMADAPT_RELOAD_ON_RESUME', '1')
    whole = train(tmp_path)
    assert_carries_on(train(tmp_path, 14), whole, 14)
    assert LOADS.sum() == 3 * END


@pytest.mark.skipif(not IS_ONEDL, reason="needs OneDL's mmengine")
def test_fast_forward_on_resume_keeps_the_order_and_the_caches_keys(tmp_path):
    class FastForwards(IterBasedTrainLoop):
        def __init__(self, **options):
            super().__init__(**options, fast_forward_on_resume=True)

    whole = train(tmp_path, hooks=[Keys])
    assert_carries_on(train(tmp_path, 14, hooks=[Keys], loop=FastForwards), whole, 14)
    assert LOADS.sum() == 3 * (END - 14)


@pytest.mark.parametrize(('workers', 'prefetched'), [(0, 0), (1, 2)])
def test_torch_tells_which_batches_an_iterator_has_drawn(workers, prefetched):
    loader = torch.utils.data.DataLoader(
        range(9), num_workers=workers, persistent_workers=bool(workers)
    )
    assert _torch.index_batches(loader) is loader.batch_sampler
    iterator = iter(loader)
    rest, drawn = _torch.remaining_index_batches(iterator)
    assert (drawn, next(rest)) == (prefetched, [prefetched])
    _torch.stop_workers(iterator)
    _torch.forget_persistent_workers(loader)
    assert [int(batch) for batch in loader] == list(range(9))
