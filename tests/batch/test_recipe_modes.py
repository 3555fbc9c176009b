"""``auto`` and ``exact`` on a simulated device, against several devices emulated by hand."""

import copy
import itertools
import time
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.dataset import DefaultSampler, default_collate
from mmengine.dist import all_gather
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.nn import functional

from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.toys import MIB, Run, SimulatedDevice, assert_same_run, with_hook

pytestmark = pytest.mark.usefixtures('device', 'untimed')
HERE = __name__


class Points:
    metainfo = {}

    def __init__(self, length=50):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(length, 6, generator=generator)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return dict(inputs=self.inputs[index].clone(), labels=index % 3)


class Net(BaseModel):
    """Draws no random numbers. It has a counter, and a buffer that its loss depends on."""

    seconds = None

    def __init__(self, norm='BN', loss='mean', stateful=False, talks=False, history=False):
        super().__init__()
        norms = dict(BN=nn.BatchNorm1d, SyncBN=nn.SyncBatchNorm, LN=nn.LayerNorm)
        self.layers = nn.Sequential(nn.Linear(6, 8), norms[norm](8), nn.Tanh(), nn.Linear(8, 3))
        self.loss, self.stateful, self.talks = loss, stateful, talks
        self.calls, self.history = 0, [] if history else None
        self.register_buffer('spread', torch.ones(()))

    def forward(self, inputs, labels, mode):
        SimulatedDevice.allocate(len(inputs), training=torch.is_grad_enabled())
        if Net.seconds:
            time.sleep(Net.seconds(len(inputs)))
        logits = self.layers(inputs)
        if mode != 'loss':
            return [dict(score=float(row[0])) for row in logits]
        if self.talks:
            all_gather(labels)
        if self.history is not None:
            self.history.append(len(inputs))
        if self.stateful:
            self.calls += 1
            self.spread.lerp_(inputs.std(), 0.5)
            logits = logits * self.spread.clone() * (1 + 0.1 * (self.calls % 3))
        losses = functional.cross_entropy(logits.float(), labels, reduction='none')
        by_positives = losses.sum() / (labels == 0).sum().clamp(min=1) / 3
        reduced = dict(mean=losses.mean(), sum=losses.sum() / 4, positives=by_positives)
        return dict(loss=reduced.get(self.loss, losses.sum() / len(losses) ** 0.5))


def recipe(model=None, length=50, epochs=2, wrapper=None, **overrides):
    """Tuned for 4 devices with 4 samples each."""
    dataset = dict(type=f'{HERE}.Points', length=length)
    settings = dict(
        model=dict(type=f'{HERE}.Net', **(model or {})),
        train_dataloader={**toys.loader(4), 'dataset': dataset},
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        val_dataloader={**toys.loader(8), 'dataset': dataset},
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9), **(wrapper or {})),
        param_scheduler=[dict(type='ExponentialLR', gamma=0.9, by_epoch=False)],
        auto_scale_lr=dict(base_batch_size=16),
    )
    return toys.epoch_recipe(**{**settings, **overrides})


def long_recipe(model=None, **overrides):
    """Iteration-based, so that ``auto`` has no reason to leave the recipe's batch."""
    cfg = recipe(model, train_cfg=dict(by_epoch=False, max_iters=8, val_interval=4), **overrides)
    cfg.train_dataloader.sampler.type = 'InfiniteSampler'
    cfg.default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=4))
    cfg.log_processor = dict(by_epoch=False)
    return cfg


