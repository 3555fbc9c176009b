"""What begins to act after the probe is mended, or named, or stops the run."""

import pytest
import torch
from mmengine.dist import all_gather, get_rank
from mmengine.hooks import Hook
from torch import nn
from torch.nn import functional

from mmadapt._batch.plan.fastest import PlanSearch, PlanTrial
from mmadapt._core.errors import AdaptError
from tests.batch.test_recipe_modes import Net, assert_weights, clock, long_recipe, plan_of  # noqa: F401
from tests.batch.toys import Run, assert_same_run, with_hook
from tests.step.odd_parts import iteration

pytestmark = pytest.mark.usefixtures('device', 'untimed')


class Late(Net):
    """A plain mean until its third step."""

    def __init__(self, then, norm='LN'):
        super().__init__(norm=norm)
        self.then, self.head = then, nn.Linear(3, 1)

    def forward(self, inputs, labels, mode):
        output = super().forward(inputs, labels, mode)
        if mode != 'loss':
            return output
        logits, is_late = self.layers(inputs), iteration() >= 2
        losses = functional.cross_entropy(logits, labels, reduction='none')
        if self.then == 'sum':
            output['loss_sum'] = losses.sum() * 0.1 * is_late
        elif self.then == 'hardest' and is_late:
            output['loss'] = losses.topk(len(losses) // 2).values.mean()
        elif self.then == 'cap':
            output['loss_cap'] = self.head(logits[: 6 if is_late else None]).mean() * 0
        elif self.then == 'low cap':  # Every piece reaches it, so all do the same work.
            output['loss_cap'] = self.head(logits[: 2 if is_late else None]).mean() * 0
        elif self.then == 'constant':
            output['loss'] = output['loss'] + self.head(torch.ones(5, 3)).mean()
        elif self.then == 'noise':
            output['loss'] = (losses * torch.rand(len(losses))).mean()
        elif self.then == 'gather' and is_late:
            output['loss'] = losses.sum() / sum(all_gather(labels.sum() + 1.0))
        elif self.then == 'ask' and is_late and labels[0] == 0:
            output['loss'] = losses.mean() * (1 + get_rank())
        elif self.then == 'reduce_mean' and is_late:
            from mmdet.utils import reduce_mean

            output['loss'] = losses.sum() / reduce_mean(labels.sum() + 1.0)
        return output


def late(then, piece_size=None, **model):
    cfg = long_recipe()
    cfg.model = dict(type=f'{__name__}.Late', then=then, **model)
    if piece_size:
        plan = dict(global_batch_size=16, piece_size=piece_size, recipe_batch_size=4)
        cfg.custom_hooks.append(dict(type='mmadapt.StepPlanHook', **plan))
    return cfg


@pytest.mark.parametrize('piece_size', [8, 16])
@pytest.mark.parametrize('then', ['sum', 'hardest', 'cap', 'low cap'])
def test_a_larger_piece_gives_way_to_the_recipes_once_they_differ(tmp_path, then, piece_size):
    run = Run(late(then, piece_size), tmp_path / 'larger')
    assert run.log.count("From here on, the run takes the recipe's micro-batches of 4") == 1
    assert_weights(run, Run(late(then, 4), tmp_path / 'recipe').runner.model.state_dict())


def test_auto_goes_back_for_good_also_when_it_resumes(tmp_path, clock):  # noqa: F811
    clock(lambda size: 1 + size)
    assert plan_of(Run(with_hook(late('sum'), mode='auto'), tmp_path / 'idle')) == (4, [])
    cfg = with_hook(late('hardest'), mode='auto')
    run = Run(cfg, tmp_path / 'whole')
    assert plan_of(run) == (16, []) and 'At iteration 3, the loss differs' in run.log
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))
    resumed = Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(run.folder / 'iter_4.pth'))
    torch.testing.assert_close(resumed.weights(), run.weights(), rtol=0, atol=0)


@pytest.mark.parametrize('then', ['nothing', 'noise', 'constant'])
def test_batch_norm_and_noise_are_no_difference_and_the_check_leaves_no_trace(tmp_path, then):
    run, cfg = Run(late(then, 16, norm='BN'), tmp_path / 'checked'), late(then, norm='BN')
    assert 'micro-batches of' not in run.log.lower()
    cfg.train_dataloader.batch_size = 16
    assert_same_run(run, Run(cfg, tmp_path / 'stock'))


