"""Small real models, data sets and configs that need only torch and mmengine."""

import json
import uuid
from pathlib import Path

import torch
from mmengine import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.nn import functional

from mmadapt._engine.loader import stop_train_workers
from mmadapt._step.virtual_ranks.collate import CollatedPieces

HERE = __name__
MIB = 2**20


class Images:
    """Seeded images, with noise from the global generator as augmentation."""

    metainfo = {}

    def __init__(self, length=64, side=4):
        self.length, self.side = length, side

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = torch.full((3, self.side, self.side), (index % 7) / 7)
        return dict(inputs=image + torch.rand(3, 1, self.side), labels=index % 4)


class Net(BaseModel):
    """Has BatchNorm, dropout, and state outside its state_dict."""

    def __init__(self, width=4, depth=1, pooled_norm=False):
        super().__init__()
        blocks = [
            layer
            for block in range(depth)
            for layer in (
                nn.Conv2d(width if block else 3, width, 3, padding=1),
                nn.BatchNorm2d(width),
                nn.ReLU(),
            )
        ]
        self.body = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.norm = nn.BatchNorm1d(width) if pooled_norm else nn.Identity()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 4))
        self.calls = 0

    def forward(self, inputs, labels, mode='tensor'):
        SimulatedDevice.allocate(len(inputs), training=mode == 'loss')
        self.calls += 1
        logits = self.head(self.norm(self.body(inputs))) * (1 + 0.01 * (self.calls % 5))
        if mode == 'loss':
            return dict(loss=functional.cross_entropy(logits, labels))
        return [dict(score=float(row[0])) for row in logits.cpu()]


class Score(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += [sample['score'] for sample in data_samples]

    def compute_metrics(self, results):
        return dict(score=sum(results))


class Trace(Hook):
    """Records what each iteration of the real run was given."""

    priority = 'LOWEST'

    def __init__(self):
        self.sizes, self.lrs, self.validations, self.saves = [], [], [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        first = data_batch[0] if isinstance(data_batch, tuple) else data_batch
        if isinstance(first, CollatedPieces):
            self.sizes.append([count for count, _ in first])
        else:
            self.sizes.append(len(first.get('data_samples') or first['inputs']))
        self.lrs.append(runner.optim_wrapper.get_lr())

    def after_val_epoch(self, runner, metrics=None):
        self.validations.append((runner.iter, metrics))

    def before_save_checkpoint(self, runner, checkpoint):
        self.saves.append(checkpoint['meta']['iter'])


class SimulatedDevice:
    """A simulated meter: memory is a function of the batch size that ``Net`` last saw."""

    description = 'simulated memory'
    current = None

    def __init__(self, curve=lambda size: (100 + 10 * size) * MIB, capacity=1000 * MIB):
        self.curve, self.capacity = curve, capacity
        self.validation_bytes = self.peak = curve(0)

    @classmethod
    def allocate(cls, size, training):
        if (device := cls.current) is not None:
            need = device.curve(size) if training else device.validation_bytes
            if need > device.capacity:
                raise torch.cuda.OutOfMemoryError('CUDA out of memory (simulated)')
            device.peak = max(device.peak, need)

    def available_bytes(self):
        return self.capacity

    def reset_peak(self):
        self.peak = self.curve(0)

    def peak_bytes(self):
        return int(self.peak)

    def release(self):
        pass

    def synchronize(self):
        pass


def loader(batch_size, length=64, sampler='DefaultSampler', **options):
    return dict(
        batch_size=batch_size,
        dataset=dict(type=f'{HERE}.Images', length=length),
        sampler=dict(type=sampler, shuffle=True),
        collate_fn=dict(type='default_collate'),
        **options,
    )


def epoch_recipe(**overrides):
    recipe = dict(
        model=dict(type=f'{HERE}.Net'),
        train_dataloader=loader(4),
        train_cfg=dict(by_epoch=True, max_epochs=3),
        val_dataloader=loader(8, length=8),
        val_cfg=dict(),
        val_evaluator=dict(type=f'{HERE}.Score'),
        optim_wrapper=dict(
            optimizer=dict(type='SGD', lr=0.03, momentum=0.9),
            paramwise_cfg=dict(bias_lr_mult=0.7),
            clip_grad=dict(max_norm=1.0),
        ),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=24),
            dict(type='CosineAnnealingLR', eta_min=0.001, convert_to_iter_based=True),
        ],
        custom_hooks=[dict(type='EMAHook', momentum=0.05)],
        randomness=dict(seed=3),
    )
    return Config({**recipe, **overrides})


def iteration_recipe(**overrides):
    recipe = dict(
        train_dataloader=loader(4, sampler='InfiniteSampler'),
        train_cfg=dict(by_epoch=False, max_iters=48, val_interval=16),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=24),
            dict(type='PolyLR', eta_min=0.001, by_epoch=False, begin=24),
        ],
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=16)),
        log_processor=dict(by_epoch=False),
    )
    return epoch_recipe(**{**recipe, **overrides})


def with_hook(cfg, **options):
    cfg = Config(cfg.to_dict())
    hook = dict(type='mmadapt.AutoBatchSizeHook', **options)
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), hook]
    return cfg


class Run:
    """A finished training run."""

    def __init__(self, cfg, work_dir, **settings):
        # Runners that start in the same second under one name would share a logger and a hub.
        settings['experiment_name'] = uuid.uuid4().hex
        cfg = Config(
            {**cfg.to_dict(), 'work_dir': str(work_dir), **settings}, format_python_code=False
        )
        self.folder = Path(work_dir)
        self.runner = Runner.from_cfg(cfg)
        self.trace = Trace()
        self.runner.register_hook(self.trace)
        self.runner.train()
        # Left to the garbage collector, each worker takes five seconds to stop.
        stop_train_workers(self.runner)
        self.runner.train_dataloader._iterator = None

    @property
    def record(self):
        return json.loads((self.folder / 'auto_batch_size.json').read_text())

    @property
    def log(self):
        return next(Path(self.runner.log_dir).glob('*.log')).read_text()

    @property
    def adapted_config(self):
        return Config.fromfile(self.folder / 'adapted_config.py')

    def weights(self):
        models = [self.runner.model, *(getattr(h, 'ema_model', None) for h in self.runner.hooks)]
        return [model.state_dict() for model in models if model is not None]


def assert_same_run(first, second):
    assert vars(first.trace) == vars(second.trace)
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)
