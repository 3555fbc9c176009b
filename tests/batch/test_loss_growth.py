"""What the probe concludes of a loss must hold after the initial weights, too."""

import pytest
import torch
from mmengine.optim import OptimWrapper
from torch import nn
from torch.nn import functional

from mmadapt._batch.probe.traits import Traits, examine
from tests.batch.test_recipe_modes import Net, assert_weights, emulate_devices, recipe
from tests.batch.toys import Run, with_hook

pytestmark = pytest.mark.usefixtures('device')

DIVISORS = {
    'clamp': lambda weights: weights.sum().clamp(min=1),
    'max': lambda weights: max(weights.sum().item(), 1),
    'smoothed': lambda weights: torch.sum(weights) + 1,
    'zero': lambda weights: (weights > 0.5).float().sum().clamp(min=1),
}


class Floored(Net):
    """A mean whose divisor starts far below its floor, and passes it in the third step."""

    def __init__(self, divisor='clamp', **options):
        super().__init__(**options)
        self.divisor, self.steps = divisor, 0

    def forward(self, inputs, labels, mode):
        if mode != 'loss':
            return super().forward(inputs, labels, mode)
        self.steps += torch.is_grad_enabled()
        weights = torch.full((len(inputs),), 1e-3 if self.steps < 3 else 1.0)
        losses = functional.cross_entropy(self.layers(inputs), labels, reduction='none')
        if self.divisor == 'reduce_mean':
            from mmdet.utils import reduce_mean

            return dict(loss=losses.sum() / reduce_mean(weights.sum()).clamp(min=2))
        return dict(loss=losses.sum() / DIVISORS[self.divisor](weights))


def floored(length=48, **model):
    cfg = recipe(length=length)
    cfg.model = dict(type=f'{__name__}.Floored', **model)
    return cfg


@pytest.mark.parametrize('divisor', DIVISORS)
def test_full_scales_the_lr_of_a_mean_whose_divisor_is_at_its_floor(tmp_path, divisor):
    run = Run(with_hook(floored(divisor=divisor), max_scale=4), tmp_path)
    assert (run.record['batch_size'], run.record['lr_factor']) == (16, 2)
    assert 'The loss' not in run.log


@pytest.mark.ops
@pytest.mark.parametrize(('mode', 'piece'), [('auto', 16), ('exact', 4)])
def test_four_devices_are_reproduced_below_the_floor_and_above_it(tmp_path, mode, piece):
    cfg = floored(128, divisor='reduce_mean', norm='SyncBN')
    run = Run(with_hook(cfg, mode=mode), tmp_path)
    assert (run.record['plan']['piece_size'], run.record['plan']['loss_weight']) == (piece, 1)
    with pytest.MonkeyPatch.context() as patch:
        # The mean of four devices' sums, each over the mean of their divisors.
        patch.setitem(DIVISORS, 'devices', lambda weights: 4 * (weights.sum() / 4).clamp(min=2))
        assert_weights(run, emulate_devices(floored(128, divisor='devices'), tmp_path, 1, 16))


class RoundsByBatchSize(nn.Linear):
    """Simulates half precision on a device whose kernels, and their rounding, follow the size."""

    def forward(self, inputs):
        return (super().forward(inputs) * (1 + 1e-3 * len(inputs))).bfloat16().float()


@pytest.mark.parametrize(('loss', 'is_found'), [('mean', False), ('positives', True)])
def test_rounding_is_not_taken_for_a_loss_that_each_device_normalises(loss, is_found):
    torch.manual_seed(0)
    model, traits = Net(loss=loss), Traits()
    model.layers[3] = RoundsByBatchSize(8, 3)
    nn.init.normal_(model.layers[3].weight)
    inputs, labels = torch.randn(4, 6), torch.tensor([0, 0, 0, 1])
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), 0))
    examine(traits, model, wrapper, lambda at: dict(inputs=inputs[at], labels=labels[at]), 2, True)
    assert bool(traits.per_device) is is_found


class MeanOfItsPositives(Net):
    def forward(self, inputs, labels, mode):
        losses = functional.cross_entropy(self.layers(inputs), labels, reduction='none')
        return dict(loss=losses[labels == 0].mean())


def test_a_mean_on_each_device_is_found_while_all_of_its_terms_are_equal():
    model, traits = MeanOfItsPositives(), Traits()
    for parameter in model.layers[3].parameters():
        nn.init.zeros_(parameter)
    inputs, labels = torch.linspace(-3, 3, 24).sin().view(4, 6), torch.tensor([0, 0, 0, 1])
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), 0))
    examine(traits, model, wrapper, lambda at: dict(inputs=inputs[at], labels=labels[at]), 2, True)
    assert traits.per_device == 'each device normalises its own loss'
