"""Real Runners in forked processes, which a test may signal, kill and limit."""

import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
import uuid
from contextlib import suppress
from pathlib import Path

import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import mmengine.hooks.runtime_info_hook
import mmengine.runner.runner
import torch
from mmengine.dist import get_rank
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch import nn

import mmadapt.compat  # noqa: F401

# The first optimizer imports for seconds, as matplotlib does. No fork should have to.
torch.optim.SGD([torch.zeros(1)], lr=1)
PATIENCE_SECONDS = 120
HOOK = dict(type='mmadapt.FaultToleranceHook')


class Samples(torch.utils.data.Dataset):
    """``on_read(index)`` runs in whichever process reads, and may return a factor."""

    metainfo = {}

    def __init__(self, length=24, on_read=None):
        self.values = torch.randn(length, 8, generator=torch.Generator().manual_seed(0))
        self.on_read = on_read

    def __len__(self):
        return len(self.values)

    def get_data_info(self, index):
        return dict(img_path=f'images/{index}.jpg')

    def __getitem__(self, index):
        factor = (self.on_read and self.on_read(index)) or 1
        sample = BaseDataElement(metainfo=self.get_data_info(index))
        return dict(inputs=self.values[index] * factor, data_samples=sample)


class Net(BaseModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2)
        )

    def forward(self, inputs, data_samples, mode):
        inputs = torch.stack(list(inputs))
        errors = (self.layers(inputs[:, :6]) - inputs[:, 6:]).square().mean(1)
        if mode == 'loss':
            return dict(loss_fit=errors.mean())
        return [BaseDataElement(error=error.item()) for error in errors]


class Error(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += [sample['error'] for sample in data_samples]

    def compute_metrics(self, results):
        return dict(error=sum(results) / len(results))


class At(Hook):
    """Calls ``action(runner)`` on one rank, when ``event`` first comes at ``iteration``."""

    keeps_state_on_resume = False

    def __init__(self, iteration, action, event='before_train_iter', rank=0):
        def call(runner, **_):
            if runner.iter == iteration and get_rank() == rank and not done:
                done.append(True)
                action(runner)

        done = []
        setattr(self, event, call)


def send(number, group=False):
    """Each rank leads a process group of its own, which holds only it and its workers."""
    return lambda *_: (os.killpg if group else os.kill)(os.getpid(), number)


def once(folder, action, index, skip=0):
    """An ``on_read`` that acts at one read of a sample, in whichever process and start."""

    def on_read(seen):
        if seen == index:
            with open(folder / f'reads_of_{index}', 'ab') as file:
                file.write(b'.')
                is_time = file.tell() == skip + 1
            return action() if is_time else None
        return None

    return on_read


def loader(dataset=None, sampler='DefaultSampler', shuffle=True, **options):
    return dict(
        dataset=dataset or Samples(),
        batch_size=4,
        sampler=dict(type=sampler, shuffle=shuffle),
        collate_fn=dict(type='pseudo_collate'),
        **options,
    )


def by_iteration(dataset=None, **options):
    return dict(
        train_dataloader=loader(dataset, 'InfiniteSampler', **options),
        train_cfg=dict(by_epoch=False, max_iters=18, val_interval=6),
        checkpoint=dict(by_epoch=False, interval=6),
    )


def make_runner(folder, hooks=(), checkpoint=(), accumulation=1, model=Net, **options):
    """Three epochs of 6 iterations on one rank, with dropout, BatchNorm, an EMA and validation."""
    settings = dict(
        train_dataloader=loader(),
        train_cfg=dict(by_epoch=True, max_epochs=3),
        val_dataloader=loader(shuffle=False),
        val_cfg={},
        val_evaluator=dict(type=Error),
        optim_wrapper=dict(
            optimizer=dict(type='SGD', lr=0.05, momentum=0.9), accumulative_counts=accumulation
        ),
        param_scheduler=[dict(type='ExponentialLR', gamma=0.95, by_epoch=False)],
        default_hooks=dict(
            checkpoint={'type': 'CheckpointHook', 'interval': 1, **dict(checkpoint)}, logger=None
        ),
        custom_hooks=[dict(type='EMAHook', momentum=0.1), *hooks],
        randomness=dict(seed=0, diff_rank_seed=False),
        resume=True,
        experiment_name=uuid.uuid4().hex,
    )
    return Runner(model(), str(folder), **{**settings, **options})


class _Steps(Hook):
    def __init__(self, path):
        self.path = path

    def after_train_iter(self, runner, **_):
        if get_rank() == 0:
            with self.path.open('a') as file:
                print(runner.iter, file=file)


class Job:
    """One start of a run. Another ``Job`` in the same folder resumes it."""

    def __init__(self, folder, *hooks, ranks=1, build=make_runner, **options):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._stem = self.folder / uuid.uuid4().hex
        with socket.socket() as free:
            free.bind(('127.0.0.1', 0))
            port = free.getsockname()[1]
        fork = multiprocessing.get_context('fork')
        arguments = ranks, port, build, dict(options, hooks=hooks)
        processes = [fork.Process(target=self._rank, args=(r, *arguments)) for r in range(ranks)]
        for process in processes:
            process.start()
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while any(process.is_alive() for process in processes):
                assert time.monotonic() < deadline, f'The run hangs:\n{self.log}'
                time.sleep(0.01)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # orphaned workers too
        self.codes = [process.exitcode for process in processes]

    def _rank(self, rank, ranks, port, build, options):
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        sys.stdout = sys.stderr = open(f'{self._stem}.out', 'a', buffering=1)  # noqa: SIM115
        mmengine.runner.runner.collect_env = dict
        mmengine.runner.runner.get_git_hash = mmengine.hooks.runtime_info_hook.get_git_hash = str
        if ranks > 1:
            os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), RANK=str(rank))
            os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            options['launcher'] = 'pytorch'
        try:
            runner = build(self.folder, **options)
            runner.register_hook(_Steps(Path(f'{self._stem}.steps')))
            runner.train()
        except Exception:
            traceback.print_exc()
            sys.exit(1)
        averages = [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]
        if rank == 0:
            modules = [runner.model, *averages]
            torch.save([module.state_dict() for module in modules], f'{self._stem}.end')

    @property
    def log(self):
        return Path(f'{self._stem}.out').read_text()

    @property
    def steps(self):
        path = Path(f'{self._stem}.steps')
        return list(map(int, path.read_text().split())) if path.exists() else []

    @property
    def weights(self):
        assert not any(self.codes), self.log
        return torch.load(f'{self._stem}.end')

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob('*.pth'))


def assert_same_weights(job, other):
    torch.testing.assert_close(job.weights, other.weights, rtol=0, atol=0)
