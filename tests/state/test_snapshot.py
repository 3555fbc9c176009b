import itertools
import threading
from collections import OrderedDict, deque
from datetime import date
from types import SimpleNamespace

import numpy as np
import torch
from mmengine import ConfigDict
from mmengine.logging import MessageHub
from torch import nn

from mmadapt._state.snapshot import snapshot_of


def test_state_outside_the_state_dict_is_restored_in_place():
    model = nn.Linear(2, 2).to(torch.bfloat16)
    model.register_buffer('queue', torch.arange(6.0).view(2, 3).t())
    model.register_buffer('mask', torch.tensor(True))
    model.empty, model.expanded = torch.empty(0), torch.ones(1).expand(3)
    model.history, model.order = deque([1]), OrderedDict(a=1)
    model.train_cfg = ConfigDict(assigner=dict(threshold=0.5))
    model.helper = SimpleNamespace(counts=np.zeros(2), rng=np.random.default_rng(0))
    weight, queue, assigner = model.weight, model.queue, model.train_cfg.assigner
    values = weight.detach().clone()
    hub = MessageHub('snapshot')
    hub.update_scalar('loss', 1.0)

    with snapshot_of(model=model, hub=vars(hub), logger=None):
        drawn = model.helper.rng.random(), torch.rand(1)
        model(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
        model.weight.data = torch.zeros(5)
        model.bias.requires_grad_(False)
        model.queue += 1
        model.queue, model.added = torch.zeros(1), 1
        model.history.append(2)
        model.order['b'] = 2
        model.train_cfg.assigner.threshold = 0.9
        model.train_cfg.extra = 1
        model.helper.counts += 1
        model.eval()
        hub.update_scalar('loss', 2.0)
        hub.update_info('iter', 9)

    assert model.weight is weight and torch.equal(weight, values) and weight.grad is None
    assert model.queue is queue and queue.t().flatten().tolist() == [0, 1, 2, 3, 4, 5]
    assert model.bias.requires_grad and model.training and not hasattr(model, 'added')
    assert (model.history, model.order) == (deque([1]), OrderedDict(a=1))
    assert model.train_cfg.assigner is assigner
    assert model.train_cfg == dict(assigner=dict(threshold=0.5))
    assert model.helper.counts.tolist() == [0, 0]
    assert (model.helper.rng.random(), torch.rand(1)) == drawn
    assert hub.get_scalar('loss').data[0].tolist() == [1.0] and 'iter' not in hub.runtime_info


def warnings_of(model, change):
    said = []
    with snapshot_of(model=model, logger=SimpleNamespace(warning=said.append)):
        change()
    return said


def test_an_iterator_keeps_its_identity_and_goes_over_the_same_layers():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    turns = model.turns = itertools.cycle(list(model))
    drawn = []
    assert not warnings_of(model, lambda: drawn.append(next(model.turns)))
    assert model.turns is turns and drawn[0] is next(turns) is model[0]


def test_what_cannot_be_restored_is_named_and_what_is_unchanged_is_not():
    model = nn.Sequential(nn.Identity())
    model[0].ramp = (step for step in range(9))
    model.pair, model.lock, model.day = (itertools.count(),), threading.Lock(), date(2020, 1, 1)
    (warning,) = warnings_of(model, lambda: (next(model[0].ramp), next(model.pair[0])))
    assert 'cannot restore model.pair[0], model.0.ramp. If' in warning
