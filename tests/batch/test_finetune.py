"""``mode='finetune'`` and the warnings about a run's length, on a simulated device."""

import pytest
from mmengine.hooks import Hook

from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.files import FileRun, child, publish
from tests.batch.toys import assert_same_run

pytestmark = pytest.mark.usefixtures('device', 'untimed')
EPOCHS = 'train_cfg = dict(max_epochs={})\n'.format


class Unfreeze(Hook):
    batch_size_rules = dict(unfreeze_epoch='epochs')

    def __init__(self, unfreeze_epoch):
        self.unfreeze_epoch = unfreeze_epoch

    def before_train_epoch(self, runner):
        runner.model.body.requires_grad_(runner.epoch >= self.unfreeze_epoch)


class Forgetful(Unfreeze):
    def __init__(self, unfreeze_epoch):
        self.kept_elsewhere = unfreeze_epoch


@pytest.fixture
def recipe(tmp_path):
    """Like RTMDet's: 300 epochs at 8 x 32, on a data set that now has 100 samples."""
    cfg = toys.epoch_recipe(
        train_dataloader=toys.loader(32, length=100),
        train_cfg=dict(by_epoch=True, max_epochs=300, val_interval=100, val_begin=50),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.4, momentum=0.9)),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=1000),
            dict(type='CosineAnnealingLR', eta_min=0.02, begin=150, end=300, T_max=150),
        ],
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=150, save_last=False)),
        custom_hooks=[
            dict(type='EMAHook', momentum=1e-4),
            dict(type=f'{__name__}.Unfreeze', unfreeze_epoch=100),
        ],
    )
    return publish(tmp_path, cfg, 'net_8xb32.py')


def hook_of(run, name):
    return next(hook for hook in run.runner.hooks if type(hook).__name__ == name)


def test_what_is_inherited_follows_the_run(tmp_path, recipe):
    run = FileRun(child(recipe, EPOCHS(6)), tmp_path / 'run', mode='finetune')
    assert run.batch_and_lr == (16, 0.1) and len(run.lrs) == 42
    assert run.lrs[0] < 0.001 and run.lrs[3:22] == pytest.approx([0.1] * 19)
    assert run.lrs[21:] == sorted(run.lrs[21:], reverse=True) and run.lrs[-1] < 0.006
    assert [at for at, _ in run.trace.validations] == [14, 28, 42]
    assert run.trace.saves == [21, 42]
    assert hook_of(run, 'Unfreeze').unfreeze_epoch == 2
    assert (1 - hook_of(run, 'EMAHook').ema_model.momentum) ** 42 < 0.001
    assert 'do not fit' not in run.warnings
    row = next(line for line in run.log.splitlines() if 'param_scheduler.1.begin' in line)
    assert row.split()[1:5] == ['150', 'epochs', '21', 'iterations'] and 'same share' in row


def test_the_adapted_config_the_copy_and_the_options_train_the_same_run(tmp_path, recipe):
    hook = dict(mode='finetune', max_batch_size=16)
    run = FileRun(child(recipe, EPOCHS(3)), tmp_path / 'run', **hook)
    for name in ('adapted_config.py', 'mine.py'):
        assert_same_run(run, FileRun(run.folder / name, tmp_path / 'again'))
    assert_same_run(run, FileRun(recipe, tmp_path / 'options', {'train_cfg.max_epochs': 3}, **hook))


@pytest.mark.parametrize('name', ['mine.py', 'run/mine.py', 'run/adapted_config.py'])
def test_a_resumed_run_ends_as_the_whole_one(tmp_path, recipe, name):
    whole = FileRun(child(recipe, EPOCHS(4)), tmp_path / 'run', mode='finetune')
    options = dict(resume=True, load_from=str(whole.folder / 'epoch_2.pth'))
    hook = dict(mode='finetune') if name == 'mine.py' else {}
    resumed = FileRun(tmp_path / name, tmp_path / 'resumed', options, **hook)
    assert 'Edited' not in resumed.warnings
    whole.trace = resumed.trace
    assert_same_run(whole, resumed)


def test_a_resumed_run_can_be_made_longer(tmp_path, recipe):
    path = child(recipe, EPOCHS(4))
    first = FileRun(path, tmp_path / 'run', mode='finetune')
    longer = {'train_cfg.max_epochs': 8}
    options = dict(longer, resume=True, load_from=str(first.folder / 'epoch_2.pth'))
    resumed = FileRun(path, tmp_path / 'resumed', options, mode='finetune')
    whole = FileRun(path, tmp_path / 'whole', longer, mode='finetune')
    assert resumed.lrs == pytest.approx(whole.lrs[14:])


BATCH, LR = (
    'train_dataloader = dict(batch_size=4)\n',
    'optim_wrapper = dict(optimizer=dict(lr=0.4))\n',
)
ACCUMULATION = '_base_.optim_wrapper.accumulative_counts = 4\n'


@pytest.mark.parametrize(
    ('text', 'options', 'expected'),
    [
        (BATCH, {}, (4, 0.05)),
        (BATCH, dict(lr_scaling='linear'), (4, 0.00625)),
        (BATCH + ACCUMULATION, {}, (4, 0.1)),
        (LR, {}, (16, 0.4)),
        (BATCH + LR, {}, (4, 0.4)),
        (BATCH + LR, dict(base_batch_size=16), (4, 0.2)),
    ],
)
def test_the_batch_and_lr_that_the_user_wrote_stay(tmp_path, recipe, text, options, expected):
    run = FileRun(child(recipe, EPOCHS(2) + text), tmp_path / 'run', mode='finetune', **options)
    assert run.batch_and_lr == expected
    assert run.runner.optim_wrapper._accumulative_counts == (4 if ACCUMULATION in text else 1)


