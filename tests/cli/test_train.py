import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from mmadapt._cli import build_parser, main
from mmadapt._cli.train import configure
from tests.cli import toy

WITNESS = dict(type='tests.cli.toy.Witness')


def configured(*argv):
    return configure(build_parser().parse_args(['train', 'toy.py', *argv]))


def train(*argv, work_dir='run'):
    assert main(['train', 'toy.py', '--work-dir', work_dir, *argv]) == 0
    return toy.witnessed(work_dir)


@pytest.mark.parametrize(('typed', 'mode'), [('Full', 'full'), ('safe', 'safe'), ('FULL', 'full')])
def test_the_flag_adds_the_hook_and_keeps_the_others(typed, mode):
    hooks = configured('--auto-adapt-batch-size', typed).custom_hooks
    assert hooks == [WITNESS, dict(type='mmadapt.AutoBatchSizeHook', mode=mode)]


def test_the_flag_adds_nothing_for_none():
    assert configured('--auto-adapt-batch-size', 'None').custom_hooks == [WITNESS]


@pytest.mark.parametrize('kind', ['mmadapt.AutoBatchSizeHook', 'AutoBatchSizeHook'])
@pytest.mark.parametrize('typed', ['Safe', 'None'])
def test_the_flag_sets_the_mode_of_a_hook_that_is_there(kind, typed):
    hook = dict(type=kind, mode='full', max_scale=2)
    expected = {**hook, 'mode': typed.lower()}
    flags = ['--auto-adapt-batch-size', typed, '--cfg-options']
    assert configured(*flags, f'custom_hooks={[hook, WITNESS]}').custom_hooks == [expected, WITNESS]
    cfg = configured(*flags, f'default_hooks.batch_size={hook}')
    assert (cfg.default_hooks.batch_size, cfg.custom_hooks) == (expected, [WITNESS])


@pytest.mark.parametrize(
    'addition',
    [
        'from mmengine.hooks import EMAHook\n',
        'from mmadapt import AutoBatchSizeHook\n'
        "custom_hooks.append(dict(type=AutoBatchSizeHook, mode='safe'))\n",
    ],
    ids=['added', 'present'],
)
def test_the_flag_adapts_a_pure_python_config(project, addition):
    (project / 'toy.py').write_text(toy.CONFIG + addition)
    assert len(configured('--auto-adapt-batch-size', 'Full').custom_hooks) == 2
    assert len(train('--auto-adapt-batch-size', 'Full')['batches'][0]) == 32


def test_a_hook_given_in_the_options_adapts_the_run():
    hooks = 'dict(type=mmadapt.AutoBatchSizeHook,max_scale=4),dict(type=tests.cli.toy.Witness)'
    seen = train('--cfg-options', f'custom_hooks=[{hooks}]')
    assert [len(batch) for batch in seen['batches']] == [16] * 4
    assert seen['lrs'] == pytest.approx([0.2] * 4)


def test_auto_scale_lr_scales_linearly():
    seen = train('--auto-scale-lr', '--cfg-options', 'auto_scale_lr.base_batch_size=16')
    assert seen['lrs'][0] == pytest.approx(0.025)


@pytest.mark.parametrize('resume', [['--resume'], ['--resume', 'run/epoch_1.pth']])
def test_a_resumed_run_ends_as_an_uninterrupted_one(resume):
    two_epochs = ['--cfg-options', 'train_cfg.max_epochs=2']
    whole = train(*two_epochs, work_dir='whole')
    train()
    resumed = train(*resume, *two_epochs)
    assert resumed['batches'] == whole['batches'][16:]
    assert resumed['weights'] == whole['weights']


@pytest.mark.parametrize(
    ('first', 'later'),
    [
        (['Full'], []),
        (['Full'], ['--auto-adapt-batch-size', 'None']),
        (['Exact', '--base-batch-size', '16'], []),
    ],
)
def test_a_resume_needs_none_of_the_batch_size_flags(first, later):
    options = ['--cfg-options', 'train_cfg.max_epochs=2']
    whole = train(*options, '--auto-adapt-batch-size', *first, work_dir='whole')
    resumed = train(*options, '--resume', 'whole/epoch_1.pth', *later)
    half = len(whole['lrs']) // 2
    assert (resumed['batches'], resumed['lrs']) == (whole['batches'][half:], whole['lrs'][half:])
    assert resumed['weights'] == whole['weights']


def test_a_forgotten_option_is_not_taken_for_an_edit(refusal):
    lr = 'optim_wrapper.optimizer.lr'
    train('--cfg-options', f'{lr}=0.05')
    resume = ['--resume', '--cfg-options', 'train_cfg.max_epochs=2']
    assert f'had --cfg-options {lr}=0.05' in refusal('train', 'toy.py', '--work-dir=run', *resume)
    assert train(*resume, f'{lr}=0.02')['lrs'] == [0.02] * 16


