"""How each setting of a recipe follows the batch size and the length of the run.

A new scheduler or hook is one new row.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Kind(Enum):
    """What a setting means, which decides how it changes when the batch grows by k."""

    LR = auto()  # an absolute learning rate: x f
    COUNT = auto()  # a number of iterations: / k
    INTERVAL = auto()  # the same, rounded so that the run has as many of the events as before
    INTERVAL_CHANGES = auto()  # (iteration, new interval) pairs
    SPAN = auto()  # iterations from the scheduler's begin
    WARMUP = auto()  # the same, and shorter than the scheduler
    SPAN_AFTER_WARMUP = auto()
    MILESTONES = auto()  # a list of spans
    PERIODS = auto()  # a list of lengths that follow one another
    DECAY = auto()  # a factor applied at every iteration: ** k
    STEP_DECAY = auto()  # a factor applied every step_size iterations
    EMA_MOMENTUM = auto()  # 1 - (1 - m) ** k
    PER_BATCH = auto()  # a count within one forward pass: follows its samples, and not k
    LOADER_BATCH = auto()  # the loader's size, from which a class works out the global batch
    UNCHANGED = auto()
    # These stay when the batch changes, and follow only the length of the run.
    EPOCHS = auto()  # an epoch within the run, or a number of them at one of its ends
    ALL_EPOCHS = auto()  # the length of the run, written a second time
    BY_EPOCH = auto()  # what to do in each of some epochs


IN_EPOCHS = (Kind.EPOCHS, Kind.ALL_EPOCHS, Kind.BY_EPOCH)

# What batch_size_rules and rules= may say of a setting.
WORDS: Mapping[str, Kind] = {
    'iterations': Kind.COUNT,
    'epochs': Kind.EPOCHS,
    'lr': Kind.LR,
    'ema_momentum': Kind.EMA_MOMENTUM,
    'decay': Kind.DECAY,
    'per_batch': Kind.PER_BATCH,
    'unchanged': Kind.UNCHANGED,
}
# tools/audit_settings.py finds every argument of such a name in these packages.
AUDITED_PACKAGES = (
    'mmengine',
    'mmcv',
    'mmpretrain',
    'mmdet',
    'mmseg',
    'mmaction',
    'mmpose',
    'mmyolo',
)
LOOKS_BATCH_DEPENDENT = re.compile(
    r'(^|_)(iters?|iterations?|steps?|interval|warmup|lrs?|momentum|decay|batch_size|queue|kept)'
    r'($|_)'
)


@dataclass(frozen=True)
class Field:
    """One argument of a scheduler, loop, hook or model.

    Attributes:
        default: The class's own default, which must be rescaled too when a config omits it.
        attribute: Where a built object keeps the value, if not under the argument's name.
        only_if: An argument that must be false for this one to count iterations.
        declared: Whether it is not in the table, so that nobody has checked how it is kept.
    """

    kind: Kind
    default: object = None
    attribute: str | None = None
    only_if: str | None = None
    declared: bool = False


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
_EPOCHS = Field(Kind.EPOCHS)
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
    (
        'type',
        '_scope_',
        'by_epoch',
        'max_epochs',
        'other_loaders',
        'fast_forward_on_resume',
        *ITERATION_LOOP.fields,
    )
)

# They count samples, or only observe the run.
_HOOKS_WITHOUT_SETTINGS = """
    AutoBatchSizeHook BadCaseAnalysisHook CheckInvalidLossHook ClassNumCheckHook
    DetVisualizationHook DistSamplerSeedHook EarlyStoppingHook EmptyCacheHook FrameCacheHook
    GroundingVisualizationHook IterTimerHook LoggerHook MemoryProfilerHook NaiveVisualizationHook
    NPUProfilerHook NumClassCheckHook OOMRecoveryHook ParamSchedulerHook PoseVisualizationHook
    PrepareProtoBeforeValLoopHook PrepareTTAHook ProfilerHook RuntimeInfoHook SegVisualizationHook
    SetAdaptiveMarginsHook SetEpochInfoHook StepPlanHook SwitchToDeployHook SyncBuffersHook
    SyncNormHook TrackVisualizationHook TrainAugmentDetVisualizationHook VisualizationHook