def emulate_devices(cfg, tmp_path, devices=4, size=4, accumulation=1, sync_buffers=False):
    """What DDP does, by hand: each device has a model of its own, and gradients are averaged."""
    first = Runner.from_cfg(Config({**cfg.to_dict(), 'work_dir': str(tmp_path)})).model
    models = [first, *(copy.deepcopy(first) for _ in range(devices - 1))]
    for model in models[1:]:
        for ours, theirs in zip(model.modules(), first.modules()):
            ours._parameters = theirs._parameters
    optimizer = torch.optim.SGD(first.parameters(), lr=cfg.optim_wrapper.optimizer.lr, momentum=0.9)
    data, iteration = Points(cfg.train_dataloader.dataset.length), 0
    for epoch in range(cfg.train_cfg.max_epochs):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(3 + epoch))
        order = torch.cat([order, order])[: -(-len(data) // devices) * devices]
        for batch in order.split(devices * size):
            for rank, model in enumerate(models):
                samples = default_collate([data[int(at)] for at in batch[rank::devices]])
                (model(**samples, mode='loss')['loss'] / accumulation).backward()
            iteration += 1
            if iteration % accumulation == 0:
                for parameter in first.parameters():
                    parameter.grad /= devices
                optimizer.step()
                optimizer.zero_grad()
            optimizer.param_groups[0]['lr'] *= 0.9
        for buffers in zip(*(model.buffers() for model in models)) if sync_buffers else ():
            mean = torch.stack(buffers).float().mean(0)
            for buffer in buffers:
                buffer.copy_(mean)
    return first.state_dict()


def assert_weights(run, expected):
    torch.testing.assert_close(run.runner.model.state_dict(), expected, rtol=0, atol=1e-5)


def plan_of(run):
    return run.record['plan']['piece_size'], run.record['plan']['remedies']


@pytest.mark.parametrize(
    'model',
    [dict(), dict(loss='sum'), dict(loss='positives'), dict(stateful=True)],
    ids=['batch norm', 'summed loss', 'normalised per device', 'state per device'],
)
def test_exact_computes_the_updates_of_the_recipes_devices(tmp_path, model):
    cfg = recipe(model, length=55)
    run = Run(with_hook(cfg, mode='exact'), tmp_path)
    assert run.trace.sizes == [16, 16, 16, 8] * 2
    assert_weights(run, emulate_devices(cfg, tmp_path))


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.seen = {'steps': 0}

    def forward(self, inputs, labels, mode):
        self.seen['steps'] += mode == 'loss'
        return super().forward(inputs * (1 + self.seen['steps'] % 2), labels, mode)


def test_under_exact_a_counter_in_a_dict_advances_once_in_four_pieces(tmp_path):
    cfg = recipe(length=48)
    cfg.model = dict(type=f'{HERE}.Counting')
    run = Run(with_hook(cfg, mode='exact'), tmp_path)
    assert run.trace.sizes == [16] * 6 and plan_of(run)[0] == 4
    assert run.runner.model.seen == {'steps': 6}
    assert_weights(run, emulate_devices(cfg, tmp_path))


def test_exact_averages_buffers_where_the_recipe_does(tmp_path):
    cfg = recipe(dict(stateful=True), length=55, custom_hooks=[dict(type='SyncBuffersHook')])
    run = Run(with_hook(cfg, mode='exact'), tmp_path)
    assert_weights(run, emulate_devices(cfg, tmp_path, sync_buffers=True))


def own_collate(samples):
    return dict(default_collate(samples))


class OwnSampler(DefaultSampler):
    def __iter__(self):
        return super().__iter__()


class Batches(torch.utils.data.BatchSampler):
    pass


class BlindSampler(OwnSampler):
    def __init__(self, **options):
        super().__init__(**options)
        self.rank, self.world_size, self.total_size = 0, 1, len(self.dataset)


@pytest.mark.parametrize(
    'part',
    [
        dict(collate_fn=dict(type=f'{HERE}.own_collate')),
        dict(sampler=dict(type=f'{HERE}.OwnSampler')),
        dict(batch_sampler=dict(type=f'{HERE}.Batches', drop_last=False)),
    ],
    ids=['collate', 'sampler', 'batch sampler'],
)
def test_each_device_samples_and_collates_by_itself(tmp_path, monkeypatch, part):
    monkeypatch.setattr(toys.Trace, 'before_train_iter', Hook.before_train_iter)
    cfg = recipe(length=55)
    cfg.train_dataloader.update(part, num_workers=1)
    assert_weights(Run(with_hook(cfg, mode='exact'), tmp_path), emulate_devices(cfg, tmp_path))


def test_a_sampler_that_ignores_its_rank_is_refused(tmp_path):
    cfg = recipe()
    cfg.train_dataloader.sampler.type = f'{HERE}.BlindSampler'
    with pytest.raises(AdaptError, match='BlindSampler gives every rank the same samples'):
        Run(with_hook(cfg, mode='exact'), tmp_path)


def from_file(cfg, path, text=None):
    cfg.dump(path) if text is None else path.write_text(text)
    return Config.fromfile(path)


class FileRun(Run):
    """Keeps the config's file name, which ``Run`` drops."""

    def __init__(self, cfg, work_dir, **options):
        cfg.merge_from_dict(dict(work_dir=str(work_dir), experiment_name=Path(work_dir).name))
        cfg.custom_hooks = [*cfg.custom_hooks, dict(type='mmadapt.AutoBatchSizeHook', **options)]
        self.folder, self.runner, self.trace = Path(work_dir), Runner.from_cfg(cfg), toys.Trace()
        self.runner.register_hook(self.trace)
        self.runner.train()


def test_the_recipes_own_accumulation_stays(tmp_path):
    cfg = recipe(length=64, wrapper=dict(accumulative_counts=2), auto_scale_lr=None)
    run = FileRun(from_file(cfg, tmp_path / 'net_4xb4.py'), tmp_path / 'run', mode='exact')
    assert (
        'tuned for a batch of 4 x 4 = 16, accumulated 2 times, according to the name net_4xb4'
        in run.log
    )
    assert_weights(run, emulate_devices(cfg, tmp_path, accumulation=2))


def test_a_users_workarounds_give_way_to_the_recipe(tmp_path):
    cfg = recipe(length=64)
    cfg.dump(tmp_path / 'net_4xb4.py')
    mine = (
        "_base_ = 'net_4xb4.py'\ntrain_dataloader = dict(batch_size=2)\n"
        'optim_wrapper = dict(accumulative_counts=8)\nauto_scale_lr = dict(enable=True)\n'
    )
    run = FileRun(from_file(cfg, tmp_path / 'mine.py', mine), tmp_path / 'run', mode='exact')
    assert 'The LR that the schedule starts from is 0.1.' in run.log
    assert_weights(run, emulate_devices(cfg, tmp_path))
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))


