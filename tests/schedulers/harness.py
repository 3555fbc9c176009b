"""Reference formulas in exact arithmetic, and small runs that record their LR."""

import math
import uuid
from fractions import Fraction

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import Runner

COSINE = 'mmadapt.WarmupCosineLR'
EXPONENTIAL = 'mmadapt.WarmupExponentialLR'
BASE_LR = 0.1

# Each maps the position in the run, in epochs and as a Fraction, to a share of the base LR.
RECIPES = {
    'exponential': (
        dict(type=EXPONENTIAL, step_size=2.4, convert_to_iter_based=True),
        lambda e: e / 5 if e < 5 else 0.97 ** ((e - 5) // Fraction(12, 5)),
    ),
    'cosine_over_120': (
        dict(type=COSINE, T_max=120, convert_to_iter_based=True),
        lambda e: e / 5 if e < 5 else half_cosine((e - 5) / 120),
    ),
    'cosine_per_epoch': (
        dict(type=COSINE, warmup=0),
        lambda e: half_cosine(math.floor(e) / 120),
    ),
}


def half_cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


def build(cfgs, end, lr=1.0):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    defaults = dict(optimizer=optimizer, end=end)
    schedulers = [PARAM_SCHEDULERS.build(dict(cfg), default_args=defaults) for cfg in cfgs]
    optimizer.step()
    return optimizer, schedulers


def advance(optimizer, schedulers, steps):
    lrs = []
    for _ in range(steps):
        lrs.append(float(optimizer.param_groups[0]['lr']))
        for scheduler in schedulers:
            scheduler.step()
    return lrs


def trace(cfgs, steps):
    return advance(*build(cfgs, steps), steps)


class Numbers(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return dict(x=torch.tensor([index / self.size]))


class TwoLayers(BaseModel):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(1, 2), torch.nn.Linear(2, 1)

    def forward(self, x, mode='loss'):
        return dict(loss=self.head(self.body(x)).abs().mean())


class TwoOptimizerModel(TwoLayers):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            loss = self(**self.data_preprocessor(data))['loss']
            wrapper.update_params(loss)
        return dict(loss=loss)


class OneOptimizerPerLayer:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self.lrs = {name: cfg['optimizer']['lr'] for name, cfg in optim_wrapper_cfg.items()}

    def __call__(self, model):
        return OptimWrapperDict(
            **{
                name: OptimWrapper(torch.optim.SGD(getattr(model, name).parameters(), lr=lr))
                for name, lr in self.lrs.items()
            }
        )


class RecordLR(Hook):
    keeps_state_on_resume = False

    def __init__(self):
        self.rows = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.rows.append({key: list(lrs) for key, lrs in runner.optim_wrapper.get_lr().items()})

    def lrs(self, key='lr', group=0):
        return [float(row[key][group]) for row in self.rows]


def config(work_dir, param_scheduler, *, samples=20, batch_size=4, **overrides):
    settings = dict(
        work_dir=str(work_dir),
        default_scope='mmengine',
        model=dict(type=f'{__name__}.TwoLayers'),
        train_dataloader=dict(
            dataset=dict(type=f'{__name__}.Numbers', size=samples),
            sampler=dict(type='DefaultSampler', shuffle=False),
            collate_fn=dict(type='default_collate'),
            batch_size=batch_size,
        ),
        train_cfg=dict(by_epoch=True, max_epochs=8),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=BASE_LR)),
        param_scheduler=param_scheduler,
        default_hooks=dict(checkpoint=None, logger=None),
        randomness=dict(seed=0),
        log_level='WARNING',
    )
    cfg = Config({**settings, **overrides})
    if 'max_iters' in cfg.train_cfg:
        # With any other sampler, the loop sleeps for two seconds after each pass over the data.
        cfg.train_dataloader.sampler.type = 'InfiniteSampler'
    return cfg


def train(cfg):
    # Runners that start within one second would otherwise share a message hub.
    cfg.experiment_name = uuid.uuid4().hex
    runner = Runner.from_cfg(cfg)
    record = RecordLR()
    runner.register_hook(record)
    runner.train()
    record.runner = runner
    return record
