"""A resumed run ends as the uninterrupted one, bit for bit, with dropout and augmentation."""

import random

import numpy as np
import pytest
import torch

from tests.batch import toys
from tests.resume.runs import MODEL, Run, assert_same_end

pytestmark = pytest.mark.usefixtures('device', 'quick_runs')
RECOVERY = dict(type='mmadapt.OOMRecoveryHook')
MODES = {
    'none': None,
    'full': dict(max_scale=2),
    'safe': dict(max_batch_size=2),
    'auto': dict(base_batch_size=8, max_batch_size=4),
    'exact': dict(base_batch_size=8),
}
STOPS = ('kill', 'forward', 'backward', 'validation')


def draw_recipe(draw, mode):
    """Some ten iterations, and the same config without AutoBatchSizeHook."""
    by_epoch, accumulation = draw.choice([True, False]), draw.choice([1, 2, 3])
    samples = {'none': 4, 'safe': 2}.get(mode, 8)
    # In the config's own iterations, which full and safe rescale.
    unit = {'full': 2, 'safe': 0.5}.get(mode, 1)
    saves_by_epoch = by_epoch and draw.random() < 0.7
    interval = draw.choice([1, 2]) if saves_by_epoch else int(draw.choice([2, 4, 6]) * unit)
    cfg = toys.epoch_recipe(
        model=MODEL,
        train_dataloader=toys.loader(
            4, samples * draw.choice([4, 5]), 'DefaultSampler' if by_epoch else 'InfiniteSampler'
        ),
        train_cfg=dict(by_epoch=True, max_epochs=3)
        if by_epoch
        else dict(by_epoch=False, max_iters=int(14 * unit), val_interval=int(4 * unit)),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=int(6 * unit)),
            dict(type='ExponentialLR', gamma=0.9, by_epoch=by_epoch),
        ],
        default_hooks=dict(
            checkpoint=dict(
                type='CheckpointHook',
                by_epoch=saves_by_epoch,
                interval=interval,
                save_best='toy/score',
                rule='greater',
            )
        ),
        log_processor=dict(by_epoch=by_epoch),
        randomness=dict(seed=draw.choice([None, 5]), diff_rank_seed=draw.random() < 0.25),
    )
    cfg.val_dataloader.sampler.shuffle = False
    cfg.optim_wrapper.accumulative_counts = accumulation
    hooks = [dict(RECOVERY, priority=draw.choice(['HIGHEST', 'LOWEST']))]
    if draw.random() < 0.7:
        hooks.append(dict(type='EMAHook', momentum=0.1, update_buffers=draw.random() < 0.5))
    if options := MODES[mode]:
        if 'base_batch_size' in options:
            options = dict(options, base_batch_size=8 * accumulation)
        hooks.append(dict(type='mmadapt.AutoBatchSizeHook', mode=mode, **options))
    draw.shuffle(hooks)
    cfg.custom_hooks = hooks
    return cfg


@pytest.mark.parametrize('seed', range(20))
def test_a_resumed_run_ends_with_the_weights_ema_and_validations_of_the_whole_one(tmp_path, seed):
    draw = random.Random(seed)
    mode, how = list(MODES)[seed % 5], STOPS[seed % 4]
    cfg = draw_recipe(draw, mode)

    def start(name, **options):
        np.random.seed(seed)  # from which mmengine draws the seed of a run that has none
        return Run(cfg, tmp_path / name, **options)

    whole = start('whole')
    length = whole.runner.max_iters
    earliest = whole.trace.saves[0] if how == 'kill' else 0
    runs = [start('stopped', stop=(how, draw.randrange(earliest, length)))]
    again = draw.choice(['the same', 'no hook of ours', 'adapted'])
    if again == 'adapted' and mode != 'none':
        cfg = runs[0].adapted_config
    elif again == 'no hook of ours':
        cfg.custom_hooks = [hook for hook in cfg.custom_hooks if hook['type'] == 'EMAHook']
    np.random.seed(1000 + seed)
    if again != 'no hook of ours' and (at := runs[0].runner.iter) < length - 1:
        stop = (draw.choice(STOPS[1:]), draw.randrange(at, length))
        runs.append(Run(cfg, runs[0].folder, stop=stop, resume=True))
    runs.append(Run(cfg, runs[0].folder, resume=True))

    assert_same_end(runs[-1], whole)
    seen = [validation for run in runs for validation in run.trace.validations]
    assert all(validation in whole.trace.validations for validation in seen)
    assert dict(seen) == dict(whole.trace.validations)
    best = [[path.name for path in run.folder.glob('best_*')] for run in (runs[-1], whole)]
    assert best[0] == best[1]
    assert 'Edited' not in runs[-1].log