@pytest.mark.parametrize('mode', ['auto', 'Exact'])
@pytest.mark.parametrize('make', [toys.epoch_recipe, toys.iteration_recipe])
def test_the_same_run_rule(tmp_path, make, mode):
    """With dropout, augmentation, EMA and a worker."""
    cfg = make()
    cfg.train_dataloader.num_workers = 1
    run = Run(with_hook(cfg, mode=mode, base_batch_size=16, max_batch_size=8), tmp_path / 'hook')
    assert 'AutoBatchSizeHook' not in (run.folder / 'adapted_config.py').read_text()
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))
    assert_same_run(run, Run(with_hook(run.adapted_config, mode=mode), tmp_path / 'both'))


@pytest.mark.parametrize('mode', ['auto', 'exact'])
def test_with_no_clue_the_run_is_the_configured_one(tmp_path, mode):
    run = Run(with_hook(toys.epoch_recipe(), mode=mode), tmp_path / 'hook')
    assert 'The LR is taken to belong to the configured batch' in run.log
    assert_same_run(run, Run(toys.epoch_recipe(), tmp_path / 'stock'))


@pytest.mark.parametrize(('mode', 'piece'), [('auto', 16), ('exact', 4)])
@pytest.mark.parametrize('loss', ['mean', 'sum'])
def test_sync_bn_gets_the_statistics_of_the_global_batch(tmp_path, loss, mode, piece):
    run = Run(with_hook(long_recipe(dict(norm='SyncBN', loss=loss)), mode=mode), tmp_path)
    assert (plan_of(run), run.record['plan']['lockstep']) == ((piece, []), mode == 'exact')
    whole = long_recipe()
    whole.train_dataloader.batch_size = 16
    # A sum over 4 samples, divided by 4, is their mean.
    assert_weights(run, Run(whole, tmp_path / 'whole').runner.model.state_dict())


