"""Resuming under AutoBatchSizeHook, on a simulated device."""

from pathlib import Path

import pytest
import torch
from mmengine import Config

from mmadapt._core.errors import AdaptError
from tests.batch.toys import Run, epoch_recipe, iteration_recipe, with_hook

pytestmark = pytest.mark.usefixtures('device', 'quick_runs')
FIXTURES = Path(__file__).parents[1] / 'batch/fixtures'
# At k = 4, the first checkpoint of each is inside the warmup and the second is after it.
either_loop = pytest.mark.parametrize(
    ('recipe', 'checkpoints'),
    [
        (epoch_recipe, ('epoch_1.pth', 'epoch_2.pth')),
        (iteration_recipe, ('iter_4.pth', 'iter_8.pth')),
    ],
    ids=['epochs', 'iterations'],
)


def resume(cfg, checkpoint, work_dir):
    return Run(cfg, work_dir, resume=True, load_from=str(checkpoint))


def assert_continues(resumed, whole, start):
    assert resumed.trace.sizes == whole.trace.sizes[start:]
    assert resumed.trace.lrs == whole.trace.lrs[start:]
    assert resumed.trace.saves == [at for at in whole.trace.saves if at > start]
    assert 'samples/s' not in resumed.log
    momenta = [
        hook.ema_model.momentum
        for run in (resumed, whole)
        for hook in run.runner.hooks
        if hasattr(hook, 'ema_model')
    ]
    assert momenta[0] == momenta[1]


@either_loop
def test_a_resumed_run_continues_whatever_the_options_now_say(tmp_path, recipe, checkpoints):
    whole = Run(with_hook(recipe(), max_scale=4), tmp_path / 'whole')
    inside = resume(with_hook(recipe(), mode=None), whole.folder / checkpoints[0], tmp_path / 'a')
    assert_continues(inside, whole, 4)
    cfg = with_hook(recipe(), mode='safe', lr_scaling='linear', max_batch_size=2)
    after = resume(cfg, inside.folder / checkpoints[1], tmp_path / 'b')
    assert_continues(after, whole, 8)
    assert after.record == whole.record


@either_loop
def test_resuming_from_the_adapted_config_never_rescales_twice(tmp_path, recipe, checkpoints):
    whole = Run(with_hook(recipe(), max_scale=4), tmp_path / 'whole')
    resumed = resume(with_hook(whole.adapted_config), whole.folder / checkpoints[0], tmp_path / 'a')
    assert_continues(resumed, whole, 4)
    again = resume(with_hook(recipe()), resumed.folder / checkpoints[1], tmp_path / 'b')
    assert_continues(again, whole, 8)


@either_loop
def test_a_stock_run_of_the_adapted_config_resumes_from_either(tmp_path, recipe, checkpoints):
    adapted = Run(with_hook(recipe(), max_scale=4), tmp_path / 'hook').adapted_config
    whole = Run(adapted, tmp_path / 'whole')
    for name, cfg in (('same', adapted), ('original', recipe())):
        resumed = resume(with_hook(cfg), whole.folder / checkpoints[0], tmp_path / name)
        assert_continues(resumed, whole, 4)


@either_loop
def test_a_checkpoint_without_the_hook_resumes_at_its_own_size(tmp_path, recipe, checkpoints):
    whole = Run(recipe(), tmp_path / 'whole')
    cfg = with_hook(recipe())
    cfg.train_dataloader.batch_size = 8
    name = 'epoch_1.pth' if recipe is epoch_recipe else 'iter_16.pth'
    resumed = resume(cfg, whole.folder / name, tmp_path / 'resumed')
    assert_continues(resumed, whole, 16)
    assert 'made without AutoBatchSizeHook' in resumed.log


def test_load_from_alone_is_a_new_run(tmp_path):
    first = Run(with_hook(epoch_recipe(), max_scale=4), tmp_path / 'first')
    cfg = with_hook(epoch_recipe(), max_scale=2)
    second = Run(cfg, tmp_path / 'second', load_from=str(first.folder / 'epoch_3.pth'))
    assert second.trace.sizes == [8] * 24


def test_resume_with_no_checkpoint_yet_is_a_new_run(tmp_path):
    assert Run(with_hook(epoch_recipe()), tmp_path, resume=True).record['batch_size'] == 32


def edited_checkpoint(tmp_path, **fields):
    checkpoint = torch.load(FIXTURES / 'record_v1.pth', weights_only=False)
    checkpoint['meta']['mmadapt'].update(fields)
    torch.save(checkpoint, tmp_path / 'edited.pth')
    return tmp_path / 'edited.pth'


def test_a_record_from_a_later_release_is_refused(tmp_path):
    with pytest.raises(AdaptError, match=r'version 3.*Upgrade mmadapt'):
        resume(with_hook(iteration_recipe()), edited_checkpoint(tmp_path, version=3), tmp_path)


def test_a_checkpoint_of_record_version_1_resumes(tmp_path):
    """The fixture is frozen: every later release must resume it, so never write it again."""
    cfg = Config.fromfile(FIXTURES / 'record_v1_config.py')
    run = resume(cfg, FIXTURES / 'record_v1.pth', tmp_path)
    assert run.trace.sizes == [16] * 8
    # Warmup over 6 steps to 0.06, then half a cosine over the other 6, times 0.5 from step 10.
    expected = [0.04, 0.05, 0.06, 0.0559808, 0.045, 0.03, 0.0075, 0.0020096]
    assert [lrs['base_lr'][0] for lrs in run.trace.lrs] == pytest.approx(expected, abs=1e-7)