@pytest.mark.parametrize('stop', [('kill', 9), ('forward', 9)])
def test_workers_draw_alike_in_a_run_with_no_seed(tmp_path, stop):
    cfg = toys.epoch_recipe(model=MODEL, custom_hooks=[RECOVERY], randomness=dict(seed=None))
    cfg.train_dataloader = toys.loader(4, 24, num_workers=1)
    cfg.train_cfg.max_epochs = 2
    np.random.seed(0)
    Run(cfg, tmp_path / 'stopped', stop=stop, by_command=False)
    resumed = Run(cfg, tmp_path / 'stopped', by_command=False, resume=True)
    np.random.seed(0)
    assert_same_end(resumed, Run(cfg, tmp_path / 'whole', by_command=False))


@pytest.fixture
def one_rank_of_ddp(tmp_path):
    torch.distributed.init_process_group(
        'gloo', init_method=f'file://{tmp_path}/store', rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason='the rank is a CPU process')
@pytest.mark.usefixtures('one_rank_of_ddp')
@pytest.mark.parametrize(
    ('make', 'stop'),
    [
        (toys.epoch_recipe, ('backward', 5)),
        (toys.epoch_recipe, ('validation', 0)),
        (toys.iteration_recipe, ('forward', 5)),
    ],
)
def test_under_ddp_an_unfinished_window_is_repeated_even_across_epochs(tmp_path, make, stop):
    cfg = make(model=MODEL, launcher='pytorch')
    cfg.custom_hooks.append(RECOVERY)
    cfg.train_dataloader.dataset.length, cfg.optim_wrapper.accumulative_counts = 16, 3
    Run(cfg, tmp_path / 'stopped', stop=stop)
    resumed = Run(cfg, tmp_path / 'stopped', resume=True)
    assert len(resumed.trace.sizes) == resumed.runner.max_iters - 3
    assert_same_end(resumed, Run(cfg, tmp_path / 'whole'))


def test_an_oom_in_the_last_validation_still_leaves_its_best_checkpoint(tmp_path):
    saving = dict(type='CheckpointHook', save_best='toy/score', rule='greater')
    cfg = toys.epoch_recipe(
        model=MODEL, custom_hooks=[RECOVERY], default_hooks=dict(checkpoint=saving)
    )
    cfg.train_cfg.max_epochs = 1
    Run(cfg, tmp_path, stop=('validation', 0))
    resumed = Run(cfg, tmp_path, resume=True)
    assert (resumed.trace.sizes, len(resumed.trace.validations)) == ([], 1)
    assert (tmp_path / 'best_toy_score_epoch_1.pth').exists()
    assert 'nothing is left to train' in resumed.log


def test_a_checkpoint_opens_with_torchs_safe_loading(tmp_path):
    cfg = toys.epoch_recipe(model=MODEL)
    cfg.optim_wrapper.accumulative_counts = 3
    progress = torch.load(Run(cfg, tmp_path).folder / 'epoch_1.pth')['mmadapt_progress']
    torch.save(progress, tmp_path / 'alone.pth')
    assert 'head.1.weight' in torch.load(tmp_path / 'alone.pth', weights_only=True)['gradients']
