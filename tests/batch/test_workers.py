"""Choosing the loaders' workers, and the run's estimate. Times and cores are simulated."""

import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from mmengine import Config

from mmadapt import AutoBatchSizeHook
from mmadapt._batch import feeding
from mmadapt._batch.estimate import count_validations
from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._batch.probe import host_queue, timing
from mmadapt._core.errors import AdaptError
from mmadapt._core.index import load_index
from mmadapt._core.origin import find_origin
from mmadapt._core.pace import Cost, Pace
from mmadapt._engine.view import RunnerView
from mmadapt._loading.limits import cores_of_rank
from mmadapt._memory import host
from tests.batch import toys
from tests.batch.files import FileRun, child, publish, write
from tests.batch.toys import assert_same_run

pytestmark = pytest.mark.usefixtures('device')
MS = 1e-3


@pytest.fixture
def machine(monkeypatch):
    """A step takes 2 ms a sample, validation 1 ms, and reading a sample 4 ms."""
    state = SimpleNamespace(cores=8, load=Cost(4 * MS, 4 * MS))
    read = timing.Timer.loading

    def loading(*arguments):
        return timing.Loading(state.load, read(*arguments).samples, 0)

    monkeypatch.setattr(timing.Timer, 'loading', loading)
    monkeypatch.setattr(timing.Timer, 'training', lambda *_: Cost(2 * MS, MS))
    monkeypatch.setattr(timing.Timer, 'validation', lambda *_: Cost(MS, MS))
    monkeypatch.setattr(feeding, 'cores_of_rank', lambda: state.cores)
    return state


@pytest.fixture
def recipe(tmp_path):
    cfg = toys.epoch_recipe(
        train_dataloader=toys.loader(4, num_workers=1),
        val_dataloader=toys.loader(8, length=8, num_workers=1),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        param_scheduler=None,
    )
    return publish(tmp_path, cfg)


def workers_of(run):
    return run.runner.train_dataloader.num_workers, run.runner.val_dataloader.num_workers


def estimate_of(run):
    return RunnerView(run.runner).hooks(AutoBatchSizeHook)[0].estimate


@pytest.mark.parametrize('mode', ['auto', 'exact', 'finetune'])
def test_the_fewest_that_keep_the_device_busy_go_into_the_config(tmp_path, recipe, machine, mode):
    run = FileRun(child(recipe, ''), tmp_path / 'run', mode=mode)
    assert workers_of(run) == (3, 5)
    assert run.record['loading']['num_workers'] == dict(train=3, val=5)
    assert 'The number of loader workers is 3 for training and 5 for validation.' in run.log
    assert_same_run(run, FileRun(run.folder / 'adapted_config.py', tmp_path / 'again'))


@pytest.mark.parametrize(
    ('text', 'options', 'hook', 'expected'),
    [
        ('train_dataloader = dict(num_workers=1)', {}, {}, (1, 5)),
        ('val_dataloader = dict(num_workers=2)', {}, {}, (3, 2)),
        ('', {'train_dataloader.num_workers': 2}, {}, (2, 5)),
        ('', {}, dict(num_workers=' Configured'), (1, 1)),
        ('', {}, dict(num_workers='2'), (2, 2)),
        ('', {}, dict(num_workers=0), (0, 0)),
        ('', {}, dict(mode='full'), (1, 1)),
    ],
)
def test_a_number_that_the_user_wrote_stays(
    tmp_path, recipe, machine, text, options, hook, expected
):
    run = FileRun(child(recipe, text), tmp_path / 'run', options, **{'mode': 'auto', **hook})
    assert workers_of(run) == expected
    copy = shutil.copy(run.folder / 'mine.py', tmp_path / 'copy.py')
    assert workers_of(FileRun(copy, tmp_path / 'copy')) == expected


@pytest.mark.parametrize(('workers', 'inherited'), [(2, 2), (6, 1)])
def test_a_flattened_recipe_inherits_the_workers_that_equal_its_originals(
    tmp_path, workers, inherited
):
    base = "_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'\n"
    cfg = Config.fromfile(write(tmp_path / 'child.py', base))
    cfg.train_dataloader.num_workers = workers
    cfg.dump(tmp_path / 'flat.py')
    origin = find_origin(layers_of(Config.fromfile(tmp_path / 'flat.py')), load_index())
    assert len(origin.workers) == inherited


@pytest.mark.parametrize('value', [-1, 1.5, 'many', True])
def test_a_bad_number_of_workers_is_named(value):
    with pytest.raises(AdaptError, match=f'num_workers={value!r} must be'):
        AutoBatchSizeHook(num_workers=value)


