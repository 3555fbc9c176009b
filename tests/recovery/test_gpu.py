"""CUDA's own OOMs. These need only torch, mmengine and pytest, and 10 GiB free on the card."""

import gc
from contextlib import contextmanager

import pytest
import torch
from mmengine.model import MMDistributedDataParallel
from torch import nn

from mmadapt._memory.limit import enforce_memory_limit
from mmadapt._memory.oom import is_out_of_memory
from mmadapt._recovery.errors import OOMRecoveryError
from tests.recovery import toy
from tests.recovery.toy import Relapse, Toy, assert_same_run, hungry, largest_difference, train
from tests.softgpu import card

pytestmark = pytest.mark.gpu

GIB = 2**30
CUDA = torch.device('cuda')


@pytest.fixture(autouse=True)
def empty_card():
    gc.collect()
    torch.cuda.empty_cache()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    torch.cuda.empty_cache()


def allocate(size):
    return torch.empty(int(size), dtype=torch.uint8, device=CUDA)


class Neighbour(toy.Hook):
    """Takes all of the card but ``spare_bytes`` after an iteration, as another job would."""

    def __init__(self, iteration, spare_bytes):
        self.iteration, self.spare_bytes, self.taken = iteration, spare_bytes, None

    def after_train_iter(self, runner, **_):
        if runner.iter == self.iteration:
            torch.cuda.empty_cache()
            self.taken = allocate(torch.cuda.mem_get_info()[0] - self.spare_bytes)


@contextmanager
def neighbour(iteration=2, spare_bytes=2.6 * GIB):
    hook = Neighbour(iteration, spare_bytes)
    try:
        yield hook
    finally:
        hook.taken = None


@pytest.mark.parametrize('accumulation', [1, 5])
@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_losing_the_card_mid_run_changes_nothing(tmp_path, phase, accumulation):
    def options():
        return dict(optim_wrapper=toy.wrapper(accumulative_counts=accumulation))

    with neighbour() as hook:
        runner = train(tmp_path, hungry(GIB, phase), hooks=[hook], **options())
    assert_same_run(runner, train(tmp_path, Toy(), recover=False, **options()))
    assert runner.trace.said('iteration 4 (epoch 2, batch 1): going on in micro-batches of 2.')


def test_without_the_hook_that_run_dies(tmp_path):
    with neighbour() as hook, pytest.raises(torch.cuda.OutOfMemoryError):
        train(tmp_path, hungry(GIB, 'forward'), hooks=[hook], recover=False)


@pytest.mark.parametrize('memory_limit', [None, '1 TB'])
def test_without_a_failure_the_run_is_bit_identical(tmp_path, memory_limit):
    def run(**options):
        model = Toy(norm=True)
        model.stem.append(torch.nn.Dropout())
        return train(tmp_path, model, **options)

    assert largest_difference(run(memory_limit=memory_limit), run(recover=False)) == 0


def test_validation_recovers(tmp_path):
    def validate(model, **options):
        return toy.make_runner(tmp_path, model, **toy.evaluation('val'), **options).val()

    expected = validate(Toy())
    limit = torch.cuda.memory_reserved() + 2.6 * GIB
    assert validate(hungry(GIB, 'forward'), memory_limit=limit) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_the_memory_limit_holds_and_is_lifted(tmp_path, phase):
    reference = train(tmp_path, Toy(), recover=False)
    limit = torch.cuda.memory_reserved() + 2.6 * GIB
    torch.cuda.reset_peak_memory_stats()
    runner = train(tmp_path, hungry(GIB, phase), memory_limit=limit)
    assert torch.cuda.max_memory_reserved() <= limit
    assert_same_run(runner, reference)
    assert runner.trace.said('micro-batches of 2.')
    assert len(allocate(7 * GIB)) == 7 * GIB


