"""How each setting of a recipe follows the batch size. A new scheduler or hook is one new row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Kind(Enum):
    """What a setting means, which decides how it changes when the batch grows by k."""

    LR = auto()  # an absolute learning rate: x f
    COUNT = auto()  # a number of iterations: / k
    INTERVAL = auto()  # the same, rounded so that the run has as many of the events as before
    COUNTS_BY_NAME = auto()  # a dict of numbers of iterations
    INTERVAL_CHANGES = auto()  # (iteration, new interval) pairs
    SPAN = auto()  # iterations from the scheduler's begin
    WARMUP = auto()  # the same, and shorter than the scheduler
    SPAN_AFTER_WARMUP = auto()
    MILESTONES = auto()  # a list of spans
    PERIODS = auto()  # a list of lengths that follow one another
    DECAY = auto()  # a factor applied at every iteration: ** k
    STEP_DECAY = auto()  # a factor applied every step_size iterations
    EMA_MOMENTUM = auto()  # 1 - (1 - m) ** k


@dataclass(frozen=True)
class Field:
    """One argument of a scheduler, loop, hook or model.

    Attributes:
        default: The class's own default, which must be rescaled too when a config omits it.
        attribute: Where a built object keeps the value, if not under the argument's name.
        only_if: An argument that must be false for this one to count iterations.
    """

    kind: Kind
    default: object = None
    attribute: str | None = None
    only_if: str | None = None


@dataclass(frozen=True)
class Row:
    """The arguments of one class that depend on the batch size.

    Attributes:
        shortest: The fewest steps in which a scheduler works. In a single step, ``LinearLR`` and
            ``ConstantLR`` apply their factor and never take it back.
        iteration_loop_only: The lengths count epochs in an epoch-based loop.
    """

    fields: Mapping[str, Field] = field(default_factory=dict)
    shortest: int = 1
    iteration_loop_only: bool = False


_LR, _COUNT, _SPAN = Field(Kind.LR), Field(Kind.COUNT), Field(Kind.SPAN)
_WARMUP = Field(Kind.WARMUP, default=5)

# By class name, less one of SCHEDULER_SUFFIXES. begin and end are rescaled for every scheduler.
SCHEDULER_SUFFIXES = ('ParamScheduler', 'LR', 'Momentum', 'WeightDecay')
SCHEDULERS: Mapping[str, Row] = {
    'Constant': Row(shortest=2),
    'CosineAnnealing': Row({'T_max': _SPAN, 'eta_min': _LR}),
    'CosineRestart': Row({'periods': Field(Kind.PERIODS), 'eta_min': _LR}),
    'Exponential': Row({'gamma': Field(Kind.DECAY)}),
    'Linear': Row(shortest=2),
    'MultiStep': Row({'milestones': Field(Kind.MILESTONES)}),
    'OneCycle': Row({'total_steps': _SPAN, 'eta_max': _LR}),
    'Poly': Row({'eta_min': _LR}),
    'PolyLRRatio': Row({'eta_min': _LR}),
    'QuadraticWarmup': Row(),
    'ReduceOnPlateau': Row({'min_value': _LR}),
    'Step': Row({'step_size': _COUNT, 'gamma': Field(Kind.STEP_DECAY, default=0.1)}),
    'WarmupCosine': Row({'warmup': _WARMUP, 'T_max': Field(Kind.SPAN_AFTER_WARMUP)}),
    'WarmupExponential': Row(
        {'warmup': _WARMUP, 'step_size': _COUNT, 'gamma': Field(Kind.STEP_DECAY, default=0.97)}
    ),
}

ITERATION_LOOP = Row(
    {
        'max_iters': _COUNT,
        'val_begin': _COUNT,
        'val_interval': Field(Kind.INTERVAL, default=1000),
        'dynamic_intervals': Field(Kind.INTERVAL_CHANGES),
    }
)
# Any other argument of a loop could hold a length or a loader that would go stale.
LOOP_ARGUMENTS = frozenset(
    ('type', '_scope_', 'by_epoch', 'max_epochs', 'other_loaders', *ITERATION_LOOP.fields)
)

HOOKS: Mapping[str, Row] = {
    'CheckpointHook': Row(
        {
            'interval': Field(Kind.INTERVAL, only_if='by_epoch'),
            'save_begin': Field(Kind.COUNT, only_if='by_epoch'),
        }
    ),
    'DenseCLHook': Row({'start_iters': Field(Kind.COUNT, default=1000)}),
    'EMAHook': Row(
        {
            'begin_iter': _COUNT,
            'momentum': Field(Kind.EMA_MOMENTUM, default=0.0002, attribute='ema_model.momentum'),
            'gamma': Field(Kind.COUNT, attribute='ema_model.gamma'),
        }
    ),
    'MeanTeacherHook': Row({'momentum': Field(Kind.EMA_MOMENTUM, default=0.001)}),
    'PreciseBNHook': Row({'interval': Field(Kind.INTERVAL, default=1)}, iteration_loop_only=True),
    'SimSiamHook': Row({'lr': _LR}),
    'SwAVHook': Row({'frozen_layers_cfg': Field(Kind.COUNTS_BY_NAME)}),
}
# EMAHook hands its other arguments to the class that ema_type names, whose defaults differ.
EMA_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    'CosineEMA': {'momentum': 0.004},
    'ExpMomentumEMA': {'gamma': 2000},
    'MomentumAnnealingEMA': {'gamma': 100},
    'StochasticWeightAverage': {'momentum': None},
}

MODELS: Mapping[str, Row] = {
    'BoxInstMaskHead': Row({'warmup_iters': Field(Kind.COUNT, default=10000)}),
    'BYOL': Row({'base_momentum': Field(Kind.EMA_MOMENTUM, 0.004, 'target_net.momentum')}),
    'DenseCL': Row({'momentum': Field(Kind.EMA_MOMENTUM, 0.001, 'encoder_k.momentum')}),
    'MoCo': Row({'momentum': Field(Kind.EMA_MOMENTUM, 0.001, 'encoder_k.momentum')}),
    'MoCoV3': Row({'base_momentum': Field(Kind.EMA_MOMENTUM, 0.01, 'momentum_encoder.momentum')}),
}
