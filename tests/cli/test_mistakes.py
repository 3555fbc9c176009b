import errno
import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest
from mmengine.hooks import Hook, LoggerHook

from mmadapt._cli import main
from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import format_bytes
from tests.cli import toy


class Failing(Hook):
    def __init__(self, how):
        self.how = how

    def before_train(self, runner):
        if self.how == 'mistake':
            raise AdaptError('Nothing fits.\nTry less.')
        if self.how == 'accident':
            format_bytes(Unprintable())
        raise ValueError('a bug elsewhere')


class Unprintable(int):
    """Makes mmadapt's own code hit a ValueError that it never meant to raise."""

    __format__ = str.__format__.__get__('text')


class MissingFiles(toy.Points):
    def __getitem__(self, index):
        return open('data/gone.png').read()


def failing(how):
    return [
        'train',
        'toy.py',
        '--cfg-options',
        f'custom_hooks=[dict(type={__name__}.Failing,how={how})]',
    ]


@pytest.mark.parametrize(
    ('command', 'cause'),
    [
        ('', 'COMMAND'),
        ('trian toy.py', "invalid choice: 'trian'"),
        ('train', 'CONFIG'),
        ('train toy.py --work w', 'unrecognized arguments: --work'),
        ('train toy.py --auto-adapt-batch-size most', 'invalid choice'),
        ('train toi.py', 'no config file toi.py. Did you mean toy.py?'),
        ('train .', 'no config file .'),
        ('train mmdte::a/b.py', "'mmdte' is not a toolbox"),
        ('train mmflow::a/b.py', 'needs mmflow, which is not installed'),
        ('train toy.py --resume gone.pth', 'gone.pth'),
        ('train toy.py --work-dir toy.py', 'toy.py'),
        ('train toy.py --auto-scale-lr', 'auto_scale_lr.base_batch_size=N'),
        ('train toy.py --launcher pytorch', 'needs RANK'),
        ('train toy.py --launcher slurm', 'srun'),
    ],
)
def test_a_wrong_command_gets_one_line(refusal, command, cause):
    assert cause in refusal(*command.split())


@pytest.mark.parametrize(
    ('option', 'cause'),
    [
        ('custom_hooks.3.mode=safe', 'cannot set custom_hooks.3.mode'),
        ('custom_hooks.mode=safe', 'cannot set custom_hooks.mode'),
        ('train_cfg.max_epochs.a=1', 'cannot set train_cfg.max_epochs.a'),
        ('custom_hooks=Hook', 'is not a list'),
        ('custom_imports=absent', 'names no modules'),
        ('custom_imports.imports=absent', 'cannot import absent'),
        ('default_scope=mmflow', 'needs mmflow'),
        ('custom_hooks.0.type=Absent', 'Absent is not in the mmengine::hook registry'),
        ('custom_hooks=[dict(type=mmadapt.AutoBatchSizeHook,mod=safe)]', "argument 'mod'"),
        ('custom_hooks=[dict(type=mmadapt.AutoBatchSizeHook,mode=most)]', "mode='most'"),
        ('param_scheduler=[dict(type=mmadapt.WarmupCosineLR,warmup=-1)]', 'warmup=-1'),
    ],
)
def test_a_wrong_setting_gets_one_line(refusal, option, cause):
    assert cause in refusal('train', 'toy.py', '--cfg-options', option)


@pytest.mark.parametrize('workers', [0, 1])
def test_a_missing_data_file_is_named(refusal, workers):
    options = [f'train_dataloader.dataset.type={__name__}.MissingFiles']
    options += [f'train_dataloader.num_workers={workers}']
    line = refusal('train', 'toy.py', '--cfg-options', *options)
    assert 'data/gone.png' in line
    assert 'Traceback' not in line


def test_an_adapt_error_is_one_line(refusal):
    assert refusal(*failing('mistake')) == 'mmadapt: error: Nothing fits. Try less.'


@pytest.mark.parametrize(
    ('how', 'message'), [('elsewhere', 'a bug elsewhere'), ('accident', 'format code')]
)
def test_a_bug_keeps_its_traceback(how, message):
    with pytest.raises(ValueError, match=message):
        main(failing(how))


def test_a_bug_in_a_custom_import_keeps_its_traceback(project):
    (project / 'buggy_plugin.py').write_text('1 / 0')
    with pytest.raises(ZeroDivisionError):
        main(['train', 'toy.py', '--cfg-options', 'custom_imports.imports=buggy_plugin'])


def test_the_traceback_of_a_mistake_can_be_asked_for(monkeypatch):
    monkeypatch.setenv('MMADAPT_TRACEBACK', '1')
    with pytest.raises(AdaptError):
        main(failing('mistake'))


class Forwarding(LoggerHook):
    def __init__(self, colour=None, **options):
        super().__init__(**options)


@pytest.mark.parametrize(
    ('typed', 'meant'),
    [
        ('--workdir w', '--work-dir'),
        ('--work w', '--work-dir'),
        ('--work_dir=w', '--work-dir'),
        ('--no-valdiate', '--no-validate'),
        ('--launcher pytroch', 'pytorch'),
        ('--cfg-options custom_hooks.0.type=mmadapt.AutoBatchsizeHok', 'mmadapt.AutoBatchSizeHook'),
        ('--cfg-options custom_hooks.0.type=OomRecoveryHook', 'mmadapt.OOMRecoveryHook'),
        ('--cfg-options custom_hooks.0.type=EmaHook', 'EMAHook'),
        ('--cfg-options custom_hooks=[dict(type=OOMRecoveryHook,memory_limt=1)]', 'memory_limit'),
        (f'--cfg-options custom_hooks=[dict(type={__name__}.Forwarding,intervl=1)]', 'interval'),
        ('--cfg-options train_cfg.val_intervall=2', 'val_interval'),
        ('--cfg-options train_dataloader.num_worker=0', 'num_workers'),
        ('--cfg-options train_dataloder.batch_size=2', 'train_dataloader'),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(refusal, typed, meant):
    assert f'Did you mean {meant}?' in refusal('train', 'toy.py', *typed.split())


def test_a_mistyped_command_gets_a_suggestion(refusal):
    assert 'Did you mean train?' in refusal('trian', 'toy.py')


@pytest.mark.parametrize('typed', ['--zebra', '--cfg-options custom_hooks.0.type=Zebra'])
def test_nothing_is_suggested_for_a_name_that_is_close_to_none(refusal, typed):
    assert 'Did you mean' not in refusal('train', 'toy.py', *typed.split())


@pytest.mark.parametrize('free', [0, 2**30], ids=['full', 'freed by the clean-up'])
@pytest.mark.parametrize(
    'writer', ['mmengine.Config._substitute_predefined_vars', f'{toy.__name__}.Witness.after_train']
)
def test_a_full_temporary_folder_is_named(refusal, monkeypatch, writer, free):
    # The full disk is simulated. Like a real failed write, the error names no file.
    def write(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, write)
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: SimpleNamespace(free=free))
    line = refusal('train', 'toy.py')
    assert f'temporary folder {tempfile.gettempdir()}' in line
    assert 'TMPDIR' in line
    assert ('is full' in line) == (free == 0)