def test_under_sync_bn_auto_goes_back_to_pieces_in_lockstep(tmp_path):
    cfg = late('hardest', norm='SyncBN')
    run = Run(with_hook(cfg, mode='auto'), tmp_path / 'auto')
    assert plan_of(run) == (16, []) and 'At iteration 3, the loss differs' in run.log
    assert (
        run.log.count("From here on, the run takes the recipe's micro-batches of 4, in lockstep")
        == 1
    )
    # Up to there it was in one piece, so exact goes on from its weights.
    start = dict(resume=True, load_from=str(run.folder / 'iter_4.pth'))
    for mode in ('auto', 'exact'):
        plan = run.adapted_config
        if mode == 'exact':
            plan.custom_hooks[1].update(piece_size=4, lockstep=True)
        assert_weights(Run(plan, tmp_path / mode / 'on', **start), run.runner.model.state_dict())


def test_smaller_pieces_are_checked_too(tmp_path):
    assert (
        'loss_sum differs between micro-batches of 2 and of 4' in Run(late('sum', 2), tmp_path).log
    )


LATE_CALLS = ['gather', pytest.param('reduce_mean', marks=pytest.mark.ops)]


def meeting_from_the_start(name, tmp_path):
    cfg = late(name, 4)
    cfg.custom_hooks[-1]['lockstep' if name == 'gather' else 'shared_normalizers'] = True
    return Run(cfg, tmp_path / 'planned').runner.model.state_dict()


@pytest.mark.parametrize('mode', ['auto', 'exact'])
@pytest.mark.parametrize('name', LATE_CALLS)
def test_a_collective_that_starts_late_is_reproduced_at_once(tmp_path, clock, name, mode):  # noqa: F811
    clock(lambda size: 1 + size)
    cfg = with_hook(late(name), mode=mode)
    run = Run(cfg, tmp_path / 'whole')
    assert plan_of(run) == (16 if mode == 'auto' else 4, [])
    assert 'At iteration 3' in run.log and 'Unlike' not in run.log
    assert_weights(run, meeting_from_the_start(name, tmp_path))
    resumed = Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(run.folder / 'iter_4.pth'))
    torch.testing.assert_close(resumed.weights(), run.weights(), rtol=0, atol=0)


@pytest.mark.parametrize('name', LATE_CALLS)
def test_with_no_recovery_to_undo_the_step_it_is_named_and_mended_for_the_next(tmp_path, name):
    log = Run(late(name, 4), tmp_path).log
    assert log.count('at iteration 3 the model calls') == 1
    assert 'From the next iteration on, the micro-batches exchange their values in' in log


def test_exact_stops_where_a_later_piece_is_the_first_to_ask_and_resumes_in_lockstep(tmp_path):
    cfg = with_hook(late('ask'), mode='exact')
    with pytest.raises(
        AdaptError,
        match=r'calls get_rank.*its micro-batches exchange their values in lockstep. Saved',
    ):
        Run(cfg, tmp_path / 'exact')
    planned = late('ask', 4)
    planned.custom_hooks[-1]['lockstep'] = True
    expected = Run(planned, tmp_path / 'planned').runner.model.state_dict()
    assert_weights(Run(cfg, tmp_path / 'exact', resume=True), expected)


class PreciseBNHook(Hook):
    """Stands for mmpretrain's, which runs the model on the loader's batches."""


def test_a_hook_that_takes_statistics_from_whole_batches_is_named(tmp_path):
    cfg = long_recipe(custom_hooks=[dict(type=f'{__name__}.PreciseBNHook')])
    with pytest.raises(AdaptError, match='cannot reproduce this recipe here: PreciseBNHook'):
        Run(with_hook(cfg, mode='exact'), tmp_path / 'exact')
    assert 'devices, PreciseBNHook takes' in Run(with_hook(cfg, mode='auto'), tmp_path).log


def test_before_batch_norm_gets_fewer_samples_each_size_gets_every_remedy():
    """Simulated: 2 samples fit plainly, 4 with recomputing, and 8 with offloading."""

    def try_plan(size, remedies):
        return PlanTrial(size, remedies, size <= {(): 2, ('r',): 4, ('o',): 8}[remedies], 0, 1.0)

    search = PlanSearch(try_plan, [('r',), ('o',)], 1, 0)
    assert search.largest([2, 4, 8, 16], at_any_cost=True) == try_plan(8, ('o',))
    assert search.largest([2, 4, 8, 16], at_any_cost=False) == try_plan(2, ())
