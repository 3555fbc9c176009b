"""What begins to act after the probe is mended, or named, or stops the run."""

import pytest
import torch
from mmengine.dist import all_gather
from torch import nn
from torch.nn import functional

from mmadapt._batch.plan.fastest import PlanSearch, PlanTrial
from mmadapt._core.errors import AdaptError
from tests.batch.test_recipe_modes import Net, assert_weights, clock, long_recipe, plan_of  # noqa: F401
from tests.batch.toys import Run, assert_same_run, with_hook
from tests.step.odd_parts import iteration

pytestmark = pytest.mark.usefixtures('device')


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
        elif self.then == 'noise':
            output['loss'] = (losses * torch.rand(len(losses))).mean()
        elif self.then == 'gather' and is_late:
            all_gather(labels)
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
@pytest.mark.parametrize('then', ['sum', 'hardest', 'cap'])
def test_a_larger_piece_gives_way_to_the_recipes_once_they_differ(tmp_path, then, piece_size):
    run = Run(late(then, piece_size), tmp_path / 'larger')
    assert run.log.count("From here on, the run takes the recipe's pieces of 4") == 1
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


@pytest.mark.parametrize('then', ['nothing', 'noise'])
def test_batch_norm_and_noise_are_no_difference_and_the_check_leaves_no_trace(tmp_path, then):
    run, cfg = Run(late(then, 16, norm='BN'), tmp_path / 'checked'), late(then, norm='BN')
    assert 'pieces of' not in run.log.lower()
    cfg.train_dataloader.batch_size = 16
    assert_same_run(run, Run(cfg, tmp_path / 'stock'))


def test_where_sync_bn_needs_the_whole_piece_exact_stops_and_auto_warns(tmp_path):
    cfg = late('hardest', norm='SyncBN')
    with pytest.raises(AdaptError, match=r'iteration 4 on: .* last agreed at iteration 2.*Saved'):
        Run(with_hook(cfg, mode='exact'), tmp_path / 'exact')
    log = Run(with_hook(cfg, mode='auto'), tmp_path / 'auto').log
    assert log.count("Unlike on the recipe's devices, at iteration 4 the loss differs") == 1
    assert 'At iteration 3, the loss differs' in log


def test_smaller_pieces_are_checked_too(tmp_path):
    assert 'loss_sum differs between pieces of 2 and of 4' in Run(late('sum', 2), tmp_path).log


@pytest.mark.parametrize('name', ['gather', pytest.param('reduce_mean', marks=pytest.mark.ops)])
def test_auto_names_a_collective_that_starts_late(tmp_path, name):
    log = Run(with_hook(late(name), mode='auto', max_batch_size=4), tmp_path).log
    assert log.count('at iteration 3 the model calls') == 1
    assert ('averaged over the pieces' in log) is (name == 'reduce_mean')


@pytest.mark.ops
def test_exact_stops_at_a_late_reduce_mean_and_reproduces_it_once_resumed(tmp_path):
    cfg = with_hook(late('reduce_mean'), mode='exact')
    with pytest.raises(AdaptError, match='from iteration 3 on: the model calls reduce_mean'):
        Run(cfg, tmp_path / 'exact')
    resumed, planned = Run(cfg, tmp_path / 'exact', resume=True), late('reduce_mean', 4)
    planned.custom_hooks[-1]['shared_normalizers'] = True
    assert resumed.trace.sizes == [16] * 6
    assert_weights(resumed, Run(planned, tmp_path / 'planned').runner.model.state_dict())


def test_before_batch_norm_gets_fewer_samples_each_size_gets_every_remedy():
    """Simulated: 2 samples fit plainly, 4 with recomputing, and 8 with offloading."""

    def try_plan(size, remedies):
        return PlanTrial(size, remedies, size <= {(): 2, ('r',): 4, ('o',): 8}[remedies], 0, 1.0)

    search = PlanSearch(try_plan, [('r',), ('o',)], 1, 0)
    assert search.largest([2, 4, 8, 16], at_any_cost=True) == try_plan(8, ('o',))
    assert search.largest([2, 4, 8, 16], at_any_cost=False) == try_plan(2, ())
