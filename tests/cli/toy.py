"""A training run that takes milliseconds, and a way to start real processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.model import BaseModel

ROOT = Path(__file__).resolve().parent.parent.parent

CONFIG = """\
model = dict(type='tests.cli.toy.Model')
train_dataloader = dict(
    batch_size=4,
    dataset=dict(type='tests.cli.toy.Points'),
    sampler=dict(type='DefaultSampler'),
    collate_fn=dict(type='default_collate'),
)
train_cfg = dict(by_epoch=True, max_epochs=1)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.1))
custom_hooks = [dict(type='tests.cli.toy.Witness')]
env_cfg = dict(dist_cfg=dict(backend='nccl'))
randomness = dict(seed=0)
"""


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.SyncBatchNorm(2))

    def forward(self, point, mode='loss'):
        return dict(loss=(self.layers(point) - point).square().mean())


class Points:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return dict(point=torch.tensor([index / 64, index % 3]))


class Witness(Hook):
    """Saves what each rank really trained with, for ``witnessed`` to read."""

    keeps_state_on_resume = False

    def __init__(self):
        self.batches, self.lrs = [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.batches.append(data_batch['point'].tolist())
        self.lrs.append(runner.optim_wrapper.get_lr()['lr'][0])

    def after_train(self, runner):
        weights = torch.cat([p.detach().flatten() for p in runner.model.parameters()]).tolist()
        seen = dict(batches=self.batches, lrs=self.lrs, weights=weights)
        torch.save(seen, Path(runner.work_dir) / f'rank{get_rank()}.pt')


def witnessed(work_dir, rank=0):
    return torch.load(Path(work_dir) / f'rank{rank}.pt')


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def run(*command, cwd=None, path=(ROOT,), **variables):
    """Run a command that must succeed, with ``path`` as its PYTHONPATH. Returns its output."""
    env = {**os.environ, 'PYTHONPATH': os.pathsep.join(map(str, path)), **variables}
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
