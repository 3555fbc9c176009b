import pytest
import torch
from torch import nn

from mmadapt._engine.patch import Patch, stand_in_parameters


class Base:
    inherited = 'old'


def owners():
    class Child(Base):
        own = 'old'

    instance = Child()
    instance.mine = 'old'
    return [(Child, 'own'), (Child, 'inherited'), (instance, 'mine'), (instance, 'own')]


@pytest.mark.parametrize(('target', 'name'), owners())
def test_a_patch_leaves_its_target_as_it_was(target, name):
    before = dict(vars(target))
    with Patch(target, name, 'new'):
        assert getattr(target, name) == 'new'
    assert dict(vars(target)) == before


def test_a_property_is_set_through_its_setter():
    before = torch._C._get_cudnn_benchmark()
    with Patch(torch.backends.cudnn, 'benchmark', not before):
        assert torch._C._get_cudnn_benchmark() is not before
    assert torch._C._get_cudnn_benchmark() is before


def test_stand_ins_share_memory_ties_and_attributes():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    weight.no_decay = True
    with stand_in_parameters(model, model.parameters()) as twins:
        assert model[0].weight is model[1].weight is twins[weight] is not weight
        assert twins[weight].no_decay and twins[weight].data_ptr() == weight.data_ptr()
    assert model[0].weight is model[1].weight is weight
