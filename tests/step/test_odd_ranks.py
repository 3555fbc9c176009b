"""The same-result rule on models of odd parts, against real gloo ranks. See odd_ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.dist import broadcast, get_rank
from mmengine.model import BaseDataPreprocessor
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import MODELS

from mmadapt._core.errors import AdaptError
from tests.batch.test_recipe_modes import Net, emulate_devices, recipe
from tests.batch.toys import Run
from tests.step import odd_parts, odd_ranks

SEEDS = int(os.environ.get('ODD_SEEDS', odd_ranks.SEEDS))


@pytest.fixture(scope='module')
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp('odd')
    done = subprocess.run(
        [sys.executable, '-m', odd_ranks.__name__, folder, str(SEEDS)],
        cwd=Path(__file__).parents[2],
        env=dict(os.environ, CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1'),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return {ranks: torch.load(folder / f'{ranks}.pt') for ranks in (1, 2, 4)}


@pytest.mark.parametrize('ranks', [1, 2])
@pytest.mark.parametrize('name', odd_ranks.on_wrappers())
def test_each_virtual_rank_owns_what_a_real_one_does(runs, name, ranks):
    torch.testing.assert_close(runs[ranks][name], runs[4][name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize('ranks', [1, 2])
@pytest.mark.parametrize('checkpoint', ['epoch_1', 'iter_4'])
def test_each_virtual_ranks_own_state_survives_a_resume(runs, ranks, checkpoint):
    torch.testing.assert_close(runs[ranks][checkpoint], runs[ranks]['whole'], rtol=0, atol=0)


@pytest.mark.parametrize('seed', range(SEEDS))
def test_a_composed_model_is_reproduced_or_refused(runs, seed):
    parts, exact = odd_ranks.composed(seed).model.parts, runs[1][f'seed {seed}']
    if reasons := [why for part, why in odd_parts.REFUSED.items() if part.__name__ in parts]:
        assert reasons[0] in exact
    else:
        torch.testing.assert_close(exact, runs[4][f'seed {seed}'], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(('part', 'reason'), odd_parts.REFUSED.items())
def test_what_cannot_be_reproduced_stops_the_run(tmp_path, part, reason):
    cfg = odd_ranks.exact(odd_ranks.config([part]))
    with pytest.raises(AdaptError, match=reason):
        Run(cfg, tmp_path / 'exact')


IS_CENTRED = {}


class SharesItsMean(BaseDataPreprocessor):
    def forward(self, data, training=False):
        broadcast(mean := data['inputs'].mean(0))
        return dict(data, inputs=data['inputs'] - mean)


class CentresItsInputs(odd_parts.Chain):
    def __init__(self, parts):
        super().__init__(parts)
        self.data_preprocessor = SharesItsMean()

    def forward(self, inputs, labels, mode):
        IS_CENTRED[get_rank()] = bool(inputs.sum(0).abs().max() < 1e-4)
        return super().forward(inputs, labels, mode)


def test_a_collective_in_the_preprocessor_is_met_like_any_other(tmp_path):
    cfg = odd_ranks.exact(odd_ranks.config([]))
    cfg.model.type = f'{__name__}.CentresItsInputs'
    assert Run(cfg, tmp_path).record['plan']['lockstep']
    assert IS_CENTRED == {0: True, 1: False, 2: False, 3: False}


class NormalisesItsOwnWay(torch.nn.SyncBatchNorm):
    def forward(self, hidden):
        return super().forward(hidden.relu())


class BuildsItsNorm(odd_parts.Chain):
    def __init__(self, parts, norm=dict(type=NormalisesItsOwnWay)):  # noqa: B006
        super().__init__(parts)
        self.parts.append(MODELS.build(dict(norm, num_features=odd_parts.WIDTH)))


def test_a_sync_norm_whose_own_forward_mmengine_has_dropped_stops_the_run(tmp_path):
    cfg = odd_ranks.exact(odd_ranks.config([]))
    cfg.model.type = f'{__name__}.BuildsItsNorm'
    with pytest.raises(AdaptError, match='replaced NormalisesItsOwnWay with a plain BatchNorm'):
        Run(cfg, tmp_path / 'own')
    cfg.model.norm = dict(type='torch.nn.SyncBatchNorm')
    assert Run(cfg, tmp_path / 'stock').record['plan']['lockstep']


class ResetsItsLevel(odd_parts.InDict):
    def between_steps(self):
        self.seen['level'] /= 2


def test_a_hook_that_changes_what_each_device_has_of_its_own_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(odd_parts, 'ResetsItsLevel', ResetsItsLevel, raising=False)
    changed, calm = (
        Run(odd_ranks.exact(odd_ranks.config(parts)), tmp_path / str(len(parts))).log
        for parts in ([ResetsItsLevel], odd_parts.REPRODUCED)
    )
    assert changed.count('A hook or validation has changed level') == 1
    assert 'A hook or validation' not in calm


class HalfGradients(Net):
    """Simulates fp16 on the CPU: the gradient of each logit is rounded to half precision."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight
        self.layers.register_forward_hook(lambda module, args, logits: logits.half().float())

    def forward(self, inputs, labels, mode):
        output = super().forward(inputs, labels, mode)
        return dict(loss=output['loss'] * self.weight) if mode == 'loss' else output


class CpuScaler(AmpOptimWrapper):
    optim_context = OptimWrapper.optim_context

    def __init__(self, **options):
        OptimWrapper.__init__(self, **options)
        self._scale_update_param = 1.0
        self.loss_scaler = torch.amp.GradScaler('cpu', init_scale=1.0)


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='needs a scaler for the CPU')
@pytest.mark.parametrize(('accumulation', 'lockstep'), [(1, False), (2, False), (2, True)])
def test_gradients_in_half_precision_have_the_recipes_scale(tmp_path, accumulation, lockstep):
    """They are near underflow, where a quarter of the scale would lose most of their bits."""
    cfg = recipe(length=64, wrapper=dict(accumulative_counts=accumulation))
    cfg.model = dict(type=f'{__name__}.HalfGradients', weight=1e-6)
    cfg.optim_wrapper.optimizer.lr = 1e5
    scaled = odd_ranks.exact(cfg)
    if lockstep:
        scaled.custom_hooks[-2]['lockstep'] = True
    scaled.optim_wrapper.type = f'{__name__}.CpuScaler'
    expected = emulate_devices(cfg, tmp_path, accumulation=accumulation)
    weights = Run(scaled, tmp_path).runner.model.state_dict()
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