def test_a_schedule_that_the_user_wrote_stays_and_is_warned_of(tmp_path, recipe):
    text = EPOCHS(4) + "param_scheduler = [dict(type='MultiStepLR', milestones=[2, 9])]"
    run = FileRun(child(recipe, text), tmp_path / 'run', mode='finetune')
    assert run.lrs == pytest.approx([0.1] * 14 + [0.01] * 14)
    assert 'param_scheduler.0.milestones=[2, 9] of MultiStepLR is never reached' in run.warnings


def test_one_edited_value_stays_while_the_others_follow(tmp_path, recipe):
    text = EPOCHS(6) + '_base_.param_scheduler[0].end = 10'
    run = FileRun(child(recipe, text), tmp_path / 'run', mode='finetune')
    assert run.lrs[8] < run.lrs[9] == pytest.approx(0.1) and run.lrs[-1] < 0.006


def test_a_setting_follows_from_the_length_that_it_was_written_for(tmp_path, recipe):
    text = EPOCHS(40) + "param_scheduler = [dict(type='MultiStepLR', milestones=[30])]"
    lab = child(recipe, text, 'configs/lab/lab.py')
    run = FileRun(child(lab, EPOCHS(4)), tmp_path / 'run', mode='finetune')
    assert run.lrs == pytest.approx([0.1] * 21 + [0.01] * 7)


def test_an_iteration_based_recipe(tmp_path):
    cfg = toys.iteration_recipe(
        train_cfg=dict(by_epoch=False, max_iters=16_000, val_interval=8000),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.03)),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=150),
            dict(type='PolyLR', by_epoch=False, begin=150, end=16_000),
        ],
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=4000)),
    )
    path = child(publish(tmp_path, cfg, 'net_2xb4.py'), 'train_cfg = dict(max_iters=20)')
    run = FileRun(path, tmp_path / 'run', mode='finetune', max_batch_size=4)
    assert run.batch_and_lr == (8, 0.03) and run.lrs[-1] == pytest.approx(0)
    assert [at for at, _ in run.trace.validations] == [10, 20]
    assert run.trace.saves == [5, 10, 15, 20]
    assert_same_run(run, FileRun(run.folder / 'adapted_config.py', tmp_path / 'adapted'))


def test_a_decay_that_would_begin_after_the_run_and_has_no_end(tmp_path, recipe):
    """As in ConvNeXt's recipe. mmengine refuses to build it, before any hook is called."""
    text = recipe.read_text() + "\ndel param_scheduler[1]['end'], param_scheduler[1]['T_max']"
    recipe.write_text(text)
    run = FileRun(child(recipe, EPOCHS(6)), tmp_path / 'run', mode='finetune')
    assert run.lrs[3:22] == pytest.approx([0.1] * 19) and run.lrs[-1] < 0.006
    options = dict(resume=True, load_from=str(run.folder / 'epoch_3.pth'))
    assert FileRun(run.folder / 'mine.py', tmp_path / 'resumed', options).lrs == run.lrs[21:]
    with pytest.raises(AdaptError, match=r"begin=150, .* max_epochs=6.*mode='finetune'"):
        FileRun(child(recipe, EPOCHS(6)), tmp_path / 'auto', mode='auto')


def test_a_decay_in_short_steps_keeps_its_pace(tmp_path, recipe):
    steps = "\nparam_scheduler = dict(type='StepLR', step_size=10, gamma=0.9)"
    recipe.write_text(recipe.read_text() + steps)
    run = FileRun(child(recipe, EPOCHS(6)), tmp_path / 'run', mode='finetune')
    assert run.lrs[21] == pytest.approx(0.1 * 0.9**15)


def test_a_recipe_for_epochs_in_a_loop_of_iterations(tmp_path, recipe):
    text = 'train_cfg = dict(_delete_=True, by_epoch=False, max_iters=40)'
    run = FileRun(child(recipe, text), tmp_path / 'run', mode='finetune')
    assert run.lrs[3:21] == pytest.approx([0.1] * 18) and run.lrs[-1] < 0.006


def test_a_setting_that_cannot_be_reached_is_refused(tmp_path, recipe):
    recipe.write_text(recipe.read_text().replace('.Unfreeze', '.Forgetful'))
    with pytest.raises(AdaptError, match='unfreeze_epoch'):
        FileRun(child(recipe, EPOCHS(3)), tmp_path / 'run', mode='finetune')


@pytest.mark.parametrize('mode', ['auto', 'exact'])
def test_the_other_modes_change_none_of_it_and_warn_of_each(tmp_path, recipe, mode):
    run = FileRun(child(recipe, EPOCHS(2)), tmp_path / 'run', mode=mode)
    assert hook_of(run, 'EMAHook').ema_model.momentum == 1e-4
    assert run.runner.param_schedulers[1].begin == 150
    for setting in (
        *('param_scheduler.0.end=1000', 'param_scheduler.1.begin=150', 'T_max=150'),
        *('momentum=0.0001', 'unfreeze_epoch=100', 'val_begin=50', 'checkpoint.interval=150'),
    ):
        assert setting in run.warnings
    assert "mode='finetune'" in run.warnings


def test_a_run_that_outlasts_its_schedule_is_warned_of(tmp_path, recipe):
    text = EPOCHS(4) + "param_scheduler = [dict(type='CosineAnnealingLR', end=2)]"
    run = FileRun(child(recipe, text), tmp_path / 'run', mode='auto')
    assert 'param_scheduler ends after 50% of the run' in run.warnings


def test_in_auto_more_epochs_buy_more_updates(tmp_path, recipe):
    runs = [FileRun(child(recipe, EPOCHS(n)), tmp_path / str(n), mode='auto') for n in (2, 30)]
    assert [run.runner.iter for run in runs] == [14, 210]
