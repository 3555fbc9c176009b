"""Layers that keep state or talk to the ranks in odd ways, and a model that chains them."""

import copy
import itertools
from collections import deque

import numpy as np
import torch
import torch.distributed.nn
from mmengine import dist
from mmengine.dist import all_gather, get_world_size
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from torch import nn
from torch.distributed import is_initialized
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 8
GATHERS_INTO = torch.__version__ >= '2.2'  # Before that, gloo cannot.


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


class RanksBatchNorm(nn.BatchNorm1d):
    """SyncBatchNorm by its definition, for the real ranks, on which torch's needs accelerators."""

    def forward(self, hidden):
        everything = torch.cat(torch.distributed.nn.all_gather(hidden))
        return super().forward(everything).chunk(get_world_size())[dist.get_rank()]


class Synced(nn.Module):
    by_definition = False

    def __init__(self):
        super().__init__()
        self.norm = (RanksBatchNorm if self.by_definition else nn.SyncBatchNorm)(WIDTH)

    def forward(self, hidden):
        return self.norm(hidden)


class SyncedInCheckpoint(Synced):
    """The ranks meet between its draws, and again when the backward pass repeats them."""

    def forward(self, hidden):
        def block(hidden):
            return functional.dropout(self.norm(functional.dropout(hidden, 0.2)), 0.2)

        return checkpoint(block, hidden, use_reentrant=True)


class KeepsItsHardest(nn.Module):
    """As OHEM counts on each device."""

    def forward(self, hidden):
        return hidden * (hidden >= hidden.flatten().topk(9).values[-1])


class ShufflesIntoAQueue(nn.Module):
    """As MoCo does."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)
        self.register_buffer('queue', torch.ones(20, WIDTH))

    def forward(self, hidden):
        with torch.no_grad():
            keys = torch.cat(all_gather(hidden))
            order = (keys[:, 0] * hidden[0, 0]).argsort()
            dist.broadcast(order)
            keys = self.norm(keys[order.view(get_world_size(), -1)[dist.get_rank()]])
            self.queue.copy_(torch.cat([*all_gather(keys), self.queue])[:20])
        return hidden * keys + self.queue[-len(hidden) :]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return torch.stack(all_gather(tensor))

    @staticmethod
    def backward(ctx, gradients):
        gradients = gradients.contiguous().clone()
        dist.all_reduce(gradients)
        return gradients[dist.get_rank()]


class Contrasts(nn.Module):
    """As CLIP does, which also clamps its temperature in place before it uses it."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, hidden):
        with torch.no_grad():
            self.temperature.clamp_(0.1, 9)
        scaled = hidden / self.temperature
        others = Gather.apply(hidden).flatten(0, 1)
        return (scaled @ others.T).softmax(1) @ others


class AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        mean = gradient.mean(0)
        dist.all_reduce(mean, 'mean')
        return gradient - mean


class TalksOnlyInBackward(nn.Module):
    def forward(self, hidden):
        return AverageGradient.apply(hidden)


class StateAcrossMeetings(InDict):
    """Writes its state before a meeting, and reads it afterwards and in the backward pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer('own', torch.ones(()))
        self.register_buffer('most', torch.ones(()))

    def forward(self, hidden):
        self.now = float(level(hidden))
        scaled = hidden * self.own.lerp_(level(hidden), 0.5)
        dist.all_reduce(self.most.copy_(self.own), 'max')
        if scaled.requires_grad:
            scaled.register_hook(lambda gradient: gradient * self.now)
        return super().forward(scaled) * self.now / self.most


class TeacherAcrossMeetings(nn.Module):
    """Each device moves its own frozen weights, which the backward pass then reads."""

    def __init__(self):
        super().__init__()
        self.small, self.large = (nn.Parameter(torch.ones(n), False) for n in (WIDTH, 2**17))

    def forward(self, hidden):
        self.small.data.lerp_(hidden.detach().mean(0), 0.5)
        self.large.data = self.large.data.lerp(level(hidden), 0.5)
        scaled = hidden * self.small * self.large[:WIDTH]
        dist.barrier()
        return scaled + sum(all_gather(self.small)) * self.large[-1]


class KnowsItsRank(nn.Module):
    def forward(self, hidden):
        return hidden * (1 + dist.get_rank())


class CallsEveryCollective(nn.Module):
    def forward(self, hidden):
        if not is_initialized():
            return hidden
        job, own = torch.distributed, hidden.detach().mean(0)
        size, rank = job.get_world_size(), job.get_rank()
        whole, dealt, swapped = own.new_empty(size * WIDTH), own.clone(), own.clone()
        job.all_gather_into_tensor(
            whole, own, async_op=True
        ).wait() if GATHERS_INTO else whole.zero_()
        job.scatter(dealt, [own * at for at in range(size)] if rank == 1 else None, src=1)
        job.all_to_all_single(swapped, own)
        rows = [own.clone() for _ in range(size)]
        job.gather(own, rows if rank == 2 else None, dst=2)
        job.reduce(total := own.clone(), dst=3, op=job.ReduceOp.MIN)
        job.barrier()
        told = [float(own[0])]
        job.broadcast_object_list(told, src=size - 1)
        lengths = [*map(len, dist.all_gather_object([0] * int((hidden > 0).sum())))]
        received = whole[-WIDTH:] + dealt + swapped + rows[1] + total * (rank == 3)
        return hidden * (received + told[0] + lengths[1] / 16)


class ReadsItsRankWhenBuilt(nn.Module):
    def __init__(self):
        super().__init__()
        self.rank = dist.get_rank()

    def forward(self, hidden):
        return hidden * all_gather(level(hidden))[self.rank]


REPRODUCED = [
    *(InDict, InPlainTensor, InLargeTensor, InFrozenWeight, InBuffer, InReplacedBuffer, InArray),
    *(InHistory, OwnGenerator, Teacher, TeacherOfAHook, SetByAHook, HooksOnce, ViewOfAWeight),
    *(FreezesItsNorm, KeepsItsHardest),
]
IN_LOCKSTEP = [
    *(Synced, SyncedInCheckpoint, ShufflesIntoAQueue, Contrasts, TalksOnlyInBackward, GathersLate),
    *(StateAcrossMeetings, TeacherAcrossMeetings, KnowsItsRank, CallsEveryCollective),
]
REFUSED = {
    ReadsItsRankWhenBuilt: 'ReadsItsRankWhenBuilt asked for the number of devices or for its rank',
    ShrinksItsWeight: 'the forward pass changes',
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


class RunsOutOfMemory(Hook):
    """Simulated: on the last real rank, a second piece fails once in each iteration's backward."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        calls = itertools.count()

        def fail(*_):
            if next(calls) == 1:
                raise torch.cuda.OutOfMemoryError('simulated')

        if runner.rank == runner.world_size - 1 and runner.world_size < 4:
            self.handle = next(runner.model.parameters()).register_hook(fail)

    def after_train_iter(self, runner, **_):
        if hasattr(self, 'handle'):
            self.handle.remove()