def test_the_guard_keeps_a_tighter_fraction_that_the_user_set():
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + GIB) / total)
    with pytest.raises(torch.cuda.OutOfMemoryError), enforce_memory_limit(CUDA, total):
        allocate(2 * GIB)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        allocate(2 * GIB)
    assert len(allocate(GIB // 2)) == GIB // 2


def test_the_guard_finds_the_fraction_on_a_torch_without_a_getter(monkeypatch):
    monkeypatch.delattr(torch.cuda, 'get_per_process_memory_fraction', raising=False)
    test_the_guard_keeps_a_tighter_fraction_that_the_user_set()


def test_cached_blocks_do_not_get_around_the_guard():
    limit = torch.cuda.memory_reserved() + GIB
    allocate(4 * GIB)
    with pytest.raises(RuntimeError) as caught, enforce_memory_limit(CUDA, limit):
        allocate(2 * GIB)
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_amp_scales_clips_and_steps_once_per_iteration(tmp_path, phase):
    def options():
        scale = dict(init_scale=64.0, growth_interval=3)
        amp = toy.wrapper(type='AmpOptimWrapper', loss_scale=scale, clip_grad=dict(max_norm=0.5))
        return dict(optim_wrapper=amp)

    with neighbour() as hook:
        runner = train(tmp_path, hungry(GIB, phase), hooks=[hook], **options())
    assert runner.trace.said('micro-batches of 2.')
    # Half precision rounds each micro-batch's gradient to about three digits.
    assert_same_run(runner, train(tmp_path, Toy(), recover=False, **options()), tolerance=1e-2)
    assert runner.optim_wrapper.loss_scaler.get_scale() == 64.0 * 2 ** (12 // 3)


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_100_recoveries_leak_nothing(tmp_path, phase):
    # The allocator grants the first 7 x 128 MiB of each step, and refuses the second.
    model = hungry(GIB // 8, 'forward')
    model.stem.append(toy.Eat(GIB // 8, phase, touch=False))
    relapse = Relapse(torch.cuda.memory_allocated)
    runner = train(
        tmp_path,
        model,
        hooks=[relapse],
        memory_limit=torch.cuda.memory_reserved() + 1.5 * GIB,
        train_cfg=dict(by_epoch=True, max_epochs=35),
    )
    assert runner.trace.said('recovered from 105 out-of-memory errors')
    assert relapse.readings[104] <= relapse.readings[4]


def test_a_sample_that_does_not_fit_leaves_a_checkpoint_that_resumes(tmp_path):
    def options():
        return dict(optim_wrapper=toy.wrapper(accumulative_counts=3))

    pattern = r'iteration 5 .*does not fit\. The sample is images/\d+\.jpg'
    with neighbour(3, 0.6 * GIB) as hook, pytest.raises(OOMRecoveryError, match=pattern):
        train(tmp_path, hungry(GIB, 'backward'), hooks=[hook], **options())
    resumed = train(tmp_path, Toy(), resume=True, **options())
    reference = train(tmp_path / 'reference', Toy(), recover=False, **options())
    assert largest_difference(resumed, reference) < 1e-5


@pytest.mark.parametrize('phase', ['forward', 'backward'])
def test_a_retry_gets_through_ddp(tmp_path, phase):
    """One NCCL rank, which exercises DDP's reducer and its device placement."""
    reference = train(tmp_path, Toy(), recover=False)
    store = torch.distributed.FileStore(str(tmp_path / 'store'), 1)
    torch.distributed.init_process_group('nccl', store=store, rank=0, world_size=1)
    try:
        model = MMDistributedDataParallel(
            hungry(GIB, phase).cuda(), device_ids=[torch.cuda.current_device()], bucket_cap_mb=1e-4
        )
        runner = train(tmp_path, model, memory_limit=torch.cuda.memory_reserved() + 2.6 * GIB)
    finally:
        torch.distributed.destroy_process_group()
    assert runner.trace.said('micro-batches of 2.')
    assert_same_run(runner, reference)


class Deep(Toy):
    """Its activations take 3 GiB, in tensors of 56 MiB. The software device gets an eighth."""

    def __init__(self):
        super().__init__(norm=True)
        blocks = [
            nn.Sequential(
                nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Dropout(0.1), nn.Tanh()
            )
            for _ in range(17)
        ]
        self.body = nn.Sequential(Lambda(self.widen), *blocks, Lambda(lambda x: x.mean(0)))

    @staticmethod
    def widen(x):
        return x.repeat(2**14 if card.IS_SOFTWARE else 2**17, 1, 1)


def test_a_validation_sample_that_never_fits_runs_on_the_cpu(tmp_path):
    class Greedy(Toy):
        def __init__(self, too_large):
            super().__init__(norm=True)
            self.too_large, self.scales = too_large, (torch.ones(6, device=CUDA),)

        def forward(self, inputs, data_samples, mode):
            inputs = torch.stack(inputs) * self.scales[0]
            is_too_large = any(sample.index in self.too_large for sample in data_samples)
            if mode == 'predict' and inputs.is_cuda and is_too_large:
                allocate(2 * torch.cuda.mem_get_info()[1])
            return super().forward(inputs, data_samples, mode)

    runs = [train(tmp_path, Greedy(each), **toy.evaluation('val')) for each in ((), (3, 8))]
    assert len(runs[1].trace.said('ran on the CPU')) == 2 * 4
    assert largest_difference(*runs) == 0
    assert runs[1].val() == pytest.approx(runs[0].val(), abs=1e-5)
    assert runs[1].model.scales[0].is_cuda and runs[1].model.data_preprocessor.device.type == 'cuda'


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize('wrapper', ['OptimWrapper', 'AmpOptimWrapper'])
@pytest.mark.parametrize('share', [0.6, 0.3])
def test_an_exact_remedy_gives_the_same_bits_under_a_real_limit(tmp_path, share, wrapper):
    def run(**options):
        options.update(train_cfg=dict(by_epoch=True, max_epochs=1 if card.IS_SOFTWARE else 4))
        return train(tmp_path, Deep(), optim_wrapper=toy.wrapper(type=wrapper), **options)

    resting = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    reference = run(recover=False)
    limit = resting + share * (torch.cuda.max_memory_reserved() - resting)
    runner = run(remedy='exact', memory_limit=limit)
    assert runner.trace.said('going on with')
    assert largest_difference(runner, reference) == 0
