"""A small model whose memory the tests control, and a real Runner around it.

Failures from ``Faults`` are simulated: it raises torch's own error type at a chosen point.
"""

import gc
import logging
import random
import re
import resource
import uuid
import weakref
from pathlib import Path

import pytest
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch import nn

from mmadapt import OOMRecoveryHook
from mmadapt._memory.limit import trim_heap

DEVICES = []


class Samples(torch.utils.data.Dataset):
    metainfo = {}

    def __init__(self, length):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(length, 6, generator=generator)
        self.targets = torch.randn(length, 2, generator=generator)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        sample = BaseDataElement(
            metainfo=dict(index=index, img_path=f'images/{index}.jpg'),
            target=self.targets[index].clone(),
        )
        return dict(inputs=self.inputs[index].clone(), data_samples=sample)


class Faults:
    """Decides where memory runs out. ``when(phase, indices)`` says whether it does now."""

    def __init__(self, when=lambda phase, indices: False):
        self.when = when
        self.raised = []
        self.calls = []

    def outside(self):
        """For a model to hold. It stands for the device, which a retry must not wind back."""
        DEVICES.append(self)
        return weakref.proxy(self)

    def __deepcopy__(self, memo):
        return self.outside()

    def visit(self, phase, indices):
        self.calls.append((phase, indices))
        if self.when(phase, indices):
            self.raised.append((phase, indices))
            raise torch.cuda.OutOfMemoryError(f'simulated, in {phase}')

    def sizes(self, phase='forward'):
        return [len(indices) for seen, indices in self.calls if seen == phase]


def above(size, phase='forward'):
    return Faults(lambda seen, indices: seen == phase and len(indices) > size)


def at_random(seed, probability=0.12):
    generator = random.Random(seed)
    return Faults(lambda phase, indices: generator.random() < probability / 4 * len(indices) ** 0.7)


class Toy(BaseModel):
    def __init__(self, faults=None, norm=False, **kwargs):
        super().__init__(**kwargs)
        torch.manual_seed(0)
        self.faults = (faults or Faults()).outside()
        self.stem = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16) if norm else nn.Tanh())
        self.body = nn.Linear(16, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, inputs, data_samples, mode):
        inputs = torch.stack(inputs) if isinstance(inputs, (list, tuple)) else inputs
        indices = [sample.index for sample in data_samples]
        # In place, as YOLOX does with its boxes: a retry must not see this twice.
        targets = torch.stack([sample.target.mul_(2) for sample in data_samples])
        features = self.stem(inputs)
        if features.requires_grad:
            # By then the head and the body have their gradients, and the stem has not.
            features.register_hook(lambda _: self.faults.visit('backward', indices))
        outputs = self.head(self.body(features).tanh())
        self.faults.visit('forward' if mode == 'loss' else 'predict', indices)
        errors = (outputs.float() - targets).square().mean(1)
        if mode == 'loss':
            return dict(loss_fit=errors.mean(), spread=outputs.detach().abs().mean())
        predictions = [BaseDataElement(index=i, error=e.item()) for i, e in zip(indices, errors)]
        return [*predictions, BaseDataElement(loss=dict(loss_fit=errors.mean()))]


class Ballast(torch.autograd.Function):
    """The identity, with an allocation that lives as an activation or a gradient does."""

    @staticmethod
    def forward(ctx, x, allocate, phase):
        ctx.allocate, ctx.phase = allocate, phase
        ctx.save_for_backward(allocate(len(x), x.device) if phase == 'forward' else None)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.phase == 'forward':
            return gradient, None, None
        ballast = ctx.allocate(len(gradient), gradient.device).view(gradient.dtype)
        return ballast[: gradient.numel()].view_as(gradient).copy_(gradient), None, None


class Eat(nn.Module):
    def __init__(self, sample_bytes, phase, touch):
        super().__init__()
        self.sample_bytes, self.phase, self.touch = sample_bytes, phase, touch

    def allocate(self, count, device):
        make = torch.ones if self.touch else torch.empty
        return make(count * self.sample_bytes, dtype=torch.uint8, device=device)

    def forward(self, x):
        return Ballast.apply(x, self.allocate, self.phase)


def hungry(sample_bytes, phase, touch=False):
    """A ``Toy`` that really allocates so much per sample. Only touched memory is resident."""
    model = Toy()
    model.stem.append(Eat(sample_bytes, phase, touch))
    return model


