"""Hooks that watch a run on CUDA, or take its memory."""

import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook

from tests.softgpu import card


class Watcher(Hook):
    batch_size_rules = {}
    keeps_state_on_resume = False


class Synchronizations(Watcher):
    """How often each iteration makes the host wait for the software device, in all its hooks."""

    priority = 'HIGHEST'

    def __init__(self):
        self.readings = []

    def before_train_iter(self, runner, **_):
        self.readings.append(card.state.synchronizations)

    @property
    def per_step(self):
        return [after - before for before, after in zip(self.readings, self.readings[1:])]


class Neighbour(Watcher):
    """Measures the second step, and then leaves one rank only a share of what it took."""

    def __init__(self, share, rank=0):
        self.share, self.rank, self.taken = share, rank, None

    def before_train_iter(self, runner, **_):
        if runner.iter == 1:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self.resting = torch.cuda.memory_reserved()
        elif runner.iter == 2 and get_rank() == self.rank:
            spare = self.share * (torch.cuda.max_memory_allocated() - self.resting)
            torch.cuda.empty_cache()
            size = int(torch.cuda.mem_get_info()[0] - spare)
            self.taken = torch.empty(size, dtype=torch.uint8, device='cuda')

    def after_train(self, runner):
        self.taken = None
        torch.cuda.empty_cache()


def hook_of(run, kind):
    return next(hook for hook in run.runner.hooks if isinstance(hook, kind))
