"""AutoBatchSizeHook on a CUDA device. Recorded properties go into the GPU report."""

import gc
import importlib.util
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook

from mmadapt._core.errors import AdaptError
from mmadapt._memory.meters import meter_for
from tests.batch import toys
from tests.batch.toys import Run, assert_same_run, with_hook
from tests.softgpu.card import needs_hardware

pytestmark = pytest.mark.gpu
memory_only = pytest.mark.usefixtures('without_values')
GIB = 2**30
HOLD_MEMORY = """
import sys, torch
held = torch.empty(int(sys.argv[1]), dtype=torch.uint8, device='cuda')
print('holding', flush=True)
sys.stdin.read()
"""


class Watch(Hook):
    """The peak memory and the duration of the last epoch, which is past any autotuning."""

    priority = 'LOWEST'

    def before_train_epoch(self, runner):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.start = time.perf_counter()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.start
        self.peak = torch.cuda.max_memory_reserved()


class GreedyNet(toys.Net):
    """Needs more than any card has from a batch of 24 on, which no smaller batch hints at."""

    def forward(self, inputs, labels, mode='tensor'):
        if len(inputs) >= 24:
            torch.empty(2**40, dtype=torch.uint8, device=inputs.device)
        return super().forward(inputs, labels, mode)


class Pictures(toys.Images):
    """Costs the loader almost nothing, so that the device sets the pace."""

    def __getitem__(self, index):
        from mmpretrain.structures import DataSample

        image = torch.full((3, self.side, self.side), index % 256, dtype=torch.uint8)
        return dict(inputs=image, data_samples=DataSample().set_gt_label(index % 4))


@pytest.fixture(autouse=True)
def clean_device():
    gc.collect()
    torch.cuda.empty_cache()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = False
    torch.use_deterministic_algorithms(False)


