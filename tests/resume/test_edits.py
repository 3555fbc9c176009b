"""An edit made before resuming is applied or refused, and the log says which."""

import subprocess
import sys

import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.batch.toys import with_hook
from tests.resume.runs import MODEL, Run, assert_same_end

pytestmark = pytest.mark.usefixtures('device', 'quick_runs')
HOOKS = {
    'none': None,
    'full': dict(max_scale=4),
    'safe': dict(max_batch_size=2),
    'auto': dict(base_batch_size=8, max_batch_size=4),
    'exact': dict(base_batch_size=8),
}


def recipe(mode='full', **edits):
    steps = dict(type='MultiStepLR', by_epoch=False, milestones=[4])
    cfg = toys.iteration_recipe(model=MODEL, param_scheduler=[steps])
    cfg.merge_from_dict({'train_cfg.max_iters': 16, 'default_hooks.checkpoint.interval': 8})
    cfg.merge_from_dict(edits)
    return with_hook(cfg, mode=mode, **HOOKS[mode]) if HOOKS[mode] else cfg


def halfway(run):
    return f'iter_{run.trace.saves[0]}.pth'


@pytest.mark.parametrize('mode', HOOKS)
def test_a_longer_run_with_another_milestone_ends_as_if_it_had_begun_so(tmp_path, mode):
    first = Run(recipe(mode), tmp_path / 'first')
    edited = recipe(mode, **{'train_cfg.max_iters': 24, 'param_scheduler.0.milestones': [4, 20]})
    resumed, whole = first.resumed(edited, halfway(first)), Run(edited, tmp_path / 'whole')
    assert_same_end(resumed, whole)
    rescaled = {'full': ' (rescaled: 4 -> 6)', 'safe': ' (rescaled: 32 -> 48)'}.get(mode, '\n')
    assert f'applied: train_cfg.max_iters: 16 -> 24{rescaled}' in resumed.log
    assert 'applied: param_scheduler.0.milestones: [4] -> [4, 20]' in resumed.log
    if mode != 'none':
        assert resumed.record['changes'] == whole.record['changes']
        assert resumed.adapted_config.param_scheduler == whole.adapted_config.param_scheduler


@pytest.mark.parametrize(
    'edits',
    [
        {'train_cfg.max_epochs': 4},
        {'optim_wrapper.optimizer.lr': 0.01, 'optim_wrapper.optimizer.weight_decay': 0.1},
        {'param_scheduler': [dict(type='OneCycleLR', eta_max=0.1, by_epoch=False, total_steps=13)]},
        {
            'param_scheduler': [
                dict(type='StepLR', step_size=1),
                dict(type='CosineAnnealingMomentum'),
            ]
        },
        {'param_scheduler': None},
        {'train_dataloader.batch_size': 8},
        {'train_dataloader.dataset.length': 24},
    ],
    ids=['epochs', 'optimizer', 'one cycle', 'by epoch', 'no schedule', 'batch', 'more data'],
)
def test_the_optimizer_goes_on_where_the_edited_config_has_it(tmp_path, edits):
    cfg = toys.epoch_recipe(model=MODEL, train_dataloader=toys.loader(4, 16))
    first = Run(cfg, tmp_path / 'first')
    cfg.merge_from_dict(edits)
    resumed, whole = first.resumed(cfg, 'epoch_2.pth'), Run(cfg, tmp_path / 'whole')
    assert resumed.trace.lrs == whole.trace.lrs[2 * len(whole.runner.train_dataloader) :]
    for key in ('momentum', 'weight_decay'):
        values = [run.runner.optim_wrapper.param_groups[0][key] for run in (resumed, whole)]
        assert values[0] == values[1]
    assert f'applied: {next(iter(edits))}' in resumed.log


def test_the_best_checkpoint_resumes_on_its_schedule(tmp_path):
    cfg = recipe('none', **{'default_hooks.checkpoint.save_best': 'toy/score'})
    cfg.merge_from_dict({'default_hooks.checkpoint.rule': 'less', 'train_cfg.val_interval': 8})
    first = Run(cfg, tmp_path, stop=('kill', 9))
    resumed = first.resumed(cfg, 'best_toy_score_iter_8.pth')
    assert resumed.trace.lrs == first.trace.lrs[-1:] * 8
    assert 'has no optimizer' in resumed.log