@pytest.mark.parametrize('batch_sampler', [None, dict(type=f'{HERE}.Batches', drop_last=False)])
def test_a_sync_bn_models_short_last_batch_is_padded_for_its_devices(tmp_path, batch_sampler):
    cfg = recipe(dict(norm='SyncBN'), length=49)
    cfg.train_dataloader.batch_sampler = batch_sampler
    assert Run(with_hook(cfg, mode='exact'), tmp_path).trace.sizes == [16, 16, 16, 4] * 2


@pytest.mark.parametrize(
    'model',
    [dict(talks=True), dict(norm='SyncBN', history=True), dict(norm='SyncBN', loss='root')],
)
def test_auto_takes_the_lockstep_where_no_larger_piece_would_do(tmp_path, model):
    run = Run(with_hook(long_recipe(model), mode='auto'), tmp_path / 'auto')
    assert '4 micro-batches of 4, in lockstep' in run.log and run.record['differences'] == []
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))


class OwnUpdate(Net):
    def train_step(self, data, optim_wrapper):
        loss = self(**data, mode='loss')['loss']
        optim_wrapper.backward(loss)
        optim_wrapper.step()
        optim_wrapper.zero_grad()
        return dict(loss=loss)


def test_a_step_that_updates_by_itself_never_runs_in_pieces(tmp_path):
    cfg = long_recipe()
    cfg.model.type = f'{HERE}.OwnUpdate'
    with pytest.raises(AdaptError, match='does not leave the update to update_params'):
        Run(with_hook(cfg, mode='exact'), tmp_path / 'exact')
    assert plan_of(Run(with_hook(cfg, mode='auto'), tmp_path / 'auto')) == (16, [])
    cfg.custom_hooks = [dict(type='mmadapt.StepPlanHook', global_batch_size=16, piece_size=4)]
    with pytest.raises(AdaptError, match='cannot run in micro-batches'):
        Run(cfg, tmp_path / 'by hand')


@pytest.fixture
def clock(monkeypatch):
    """Simulated time: it passes only inside the model, by the function that the test gives."""
    now = [0.0]
    ticks = itertools.count()
    monkeypatch.setattr(time, 'sleep', lambda seconds: now.__setitem__(0, now[0] + seconds))
    monkeypatch.setattr(time, 'perf_counter', lambda: now[0] + 1e-9 * next(ticks))
    return lambda seconds: monkeypatch.setattr(Net, 'seconds', seconds)


@pytest.mark.parametrize(
    ('model', 'seconds', 'capacity', 'piece'),
    [
        (dict(), lambda size: 1 + size, 1000, 16),
        (dict(), lambda size: 0.01 + size, 1000, 4),
        (dict(), lambda size: {4: 4, 8: 6}.get(size, size), 1000, 8),
        (dict(), lambda size: 1 + size, 250, 8),
        (dict(loss='sum'), lambda size: 1 + size, 1000, 4),
        (dict(loss='root'), lambda size: 1 + size, 1000, 4),
    ],
    ids=['faster', 'hardly faster', 'fastest between', 'memory', 'summed', 'other loss'],
)
def test_a_larger_piece_must_earn_its_place(
    tmp_path, device, clock, model, seconds, capacity, piece
):
    clock(seconds)
    device.capacity = capacity * MIB
    run = Run(with_hook(long_recipe(model), mode='auto'), tmp_path)
    assert plan_of(run) == (piece, [])
    assert run.trace.sizes == [16] * 8
    assert [lrs['lr'][0] for lrs in run.trace.lrs] == pytest.approx(
        [0.1 * 0.9**n for n in range(8)]
    )
    assert 'Unlike' not in ''.join(line for line in run.log.splitlines() if 'WARNING' in line)


def test_where_nothing_exact_fits_auto_goes_on_and_exact_stops(tmp_path, device):
    device.capacity = 140 * MIB
    with pytest.raises(AdaptError, match=r"A batch of 4 needs .*offload.*mode='auto'"):
        Run(with_hook(long_recipe(), mode='exact'), tmp_path / 'exact')
    run = Run(with_hook(long_recipe(), mode='auto'), tmp_path / 'auto')
    assert plan_of(run) == (2, [])
    assert 'BatchNorm sees 2 samples at a time, not 4' in run.log