@pytest.mark.parametrize(
    ('limit', 'words'),
    [
        ('cores', 'takes about 3 cores, and it has 1'),
        ('shared_memory', '/dev/shm'),
        ('open_files', 'ulimit -n'),
    ],
)
def test_they_stay_within_the_machine(tmp_path, recipe, machine, monkeypatch, limit, words):
    if limit == 'cores':
        machine.cores = 1
    else:  # One worker has 25 parts of 768 bytes under way, and two have 26.
        room = dict(host_memory=1e9, shared_memory=1e9, open_files=1e9)
        room[limit] = dict(shared_memory=25 * 768, open_files=54)[limit]
        monkeypatch.setattr(host_queue.Room, 'of_rank', lambda _: host_queue.Room(**room))
    run = FileRun(child(recipe, ''), tmp_path / 'run', mode='exact')
    assert workers_of(run)[0] == 1
    assert estimate_of(run).bottleneck == 'loader' and words in estimate_of(run).advice


def test_workers_that_wait_for_storage_may_outnumber_the_cores(tmp_path, recipe, machine):
    machine.cores, machine.load = 2, Cost(8 * MS, MS)
    assert workers_of(FileRun(child(recipe, ''), tmp_path / 'run', mode='auto'))[0] == 5


def test_a_resumed_run_keeps_its_workers_on_the_same_cores(tmp_path, recipe, machine):
    path = child(recipe, '')
    whole = FileRun(path, tmp_path / 'whole', mode='exact')
    options = dict(resume=True, load_from=str(whole.folder / 'epoch_1.pth'))
    machine.load = Cost(MS, MS)
    resumed = FileRun(path, tmp_path / 'resumed', options, mode='exact')
    assert workers_of(resumed) == (3, 5) and 'Edited since' not in resumed.log
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
    machine.cores = 2
    moved = FileRun(path, tmp_path / 'moved', options, mode='exact')
    assert workers_of(moved) == (1, 2) and 'Edited since' not in moved.log


def test_the_estimate_has_loading_and_validation_in_it(tmp_path, recipe, machine):
    run = FileRun(child(recipe, ''), tmp_path / 'run', mode='exact', num_workers=0)
    estimate = estimate_of(run)
    assert estimate.validation_seconds == pytest.approx(2 * 8 * 5 * MS)
    assert estimate.seconds == pytest.approx(2 * 64 * 6 * MS + estimate.validation_seconds)
    assert estimate.bottleneck == 'loader' and 'num_workers=3' in estimate.advice
    assert run.log.count('The run will take about') == 1


def test_the_validations_are_counted_as_the_loop_makes_them(tmp_path):
    draw = random.Random(0)
    for case in range(12):
        loop = dict(by_epoch=False, max_iters=draw.randint(1, 12), val_begin=draw.randint(1, 8))
        later = [(draw.randint(2, 12), draw.randint(1, 3))] if case % 2 else None
        loop.update(val_interval=draw.randint(1, 6), dynamic_intervals=later)
        cfg = toys.iteration_recipe(train_cfg=loop, param_scheduler=None)
        run = toys.Run(cfg, tmp_path / str(case))
        run.runner.train_loop._iter = 0
        assert count_validations(RunnerView(run.runner)) == len(run.trace.validations), loop


def test_the_chosen_workers_are_as_fast_as_any_number():
    draw = random.Random(0)
    for _ in range(2000):
        step, cpu, waiting = (10 ** draw.uniform(-3, -1) for _ in range(3))
        load = Cost(cpu + draw.choice([0, waiting]), cpu)
        paces = [Pace(Cost(step, step), load, n, 8) for n in range(1, 1000, 7)]
        chosen = min(paces[0].workers_needed, paces[0].workers_for_the_cores)
        assert Pace(Cost(step, step), load, chosen, 8).seconds <= 1.25 * paces[-1].seconds


@pytest.mark.parametrize(
    ('files', 'ranks', 'environment', 'expected'),
    [
        ({}, 1, {}, 16),
        ({'job/cpu.max': 'max 100000', 'cpu.max': '250000 100000'}, 1, {}, 2.5),
        ({'cpu/job/cpu.cfs_quota_us': '800000', 'cpu/job/cpu.cfs_period_us': '100000'}, 4, {}, 2),
        ({'cpu/job/cpu.cfs_quota_us': '-1', 'cpu/job/cpu.cfs_period_us': '100000'}, 4, {}, 4),
        ({}, 4, dict(SLURM_CPUS_PER_TASK='16'), 16),
        ({}, 4, dict(SLURM_CPUS_PER_TASK='4'), 4),
        ({}, 4, dict(SLURM_CPUS_PER_TASK='16', LOCAL_WORLD_SIZE='4'), 4),
    ],
)
def test_the_cores_of_a_rank(tmp_path, monkeypatch, files, ranks, environment, expected):
    write(tmp_path / 'proc/self/cgroup', '0::/job\n3:cpu,cpuacct:/job\n')
    for name, text in files.items():
        write(tmp_path / 'sys/fs/cgroup' / name, text)
    for name in ('SLURM_CPUS_PER_TASK', 'LOCAL_WORLD_SIZE'):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr('os.sched_getaffinity', lambda _: set(range(16)))
    monkeypatch.setattr(host, 'ranks_on_host', lambda: ranks)
    assert cores_of_rank(tmp_path) == expected