def test_resume_keeps_load_from_until_there_is_a_checkpoint():
    train(work_dir='pretraining')
    options = ['--cfg-options', 'load_from=pretraining/epoch_1.pth']
    expected = train(*options, work_dir='plain')
    assert train('--resume', *options) == expected
    assert len(train('--resume', *options, 'train_cfg.max_epochs=2')['batches']) == 16


def test_amp_switches_the_wrapper_and_keeps_a_configured_loss_scale(monkeypatch):
    # Only the config is checked: the device is simulated.
    monkeypatch.setattr('mmadapt._cli.training_flags.get_device', lambda: 'cuda')
    wrapper = configured('--amp').optim_wrapper
    assert (wrapper.type, wrapper.loss_scale) == ('AmpOptimWrapper', 'dynamic')
    cfg = configured('--amp', '--cfg-options', 'optim_wrapper.loss_scale=512.0')
    assert cfg.optim_wrapper.loss_scale == 512


@pytest.mark.gpu
def test_amp_trains_on_a_gpu():
    assert len(train('--amp')['batches']) == 16
    assert 'loss_scaler' in torch.load('run/epoch_1.pth')['optimizer']


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine without CUDA')
def test_amp_is_refused_on_the_cpu(refusal):
    assert 'the device is cpu' in refusal('train', 'toy.py', '--amp')


def test_amp_does_not_replace_a_custom_wrapper(refusal):
    option = 'optim_wrapper.type=ApexOptimWrapper'
    assert 'ApexOptimWrapper' in refusal('train', 'toy.py', '--amp', '--cfg-options', option)


def test_the_launcher_in_a_dumped_config_is_ignored(project):
    (project / 'toy.py').write_text(toy.CONFIG + "launcher = 'pytorch'\n")
    assert configured().launcher == 'none'


@pytest.mark.parametrize('flag', ['--local-rank', '--local_rank'])
def test_local_rank_reaches_the_environment(flag):
    os.environ.pop('LOCAL_RANK', None)
    train(flag, '3')
    assert os.environ['LOCAL_RANK'] == '3'


@pytest.mark.parametrize(
    'command', ['mmadapt/__main__.py train', 'tools/train.py', 'mmadapt/.mim/tools/train.py']
)
def test_each_script_is_the_same_command(monkeypatch, command):
    monkeypatch.setattr(sys, 'argv', [*command.split(), 'toy.py'])
    with pytest.raises(SystemExit, match='0'):
        runpy.run_path(str(toy.ROOT / sys.argv[0]), run_name='__main__')
    assert len(toy.witnessed('work_dirs/toy')['batches']) == 16


def test_dist_train_runs_two_cpu_ranks_in_step():
    output = toy.run(
        *[toy.ROOT / 'tools/dist_train.sh', 'toy.py', 2, '--work-dir', 'two ranks'],
        *['--cfg-options', 'sync_bn=torch'],
        PYTHON=sys.executable,
        PORT=str(toy.free_port()),
        CUDA_VISIBLE_DEVICES='',
        GLOO_SOCKET_IFNAME='lo',
    )
    first, second = (toy.witnessed('two ranks', rank) for rank in (0, 1))
    points = {tuple(point) for batch in first['batches'] + second['batches'] for point in batch}
    assert (len(first['batches']), len(points)) == (8, 64)
    assert first['weights'] == second['weights']
    assert 'becomes a plain BatchNorm' in output


def test_no_validate_never_builds_the_validation():
    broken = [f'val_{part}.type=Absent' for part in ('cfg', 'evaluator', 'dataloader.dataset')]
    assert train('--no-validate', '--cfg-options', *broken) == train(work_dir='plain')


def test_no_validate_is_refused_when_the_schedule_needs_validation(refusal):
    option = 'param_scheduler.type=ReduceOnPlateauLR'
    assert 'never act' in refusal('train', 'toy.py', '--no-validate', '--cfg-options', option)


def test_max_time_adds_the_hook_or_sets_its_option(refusal):
    added = configured('--max-time', '2h').custom_hooks[-1]
    assert added == dict(type='mmadapt.FaultToleranceHook', max_time='2h')
    own = 'custom_hooks=[dict(type=FaultToleranceHook, on_nan=skip)]'
    (hook,) = configured('--max-time', '2h', '--cfg-options', own).custom_hooks
    assert (hook.max_time, hook.on_nan) == ('2h', 'skip')
    assert 'not a length of time' in refusal('train', 'toy.py', '--max-time', '11:30')


def test_a_lost_pointer_does_not_send_a_run_back_to_load_from():
    train(work_dir='pretraining')
    options = ['--resume', '--cfg-options', 'load_from=pretraining/epoch_1.pth']
    train(*options)
    Path('run/last_checkpoint').unlink()
    assert len(train(*options, 'train_cfg.max_epochs=2')['batches']) == 16


def test_resume_expands_its_path(monkeypatch):
    monkeypatch.setenv('HOME', '/home/me')
    assert configured('--resume=~/a.pth').load_from == '/home/me/a.pth'
