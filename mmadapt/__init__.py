"""Batch-size adaptation, OOM recovery and video caching for mmengine.

Importing this package registers its hooks and schedulers, and patches nothing.
"""

from mmadapt._batch.hook import AutoBatchSizeHook
from mmadapt._batch.plan.hook import StepPlanHook
from mmadapt._faults.hook import FaultToleranceHook
from mmadapt._loading.hook import FastPipelineHook
from mmadapt._recovery.hook import OOMRecoveryHook
from mmadapt._schedulers.warmup import WarmupCosineLR, WarmupExponentialLR
from mmadapt._video.hook import FrameCacheHook

__version__ = '0.2.0'

__all__ = [
    'AutoBatchSizeHook',
    'FastPipelineHook',
    'FaultToleranceHook',
    'FrameCacheHook',
    'OOMRecoveryHook',
    'StepPlanHook',
    'WarmupCosineLR',
    'WarmupExponentialLR',
]
