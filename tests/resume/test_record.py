"""What hooks put into a checkpoint's record, and get back from it."""

import pytest
import torch

from mmadapt._core.errors import AdaptError
from mmadapt._resume.hook import Resumable, resumed_record
from tests.batch import toys
from tests.resume.runs import MODEL, Run, assert_same_end

pytestmark = pytest.mark.usefixtures('device', 'quick_runs')


class CountsSteps(Resumable):
    steps = 0

    def before_train(self, runner):
        super().before_train(runner)
        if record := resumed_record(runner):
            self.steps = record.parts['counter']

    def before_train_iter(self, runner, **_):
        self.steps += 1

    def add_to_record(self, runner, record):
        record.parts['counter'] = self.steps


def short(hook):
    decay = dict(type='ExponentialLR', gamma=0.9, by_epoch=False)
    cfg = toys.iteration_recipe(model=MODEL, custom_hooks=[hook], param_scheduler=[decay])
    cfg.merge_from_dict({'train_cfg.max_iters': 4, 'default_hooks.checkpoint.interval': 2})
    return cfg


def planned(size):
    return short(dict(type='mmadapt.StepPlanHook', global_batch_size=size, piece_size=4))


@pytest.mark.parametrize('resume', [True, False])
def test_a_hook_gets_its_own_part_back_only_on_resuming(tmp_path, resume):
    cfg = short(dict(type=f'{__name__}.CountsSteps'))
    Run(cfg, tmp_path, by_command=False)
    checkpoint = str(tmp_path / 'iter_2.pth')
    run = Run(cfg, tmp_path / 'next', by_command=False, resume=resume, load_from=checkpoint)
    (hook,) = (each for each in run.runner.hooks if isinstance(each, CountsSteps))
    assert hook.steps == 4
    assert len(run.trace.sizes) == (2 if resume else 4)


@pytest.mark.parametrize('saved', ['now', 'under the old key', 'under the old key alone'])
def test_a_plan_takes_only_a_checkpoint_of_its_own_batch(tmp_path, saved):
    whole = Run(planned(8), tmp_path)
    checkpoint = torch.load(tmp_path / 'iter_2.pth')
    if saved != 'now':
        del checkpoint['mmadapt_progress']['is_planned'], checkpoint['mmadapt_progress']['parts']
        checkpoint['meta']['mmadapt_plan'] = dict(global_batch_size=8)
    if saved.endswith('alone'):
        del checkpoint['mmadapt_progress']
    torch.save(checkpoint, tmp_path / 'saved.pth')
    resumed = whole.resumed(planned(8), 'saved.pth')
    assert resumed.trace.lrs == whole.trace.lrs[2:]
    if not saved.endswith('alone'):
        assert_same_end(resumed, whole)
    with pytest.raises(AdaptError, match='global batch of 8, so a run at a global batch of 16'):
        whole.resumed(planned(16), 'saved.pth')


def test_a_plan_takes_a_checkpoint_that_was_saved_after_training(tmp_path):
    first, longer = Run(planned(8), tmp_path), planned(8)
    first.runner.save_checkpoint(str(tmp_path), 'end.pth', meta=dict(epoch=0, iter=4))
    longer.train_cfg.max_iters = 6
    assert len(first.resumed(longer, 'end.pth').trace.sizes) == 2