def host_bytes(field):
    """A figure from /proc/self/status, such as VmRSS, without what malloc merely keeps."""
    trim_heap()
    return int(re.search(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[1]) * 1024


class Cut(Hook):
    """Leaves the process only ``spare_bytes`` more from an iteration on, through RLIMIT_DATA."""

    def __init__(self, iteration, spare_bytes):
        self.iteration, self.spare_bytes = iteration, spare_bytes
        self.original = resource.getrlimit(resource.RLIMIT_DATA)

    def before_train_iter(self, runner, **_):
        if runner.iter == self.iteration:
            gc.collect()
            limit = host_bytes('VmData') + self.spare_bytes
            resource.setrlimit(resource.RLIMIT_DATA, (limit, self.original[1]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        resource.setrlimit(resource.RLIMIT_DATA, self.original)


class Relapse(Hook):
    """Makes the hook forget what fits, so that each step fails first. Measures after each."""

    def __init__(self, measure):
        self.measure, self.readings = measure, []

    def after_train_iter(self, runner, **_):
        (recovery,) = (hook for hook in runner.hooks if isinstance(hook, OOMRecoveryHook))
        recovery._backoffs.clear()
        self.readings.append(self.measure())


class Errors(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += [(sample['index'], sample['error']) for sample in data_samples]

    def compute_metrics(self, results):
        indices, errors = zip(*results)
        return dict(error=sum(errors) / len(errors), in_order=indices == tuple(range(len(indices))))


class Trace(Hook):
    """Keeps what the loop saw at each iteration, and every line of the log."""

    def __init__(self):
        self.steps, self.lines = [], []

    def before_run(self, runner):
        handler = logging.Handler()
        handler.emit = lambda record: self.lines.append(record.getMessage())
        runner.logger.addHandler(handler)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        step = {key: float(value.detach()) for key, value in outputs.items()}
        step.update(iter=runner.iter, lr=runner.optim_wrapper.get_lr()['lr'][0])
        if norm := runner.message_hub.log_scalars.get('train/grad_norm'):
            step.update(grad_norm=norm.current(), clips=len(norm.data[0]))
        self.steps.append(step)

    def said(self, words):
        return [line for line in self.lines if words in line]


def loader(length=21, batch_size=7, collate='pseudo_collate', sampler='DefaultSampler', **options):
    return dict(
        dataset=Samples(length),
        batch_size=batch_size,
        sampler=dict(type=sampler, **options),
        collate_fn=dict(type=collate),
    )


def wrapper(**options):
    return dict(optimizer=dict(type='SGD', lr=0.05, momentum=0.9), **options)


def evaluation(loop):
    return {
        f'{loop}_dataloader': loader(shuffle=False),
        f'{loop}_cfg': {},
        f'{loop}_evaluator': dict(type=Errors),
    }


def make_runner(
    work_dir, model, *, recover=True, memory_limit=None, remedy='split', hooks=(), **options
):
    trace = Trace()
    recovery = [OOMRecoveryHook(memory_limit=memory_limit, remedy=remedy)] if recover else []
    settings = dict(
        train_dataloader=loader(),
        train_cfg=dict(by_epoch=True, max_epochs=4),
        optim_wrapper=wrapper(),
        param_scheduler=[dict(type='ExponentialLR', gamma=0.95, by_epoch=False)],
        default_hooks=dict(checkpoint=None, logger=None),
        randomness=dict(seed=0),
    )
    runner = QuietRunner(
        model,
        str(work_dir),
        custom_hooks=[*recovery, *hooks, trace],
        experiment_name=uuid.uuid4().hex,
        **{**settings, **options},
    )
    runner.trace = trace
    return runner


class QuietRunner(Runner):
    def _log_env(self, env_cfg):
        """Skip the survey of the machine, which takes longer than these runs."""


def train(work_dir, model, **options):
    runner = make_runner(work_dir, model, **options)
    runner.train()
    return runner


def largest_difference(runner, other):
    ours, theirs = runner.model.state_dict().values(), other.model.state_dict().values()
    return max(float((a - b).abs().max()) for a, b in zip(ours, theirs))


def assert_same_run(disturbed, reference, tolerance=1e-5):
    assert largest_difference(disturbed, reference) < tolerance
    assert len(disturbed.trace.steps) == len(reference.trace.steps)
    for actual, expected in zip(disturbed.trace.steps, reference.trace.steps):
        assert actual == pytest.approx(expected, abs=tolerance)