def test_a_plateau_keeps_its_history_in_a_longer_run_and_refuses_other_edits(tmp_path):
    # With this threshold, no validation after the first counts as better.
    plateau = dict(
        type='ReduceOnPlateauLR', monitor='toy/score', patience=0, threshold=9, threshold_rule='abs'
    )
    cfg = toys.epoch_recipe(
        model=MODEL, train_dataloader=toys.loader(4, 8), param_scheduler=[plateau]
    )
    first = Run(cfg, tmp_path / 'first')
    cfg.train_cfg.max_epochs = 5
    resumed = first.resumed(cfg, 'epoch_3.pth')
    assert_same_end(resumed, Run(cfg, tmp_path / 'whole'))
    assert resumed.trace.lrs[-1]['base_lr'] == pytest.approx([0.03e-3])
    cfg.optim_wrapper.optimizer.lr = 0.1
    with pytest.raises(AdaptError, match=r'ReduceOnPlateau.*lr: 0.03 -> 0.1'):
        first.resumed(cfg, 'epoch_3.pth')


def test_edits_that_cannot_continue_the_run_are_refused_before_any_file_changes(tmp_path):
    first = Run(recipe(), tmp_path)
    files = {path: path.read_text() for path in tmp_path.glob('a*.[pj][ys]*')}
    epochs = dict(_delete_=True, by_epoch=True, max_epochs=2)
    adam = dict(_delete_=True, type='Adam', lr=0.03)
    for edits, reason in [
        ({'train_cfg.max_iters': 8}, 'That is 2 iterations.*at 4. Set more than 16.*32 gives 8'),
        ({'train_dataloader.batch_size': 16}, 'has batch size 16, and had 4'),
        ({'optim_wrapper.optimizer.lr': 0.06}, 'lr=0.06 is what AutoBatchSizeHook made of 0.03'),
        ({'optim_wrapper.optimizer': adam}, 'state of SGD, which Adam cannot take up'),
        ({'train_cfg': epochs}, 'counts epochs or iterations'),
        ({'auto_scale_lr': dict(enable=True, base_batch_size=8)}, 'auto_scale_lr.enable=False'),
    ]:
        with pytest.raises(AdaptError, match=reason):
            Run(recipe(**edits), first.folder, resume=True)
    assert len(files) == 2 and files == {path: path.read_text() for path in files}


def test_an_adapted_config_is_known_by_its_mark(tmp_path):
    first = Run(recipe(), tmp_path / 'first')
    cfg = with_hook(first.adapted_config)
    cfg.train_cfg.max_iters = 6
    resumed = first.resumed(cfg, 'iter_2.pth')
    whole = Run(recipe(**{'train_cfg.max_iters': 24}), tmp_path / 'whole')
    assert_same_end(resumed, whole)
    assert 'applied: train_cfg.max_iters: 4 -> 6\n' in resumed.log
    assert 'train_cfg.max_iters' not in [change['setting'] for change in resumed.record['changes']]

    other = Run(recipe('safe'), tmp_path / 'other').adapted_config
    with pytest.raises(AdaptError, match='of another run'):
        first.resumed(other, 'iter_2.pth')
    with pytest.raises(AdaptError, match='would rescale it a second time'):
        Run(with_hook(first.adapted_config, base_batch_size=4), tmp_path / 'twice')


def test_a_config_that_is_adapted_again_resumes_from_either_of_its_own(tmp_path):
    once = with_hook(Run(recipe('safe'), tmp_path / 'once').adapted_config, max_scale=4)
    twice = Run(once, tmp_path / 'twice')
    for cfg in (once, twice.adapted_config):
        assert_same_end(twice.resumed(cfg, halfway(twice)), twice)
    with pytest.raises(AdaptError, match='this is not one'):
        twice.resumed(recipe('safe'), halfway(twice))


@pytest.mark.parametrize('mode', ['full', 'exact'])
def test_a_stock_run_of_the_adapted_config_resumes_from_the_original(tmp_path, mode):
    adapted = Run(recipe(mode), tmp_path / 'probe').adapted_config
    whole = Run(adapted, tmp_path / 'whole')
    assert_same_end(whole.resumed(recipe('none'), halfway(whole)), whole)