def heavy_recipe(batch_size=4, **wrapper):
    """About 0.3 GiB a sample in float32, and 150 MiB of weights and AdamW state."""
    data = toys.loader(batch_size, sampler='InfiniteSampler')
    data['dataset'].update(length=4096, side=128)
    return toys.epoch_recipe(
        model=dict(type=f'{toys.HERE}.Net', width=256, depth=8),
        train_dataloader=data,
        train_cfg=dict(by_epoch=False, max_iters=max(2400 // batch_size, 8), val_interval=10**6),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=1e-4), **wrapper),
        param_scheduler=None,
        custom_hooks=[dict(type=f'{__name__}.Watch')],
        default_hooks=dict(checkpoint=None),
        log_processor=dict(by_epoch=False),
    )


def watch_of(run):
    return next(hook for hook in run.runner.hooks if isinstance(hook, Watch))


def check_fills_memory(run, record_property):
    record, peak = run.record, watch_of(run).peak
    limit = record['memory_limit_bytes']
    record_property('sizes tried', [trial['batch_size'] for trial in record['trials']])
    record_property('training peak', f'{peak / limit:.0%} of {limit / GIB:.1f} GiB')
    assert record['limited_by'] == 'memory'
    assert all(trial['peak_bytes'] for trial in record['trials']), 'the search provoked an OOM'
    assert 0.7 * limit < peak <= limit


@pytest.mark.parametrize(
    'wrapper',
    [{}, dict(type='AmpOptimWrapper'), dict(accumulative_counts=4)],
    ids=['float32', 'amp', 'accumulation'],
)
@memory_only
def test_full_mode_fills_the_card(tmp_path, record_property, wrapper):
    run = Run(with_hook(heavy_recipe(**wrapper), max_scale=None), tmp_path)
    check_fills_memory(run, record_property)


@memory_only
def test_cudnn_benchmark_neither_misleads_the_probe_nor_kills_the_run(tmp_path, record_property):
    cfg = with_hook(heavy_recipe(), max_scale=None)
    run = Run(cfg, tmp_path, env_cfg=dict(cudnn_benchmark=True))
    assert torch.backends.cudnn.benchmark
    check_fills_memory(run, record_property)


@memory_only
def test_memory_held_by_another_process_is_not_counted_on(tmp_path, record_property):
    free = torch.cuda.mem_get_info()[0]
    command = [sys.executable, '-c', HOLD_MEMORY, str(free // 2)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b'holding\n'
        run = Run(with_hook(heavy_recipe(), max_scale=None), tmp_path)
    assert run.record['memory_limit_bytes'] < 0.52 * free
    check_fills_memory(run, record_property)


@memory_only
def test_a_per_process_fraction_is_respected_and_kept(tmp_path, record_property):
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.5)
    run = Run(with_hook(heavy_recipe(), max_scale=None), tmp_path)
    assert run.record['memory_limit_bytes'] == pytest.approx(total / 2, rel=0.01)
    assert meter_for(torch.device('cuda')).available_bytes() == pytest.approx(total / 2, rel=0.01)
    check_fills_memory(run, record_property)


@memory_only
def test_safe_mode_shrinks_a_batch_that_is_too_large(tmp_path, record_property):
    cfg = with_hook(heavy_recipe(batch_size=64), mode='safe', memory_limit='6GiB')
    check_fills_memory(Run(cfg, tmp_path), record_property)


def test_a_real_oom_in_a_trial_leaves_no_trace(tmp_path, record_property):
    model = dict(type=f'{__name__}.GreedyNet')
    cfg = toys.epoch_recipe(model=model, randomness=dict(seed=3, deterministic=True))
    cfg.optim_wrapper.type = 'AmpOptimWrapper'
    run = Run(with_hook(cfg), tmp_path / 'hook')
    record_property('sizes tried', [trial['batch_size'] for trial in run.record['trials']])
    assert any(trial['peak_bytes'] is None for trial in run.record['trials'])
    assert 16 <= run.record['batch_size'] < 24
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))


@memory_only
def test_nothing_fitting_names_the_need_and_the_limit(tmp_path):
    with pytest.raises(AdaptError, match=r'A batch of 1 needs .* of 200 MiB'):
        Run(with_hook(heavy_recipe(), memory_limit='200MiB'), tmp_path)


@needs_hardware
def test_upstream_resnet50_trains_at_the_chosen_size(tmp_path, record_property):
    pytest.importorskip('mmpretrain')
    configs = Path(importlib.util.find_spec('mmpretrain').origin).parent / '.mim/configs'
    cfg = Config.fromfile(configs / 'resnet/resnet50_8xb32_in1k.py')
    for stage in ('val', 'test'):
        cfg.update({f'{stage}_{part}': None for part in ('cfg', 'dataloader', 'evaluator')})
    cfg.train_dataloader.update(num_workers=4, persistent_workers=True, pin_memory=True)
    cfg.train_dataloader.collate_fn = dict(type='default_collate')
    cfg.train_dataloader.dataset = dict(type=f'{__name__}.Pictures', length=12800, side=224)
    cfg.train_cfg.max_epochs = 2
    cfg.optim_wrapper.type = 'AmpOptimWrapper'
    cfg.default_hooks.checkpoint = None
    cfg.custom_hooks = [dict(type=f'{__name__}.Watch')]

    configured = watch_of(Run(cfg, tmp_path / 'configured'))
    run = Run(with_hook(cfg), tmp_path / 'hook')
    record = run.record
    record_property(
        'batch size', f'32 -> {record["batch_size"]}, limited by {record["limited_by"]}'
    )
    record_property('epoch time', f'{watch_of(run).seconds / configured.seconds:.2f}x that at 32')
    record_property('probe', f'{sum(t["seconds"] for t in record["trials"]):.1f} s of trials')
    assert set(run.trace.sizes[:3]) == {record['batch_size']}
    assert watch_of(run).peak <= record['memory_limit_bytes']


class CountKernels(Hook):
    """The CUDA kernels that each of the first two steps launches."""

    def __init__(self):
        self.counts = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter < 2:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profile.start()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter < 2:
            torch.cuda.synchronize()
            self.profile.stop()
            on_device = torch.autograd.DeviceType.CUDA
            self.counts.append(sum(e.device_type == on_device for e in self.profile.events()))


@needs_hardware
def test_cudnn_still_autotunes_the_shape_that_the_probe_tried(tmp_path, record_property):
    def extra_kernels(width, **hook):
        """Autotuning runs every candidate in the first step. Each width has plans of its own."""
        cfg = toys.epoch_recipe(custom_hooks=[dict(type=f'{__name__}.CountKernels')])
        cfg.model.update(width=width, depth=2)
        cfg.train_dataloader.dataset.side = 32
        cfg = with_hook(cfg, **hook)
        run = Run(cfg, tmp_path / str(width), env_cfg=dict(cudnn_benchmark=True))
        first, second = next(h.counts for h in run.runner.hooks if isinstance(h, CountKernels))
        return first - second

    stock, probed = extra_kernels(40, mode='none'), extra_kernels(56, mode='safe')
    record_property('kernels of autotuning', f'{probed} after a probe, {stock} without')
    assert probed > 0.5 * stock > 0
