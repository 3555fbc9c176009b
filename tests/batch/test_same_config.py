"""The same-config rule, in real Runners on a simulated device. The recipe is 8 x 4 at LR 0.08."""

import shutil

import pytest
from mmengine import Config
from mmengine.runner import Runner

from mmadapt import AutoBatchSizeHook
from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.files import FileRun, child, publish, write
from tests.batch.toys import assert_same_run

pytestmark = pytest.mark.usefixtures('device', 'untimed')
BATCH = 'train_dataloader = dict(batch_size={})\n'.format
LR = 'optim_wrapper = dict(optimizer=dict(lr={}))\n'.format


@pytest.fixture
def recipe(tmp_path):
    cfg = toys.iteration_recipe(
        train_cfg=dict(by_epoch=False, max_iters=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.08)),
        param_scheduler=None,
        custom_hooks=[],
        auto_scale_lr=dict(base_batch_size=32),
        default_hooks={},
    )
    return publish(tmp_path, cfg)


CHILDREN = {
    'only the batch': ('mine.py', BATCH(2), (32, 0.08)),
    "the recipe's own LR": ('mine.py', BATCH(2) + LR(0.08), (2, 0.08)),
    'enabled scaling': ('mine.py', LR(0.04) + 'auto_scale_lr = dict(enable=True)', (32, 0.04)),
    'a stale name': ('net_8xb4_mydata.py', BATCH(2) + LR(0.005), (2, 0.005)),
    'a name of its own': ('net_2xb4.py', LR(0.02), (8, 0.02)),
    'a base of its own': ('a.py', LR(0.04) + 'auto_scale_lr=dict(base_batch_size=16)', (16, 0.04)),
    'a docstring': ('mine.py', '"""auto_scale_lr base_batch_size 32"""\n' + LR(0.01), (4, 0.01)),
    'reading the base': ('mine.py', LR('0.32 / _base_.auto_scale_lr.base_batch_size'), (4, 0.01)),
    "the recipe's file name": ('configs/net/mine/net_8xb4.py', LR(0.01), (4, 0.01)),
}  # fmt: skip


@pytest.mark.parametrize('case', CHILDREN)
def test_a_child_and_its_copy_out_of_the_work_folder_train_alike(tmp_path, recipe, case):
    name, text, expected = CHILDREN[case]
    path = child(recipe, text, name)
    run = FileRun(path, tmp_path / 'run', mode='exact')
    assert run.batch_and_lr == expected
    for copy in (run.folder / path.name, shutil.copy(run.folder / path.name, tmp_path / 'b.py')):
        assert_same_run(run, FileRun(copy, tmp_path / 'again'))


def test_an_edit_to_the_copy_counts_as_one_to_the_original(tmp_path, recipe):
    copy = FileRun(child(recipe, BATCH(2)), tmp_path / 'run', mode='exact').folder / 'mine.py'
    text = copy.read_text().replace('lr=0.08', 'lr=0.005')
    assert FileRun(write(tmp_path / 'b.py', text), tmp_path / 'b').batch_and_lr == (2, 0.005)
    grandchild = write(tmp_path / 'c.py', f'_base_ = {str(copy)!r}\n' + BATCH(8))
    assert FileRun(grandchild, tmp_path / 'c').batch_and_lr == (32, 0.08)


@pytest.mark.parametrize('suffix', ['yaml', 'json'])
def test_the_rule_holds_for_the_other_formats(tmp_path, recipe, suffix):
    text = f'{{"_base_": "{recipe}", "optim_wrapper": {{"optimizer": {{"lr": 0.08}}}}}}\r\n'
    comment = '# base_batch_size 32\r\n' if suffix == 'yaml' else ''
    run = FileRun(write(tmp_path / f'mine.{suffix}', comment + text), tmp_path / 'a', mode='exact')
    assert run.batch_and_lr == (4, 0.08)
    assert_same_run(run, FileRun(run.folder / f'mine.{suffix}', tmp_path / 'b'))


def test_the_users_files_in_the_work_folder_are_never_overwritten(tmp_path, recipe):
    base = child(recipe, BATCH(2) + LR(0.005), 'run/mine.py')
    base.write_bytes(base.read_bytes().replace(b'\n', b'\r\n'))
    saved = base.read_bytes()
    for path in (base, write(tmp_path / 'mine.py', "_base_ = 'run/mine.py'")):
        run = FileRun(path, tmp_path / 'run', mode='exact')
        assert run.batch_and_lr == (2, 0.005)
        assert base.read_bytes() == saved
    assert_same_run(run, FileRun(tmp_path / 'run/mine_as_run.py', tmp_path / 'again'))


def test_a_runner_without_the_hook_dumps_its_config_as_before(tmp_path, recipe):
    AutoBatchSizeHook()
    cfg = Config.fromfile(recipe)
    cfg.work_dir = str(tmp_path / 'run')
    Runner.from_cfg(cfg)
    assert (tmp_path / 'run' / recipe.name).read_text() == cfg.pretty_text


@pytest.mark.parametrize('mode', ['auto', 'exact', 'finetune'])
@pytest.mark.parametrize('typed', ['configured', ' Configured'])
def test_configured_keeps_the_global_batch_and_makes_it_fit(tmp_path, recipe, mode, typed):
    options = {'train_dataloader.batch_size': 8}
    run = FileRun(recipe, tmp_path / 'run', options, mode=mode, base_batch_size=typed)
    assert run.batch_and_lr == (8, 0.08)


@pytest.mark.parametrize(('base', 'total'), [(34, 32), (31, 32), (36, 36)])
def test_a_base_that_the_batch_does_not_divide_keeps_pieces_near_it(tmp_path, recipe, base, total):
    path = child(recipe, BATCH(8) + LR(0.08))
    run = FileRun(path, tmp_path / 'run', mode='auto', base_batch_size=base)
    assert run.batch_and_lr == (total, pytest.approx(0.08 * (total / base) ** 0.5))
    assert run.record['plan']['recipe_batch_size'] in (6, 8)
    if total != base:
        assert "times the recipe's" in run.warnings
        with pytest.raises(AdaptError, match=f'No equal batches of about 8 .* {base} '):
            FileRun(path, tmp_path / 'run', mode='exact', base_batch_size=base)


def test_a_huge_base_is_refused_at_once(tmp_path, recipe):
    with pytest.raises(AdaptError, match=r'base_batch_size=1000000000.0 must be .* at most'):
        AutoBatchSizeHook(mode='exact', base_batch_size=1e9)
    with pytest.raises(AdaptError, match='global batch of 1,000,000,000'):
        FileRun(child(recipe, 'auto_scale_lr = dict(base_batch_size=1e9)'), tmp_path, mode='auto')


def test_an_infinite_value_survives_in_both_configs_that_a_run_writes(tmp_path, recipe):
    path = child(recipe, "optim_wrapper = dict(clip_grad=dict(max_norm=float('inf')))")
    run = FileRun(path, tmp_path / 'run', mode='exact')
    for name in ('adapted_config.py', 'mine.py'):
        assert_same_run(run, FileRun(run.folder / name, tmp_path / 'again'))