"""
HOOKS: Mapping[str, Row] = {
    **dict.fromkeys(_HOOKS_WITHOUT_SETTINGS.split(), Row()),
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
            'begin_epoch': _EPOCHS,
            'momentum': Field(Kind.EMA_MOMENTUM, default=0.0002, attribute='ema_model.momentum'),
            'end_momentum': Field(Kind.EMA_MOMENTUM, attribute='ema_model.end_momentum'),
            'gamma': Field(Kind.COUNT, attribute='ema_model.gamma'),
        }
    ),
    'FastStopTrainingHook': Row({'stop_iter_or_epoch': Field(Kind.UNCHANGED)}),
    'MeanTeacherHook': Row({'momentum': Field(Kind.EMA_MOMENTUM, default=0.001)}),
    'PipelineSwitchHook': Row({'switch_epoch': _EPOCHS}),
    'PPYOLOEParamSchedulerHook': Row(
        {
            'warmup_min_iter': Field(Kind.COUNT, 1000),
            'warmup_epochs': Field(Kind.EPOCHS, 5),
            'total_epochs': Field(Kind.ALL_EPOCHS, 360),
        }
    ),
    'PreciseBNHook': Row({'interval': Field(Kind.INTERVAL, default=1)}, iteration_loop_only=True),
    'RTMOModeSwitchHook': Row({'epoch_attributes': Field(Kind.BY_EPOCH)}),
    'SimSiamHook': Row({'lr': _LR}),
    'StopDistillHook': Row({'stop_epoch': _EPOCHS}),
    'SwAVHook': Row({'frozen_layers_cfg': _COUNT, 'epoch_queue_starts': Field(Kind.EPOCHS, 15)}),
    'SwitchRecipeHook': Row({'schedule': Field(Kind.BY_EPOCH)}),
    'WarmupParamHook': Row({'warmup_epochs': _EPOCHS}),
    'YOLOv5ParamSchedulerHook': Row(
        {
            'warmup_mim_iter': Field(Kind.COUNT, 1000),
            'warmup_bias_lr': Field(Kind.LR, 0.1),
            'warmup_epochs': Field(Kind.EPOCHS, 3),
            'max_epochs': Field(Kind.ALL_EPOCHS, 300),
        }
    ),
    'YOLOXModeSwitchHook': Row({'num_last_epochs': Field(Kind.EPOCHS, 15)}),
    'YOLOXPoseModeSwitchHook': Row({'num_last_epochs': Field(Kind.EPOCHS, 20)}),
}
# EMAHook hands its other arguments to the class that ema_type names, whose defaults differ.
EMA_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    'CosineEMA': {'momentum': 0.004},
    'ExpMomentumEMA': {'gamma': 2000},
    'MomentumAnnealingEMA': {'gamma': 100},
    'StochasticWeightAverage': {'momentum': None},
}

# Their settings are anywhere under the optim_wrapper that names them. Every lr is rescaled anyway.
CONSTRUCTORS: Mapping[str, Row] = {
    'DefaultOptimWrapperConstructor': Row(),
    'ForceDefaultOptimWrapperConstructor': Row(),
    'LayerDecayOptimizerConstructor': Row(),
    'LayerDecayOptimWrapperConstructor': Row(),
    'LearningRateDecayOptimizerConstructor': Row(),
    'LearningRateDecayOptimWrapperConstructor': Row(),
    'SwinOptimWrapperConstructor': Row(),
    'TSMOptimWrapperConstructor': Row(),
    'YOLOv5OptimizerConstructor': Row({'batch_size_per_gpu': Field(Kind.LOADER_BATCH)}),
    'YOLOv7OptimWrapperConstructor': Row({'batch_size_per_gpu': Field(Kind.LOADER_BATCH)}),
}

_DYNAMIC_RCNN = Row(
    {
        'update_iter_interval': Field(
            Kind.COUNT, attribute='train_cfg.dynamic_rcnn.update_iter_interval'
        )
    }
)
# Dicts in a model's config that have no type, by their key.
MODEL_SECTIONS: Mapping[str, Row] = {
    'dynamic_rcnn': _DYNAMIC_RCNN,
    'train_cfg': Row({'initial_epoch': _EPOCHS, 'max_epochs': Field(Kind.ALL_EPOCHS)}),
}
MODELS: Mapping[str, Row] = {
    'BlipRetrieval': Row({'momentum': Field(Kind.DECAY, 0.995)}),
    'BoxInstMaskHead': Row({'warmup_iters': Field(Kind.COUNT, default=10000)}),
    'BYOL': Row({'base_momentum': Field(Kind.EMA_MOMENTUM, 0.004, 'target_net.momentum')}),
    'CAE': Row({'base_momentum': Field(Kind.DECAY, attribute='momentum')}),
    'DenseCL': Row({'momentum': Field(Kind.EMA_MOMENTUM, 0.001, 'encoder_k.momentum')}),
    'DropBlock': Row({'warmup_iters': Field(Kind.COUNT, 2000)}),
    'DynamicRoIHead': _DYNAMIC_RCNN,
    'EMAHead': Row({'momentum': Field(Kind.EMA_MOMENTUM, 0.1, 'ema_module.momentum')}),
    'GHMC': Row({'momentum': Field(Kind.DECAY)}),
    'GHMR': Row({'momentum': Field(Kind.DECAY)}),
    'MoCo': Row({'momentum': Field(Kind.EMA_MOMENTUM, 0.001, 'encoder_k.momentum')}),
    'MoCoV3': Row({'base_momentum': Field(Kind.EMA_MOMENTUM, 0.01, 'momentum_encoder.momentum')}),
    'OhemCrossEntropy': Row({'min_kept': Field(Kind.PER_BATCH, 100000)}),
    'SemiSupervisionLoss': Row({'warmup_iterations': _COUNT}),
    'VQKD': Row({'decay': Field(Kind.DECAY, 0.99, 'quantize.decay')}),
}