@pytest.mark.parametrize('mode', ['full', 'exact'])
def test_recovery_alone_does_not_take_a_decision_for_edits(tmp_path, mode):
    first = Run(recipe(mode), tmp_path)
    cfg = recipe('none')
    cfg.custom_hooks.append(dict(type='mmadapt.OOMRecoveryHook'))
    with pytest.raises(AdaptError, match='add the hook again, or use mmadapt train --resume'):
        first.resumed(cfg, halfway(first), by_command=False)


def test_a_plain_run_keeps_its_global_batch_on_other_ranks_or_stops(tmp_path):
    """The record is edited, to stand for a checkpoint of two ranks."""
    first = Run(recipe('none'), tmp_path)
    checkpoint = torch.load(tmp_path / 'iter_8.pth')
    checkpoint['mmadapt_progress'].update(world_size=2, global_batch_size=8)
    torch.save(checkpoint, tmp_path / 'two.pth')
    with pytest.raises(AdaptError, match=r'global batch of 8 with 2 ranks.*batch size to 8'):
        first.resumed(recipe('none'), 'two.pth')
    for cfg in (recipe('none', **{'train_dataloader.batch_size': 8}), recipe('safe')):
        resumed = first.resumed(cfg, 'two.pth')
        assert (resumed.trace.sizes, resumed.trace.lrs) == ([8] * 8, first.trace.lrs[8:])


def test_the_rules_of_a_run_are_those_that_it_began_with(tmp_path):
    rules = dict(UnfreezeHook=dict(unfreeze_iter='iterations'))
    first = Run(with_hook(recipe('none'), max_scale=4, rules=rules), tmp_path)
    assert first.resumed(recipe(), 'iter_2.pth').record['rules'] == rules


def test_the_work_directory_keeps_the_users_own_config(tmp_path):
    recipe(work_dir=str(tmp_path / 'run')).dump(tmp_path / 'mine.py')
    Runner.from_cfg(Config.fromfile(tmp_path / 'mine.py')).train()
    lines = (tmp_path / 'run/mine.py').read_text().splitlines(keepends=True)
    copy = ''.join(line for line in lines if not line.startswith('mmadapt_origin = '))
    assert copy == (tmp_path / 'mine.py').read_text()


WITHOUT_MMADAPT = """
import sys
sys.modules['mmadapt'] = None
from mmengine import Config
from mmengine.runner import Runner
cfg = Config.fromfile('adapted_config.py')
cfg.model, cfg.test_evaluator = dict(type='plain.Net'), dict(type='plain.Score')
cfg.test_dataloader, cfg.test_cfg = dict(cfg.val_dataloader, dataset=[dict(x=1)]), {}
print('>>', Runner.from_cfg(cfg).test())
try:
    Runner.from_cfg(cfg).train()
except KeyError as error:
    print('>>', error)
"""
PLAIN = """
import mmengine.runner.runner, torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
mmengine.runner.runner.collect_env = dict
class Net(BaseModel):
    def forward(self, x, mode): return [dict(x=1)]
class Score(BaseMetric):
    def process(self, batch, samples): self.results += samples
    def compute_metrics(self, results): return dict(tested=len(results))
"""


def test_without_mmadapt_an_adapted_config_is_tested_and_never_trained(tmp_path):
    """A process in which mmadapt cannot be imported stands for a machine without it."""
    cfg = recipe('exact', custom_imports=dict(imports=['mmadapt']))
    cfg.default_hooks.oom = dict(type='OOMRecoveryHook')
    assert Run(cfg, tmp_path).adapted_config.train_cfg.max_iters == 16
    (tmp_path / 'plain.py').write_text(PLAIN)
    done = subprocess.run(
        [sys.executable, '-c', WITHOUT_MMADAPT], cwd=tmp_path, capture_output=True, text=True
    )
    tested, trained = [line for line in done.stdout.splitlines() if line.startswith('>>')]
    assert tested == ">> {'tested': 1}"
    assert 'Install mmadapt to train this config' in trained