def test_a_batch_norm_that_needs_two_samples_gets_them_or_is_named(tmp_path):
    cfg = long_recipe(auto_scale_lr=None)
    cfg.train_dataloader.batch_size = 1
    run = Run(with_hook(cfg, mode='auto', base_batch_size=2), tmp_path / 'auto')
    assert plan_of(run) == (2, [])
    eight = dict(base_batch_size=8)
    for options in (dict(), dict(eight, mode='exact'), dict(eight, max_batch_size=1)):
        with pytest.raises(AdaptError, match='A BatchNorm of the model cannot train') as caught:
            Run(with_hook(cfg, **{'mode': 'auto', **options}), tmp_path / 'refused')
        assert 'memory' not in str(caught.value)
    cfg.train_dataloader.batch_size = 2
    assert_weights(run, Run(cfg, tmp_path / 'stock').runner.model.state_dict())


def test_smaller_pieces_keep_the_scale_of_a_summed_loss(tmp_path, device):
    cfg = long_recipe(dict(norm='LN', loss='sum'))
    expected = Run(with_hook(cfg, mode='exact'), tmp_path / 'exact').runner.model.state_dict()
    device.capacity = 140 * MIB
    run = Run(with_hook(cfg, mode='auto'), tmp_path / 'auto')
    assert (plan_of(run), run.record['differences']) == ((2, []), [])
    assert_weights(run, expected)


def test_auto_shrinks_a_batch_that_a_small_data_set_cannot_use(tmp_path):
    cfg = recipe(length=52, epochs=8, auto_scale_lr=dict(base_batch_size=256))
    cfg.param_scheduler = [dict(type='LinearLR', start_factor=0.5, by_epoch=False, end=10)]
    run = Run(with_hook(cfg, mode='auto'), tmp_path)
    assert run.trace.sizes == [4] * 104
    lrs = [lrs['lr'][0] for lrs in run.trace.lrs]
    assert lrs[8] < lrs[9] == pytest.approx(0.1 / 8)
    assert 'the data set has only 52 samples, so the run takes 4' in run.log


