"""Layers that keep state or talk to the ranks in odd ways, and a model that chains them."""

import copy
from collections import deque

import numpy as np
import torch
from mmengine.dist import all_gather, get_world_size
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from torch import nn
from torch.nn import functional

WIDTH = 8


def iteration():
    return MessageHub.get_current_instance().get_info('iter')


def level(hidden):
    return hidden.detach().abs().mean()


class InDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = dict(level=1.0)

    def forward(self, hidden):
        self.seen['level'] = 0.5 * self.seen['level'] + float(level(hidden))
        return hidden / self.seen['level']


class InPlainTensor(nn.Module):
    elements = 1

    def __init__(self):
        super().__init__()
        self.level = torch.ones(self.elements)

    def forward(self, hidden):
        self.level.data.mul_(0.5).add_(level(hidden))
        return hidden / self.level[-1].clone()


class InLargeTensor(InPlainTensor):
    elements = 2**17


class InFrozenWeight(InPlainTensor):
    """Large enough to be watched by its checksum, and first written in the third step."""

    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.ones(2**17), requires_grad=False)

    def forward(self, hidden):
        return super().forward(hidden) if iteration() >= 2 else hidden


class InBuffer(InPlainTensor):
    def __init__(self):
        nn.Module.__init__(self)
        self.register_buffer('level', torch.ones(1))


class InReplacedBuffer(InBuffer):
    def forward(self, hidden):
        self.level = 0.5 * self.level + level(hidden)
        return hidden / self.level


class InArray(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels, self.recent = np.ones(3), deque([1.0], 2)

    def forward(self, hidden):
        self.levels[iteration() % 3] += self.recent[0]
        self.recent.append(float(level(hidden)))
        return hidden * 3 / self.levels.sum()


class InHistory(nn.Module):
    """As Dynamic R-CNN sets its thresholds."""

    def __init__(self):
        super().__init__()
        self.history, self.threshold = [], 1.0

    def forward(self, hidden):
        self.history.append(float(level(hidden)))
        if len(self.history) == 2:
            self.threshold, self.history = max(self.history), []
        return hidden / self.threshold


class OwnGenerator(nn.Module):
    """How much it draws depends on the samples."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, hidden):
        draws = torch.rand(1 + int((hidden > 0).sum()), generator=self.generator)
        return hidden * (0.5 + draws[-1])


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(WIDTH, WIDTH)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def follow(self):
        for ours, theirs in zip(self.teacher.parameters(), self.student.parameters()):
            ours.data = 0.7 * ours.data + 0.3 * theirs.data

    def forward(self, hidden):
        self.follow()
        return self.student(hidden) + self.teacher(hidden.detach())


class TeacherOfAHook(Teacher):
    def forward(self, hidden):
        return self.student(hidden) + self.teacher(hidden.detach())

    def between_steps(self):
        self.follow()


class SetByAHook(InDict):
    def __init__(self):
        super().__init__()
        self.gain, self.gains = 1.0, [torch.ones(())]

    def forward(self, hidden):
        return super().forward(hidden) * self.gain * sum(self.gains) / len(self.gains)

    def between_steps(self):
        self.gain *= 0.9
        self.gains[0].add_(0.1)
        self.gains.append(1.0)


class HooksOnce(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.is_hooked = False

    def forward(self, hidden):
        if not self.is_hooked and iteration() >= 1 and torch.is_grad_enabled():
            self.is_hooked = True
            self.weight.register_hook(lambda gradient: gradient / 2)
        return super().forward(hidden)


class ViewOfAWeight(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        self.view = self.bias.detach()
        return super().forward(hidden) + self.view


class FreezesItsNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH, momentum=0.5)

    def between_steps(self):
        self.train(iteration() < 3)


class ShrinksItsWeight(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        self.weight.data.mul_(0.9)
        return super().forward(hidden)


class GathersLate(nn.Module):
    def forward(self, hidden):
        return hidden - torch.cat(all_gather(hidden.detach())).mean() if iteration() > 2 else hidden


class ReadsWorldSizeWhenBuilt(nn.Module):
    def __init__(self):
        super().__init__()
        self.ranks = get_world_size()

    def forward(self, hidden):
        return hidden - torch.cat(all_gather(hidden.detach())).mean() if self.ranks > 1 else hidden


REPRODUCED = [
    *(InDict, InPlainTensor, InLargeTensor, InFrozenWeight, InBuffer, InReplacedBuffer, InArray),
    *(InHistory, OwnGenerator, Teacher, TeacherOfAHook, SetByAHook, HooksOnce, ViewOfAWeight),
    FreezesItsNorm,
]
REFUSED = {
    ShrinksItsWeight: 'the forward pass changes',
    GathersLate: 'from iteration 4 on: the model calls all_gather',
    ReadsWorldSizeWhenBuilt: 'ReadsWorldSizeWhenBuilt asked for the number of devices',
}


class Chain(BaseModel):
    def __init__(self, parts):
        super().__init__()
        self.first, self.last = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)
        self.parts = nn.ModuleList(globals()[name]() for name in parts)

    def forward(self, inputs, labels, mode):
        hidden = self.first(inputs)
        for part in self.parts:
            hidden = hidden + part(hidden).tanh()
        return dict(loss=functional.cross_entropy(self.last(hidden), labels))


class BetweenSteps(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for module in runner.model.modules():
            if hasattr(module, 'between_steps'):
                module.between_steps()