class Spike(Hook):
    """From its third iteration on, a simulated OOM strikes the second piece once."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        calls = itertools.count()

        def fail(*_):
            if next(calls) == 1:
                handle.remove()
                raise torch.cuda.OutOfMemoryError('simulated')

        if runner.iter >= 2:
            handle = runner.model.layers[0].weight.register_hook(fail)


@pytest.mark.parametrize('mode', ['auto', 'exact'])
def test_a_later_oom_changes_nothing(tmp_path, mode):
    cfg = with_hook(long_recipe(dict(stateful=True)), mode=mode, max_batch_size=4)
    calm = Run(cfg, tmp_path / 'calm')
    cfg.custom_hooks.append(dict(type=f'{HERE}.Spike'))
    disturbed = Run(cfg, tmp_path / 'disturbed')
    assert 'recovered from 6 out-of-memory errors' in disturbed.log
    assert_same_run(disturbed, calm)


def test_pieces_under_amp(tmp_path, monkeypatch):
    monkeypatch.setattr(
        'mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available', lambda: 1
    )
    amp = dict(type='AmpOptimWrapper', dtype='bfloat16')
    run = Run(with_hook(recipe(length=55, wrapper=amp), mode='exact'), tmp_path)
    expected = emulate_devices(recipe(length=55), tmp_path)
    difference = run.runner.model.layers[0].weight - expected['layers.0.weight']
    assert 1e-5 < difference.abs().max() < 0.01


@pytest.mark.parametrize(
    'config', ['original', 'other options', 'adapted', 'adapted with the hook']
)
def test_a_resumed_run_ends_as_the_whole_one(tmp_path, config):
    original = with_hook(long_recipe(), mode='exact')
    whole = Run(original, tmp_path / 'whole')
    cfg = {
        'original': original,
        'other options': with_hook(long_recipe(), mode='full', base_batch_size=64),
        'adapted': whole.adapted_config,
        'adapted with the hook': with_hook(whole.adapted_config),
    }[config]
    resumed = Run(
        cfg, tmp_path / 'resumed', resume=True, load_from=str(whole.folder / 'iter_4.pth')
    )
    assert resumed.trace.lrs == whole.trace.lrs[4:]
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)


def test_a_resumed_run_plans_again_for_a_smaller_device(tmp_path, device, clock):
    clock(lambda size: 1 + size)
    cfg = with_hook(long_recipe(dict(norm='LN')), mode='auto')
    whole = Run(cfg, tmp_path / 'whole')
    device.capacity = 170 * MIB
    resumed = Run(
        cfg, tmp_path / 'resumed', resume=True, load_from=str(whole.folder / 'iter_4.pth')
    )
    assert (plan_of(whole), plan_of(resumed)) == ((16, []), (4, []))
    assert_weights(resumed, whole.runner.model.state_dict())


@pytest.mark.parametrize(('make', 'name'), [(recipe, 'epoch_1.pth'), (long_recipe, 'iter_4.pth')])
def test_a_checkpoint_of_another_global_batch_is_refused(tmp_path, make, name):
    stock = Run(make(), tmp_path / 'stock')
    with pytest.raises(AdaptError, match='global batch of 16 cannot continue'):
        Run(
            with_hook(make(), mode='exact'),
            tmp_path,
            resume=True,
            load_from=str(stock.folder / name),
        )


def test_batches_that_the_host_cannot_hold_shorten_the_queue(tmp_path, monkeypatch):
    # Room for 10.5 parts of 4 samples of 24 bytes, of which two batches in use take 8. The CPU's
    # step keeps as much again.
    monkeypatch.setattr('mmadapt._memory.host.free_shared_bytes', lambda: 2 * 10.5 * 4 * 24 / 0.8)
    cfg = long_recipe()
    cfg.train_dataloader.num_workers = 3
    loader = Run(with_hook(cfg, mode='exact'), tmp_path).runner.train_dataloader
    assert (loader.num_workers, loader.prefetch_factor) == (2, 1)


def test_full_and_safe_warn_of_a_config_for_another_batch(tmp_path):
    run = Run(with_hook(recipe(), mode='safe'), tmp_path / 'safe')
    assert run.trace.sizes[0] == 4
    assert 'tuned for a global batch of 16' in run.log and 'base_batch_size=16' in run.log
    told = Run(with_hook(recipe(), mode='safe', base_batch_size=16), tmp_path / 'told')
    assert 'tuned for a global batch' not in told.log


@pytest.mark.parametrize(('overhead', 'warns'), [(0, True), (4, False)])
def test_full_warns_of_few_updates_and_of_a_batch_that_is_no_faster(
    tmp_path, clock, overhead, warns
):
    clock(lambda size: overhead + size)
    log = Run(with_hook(recipe(length=64), max_scale=4), tmp_path).log
    assert 'makes only 8 updates' in log and 'raise max_scale' not in log
    assert ('16 measured no faster than one of 4' in log) is warns


@pytest.mark.parametrize(
    ('size', 'lr', 'warmup'), [(2, 0.025 * 0.5**0.5, 16), (8, 0.05, 8), (16, 0.1, 8), (64, 0.2, 2)]
)
def test_reaching_the_base_of_auto_scale_lr_gives_the_recipe(tmp_path, size, lr, warmup):
    cfg = recipe(length=128, epochs=4, auto_scale_lr=dict(enable=True, base_batch_size=16))
    cfg.param_scheduler = [dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=8)]
    run = Run(with_hook(cfg, max_batch_size=size, max_scale=None), tmp_path)
    lrs = [lrs['lr'][0] for lrs in run.trace.lrs]
    assert lrs[warmup - 2] < lrs[warmup - 1] == pytest.approx(lr)
    assert f'starts from is {lr:.6g}, after auto_scale_lr' in run.log
