"""Find the settings in the toolboxes' sources that may depend on the batch size.

It reads the installed ones and imports none. It finds every hook, scheduler and optimizer
constructor, every argument or ``train_cfg`` key that is named like a count, an LR or a momentum,
and every class that reads the iteration from the message hub. Each must be in mmadapt's table or in
HARMLESS.

Usage: python tools/audit_settings.py
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from mmadapt._core.rulebook import table_row
from mmadapt._core.rules import AUDITED_PACKAGES, LOOKS_BATCH_DEPENDENT
from mmadapt._engine.packages import package_folder

# The folders with what a training config can build. Transforms see one sample at a time.
FOLDERS = ('models', 'model', 'cnn', 'ops', 'structures', 'engine', 'hooks', 'optim', 'testing')
ROLES = {
    'HOOKS': 'hook',
    'PARAM_SCHEDULERS': 'scheduler',
    'OPTIM_WRAPPER_CONSTRUCTORS': 'constructor',
}
READS_ITERATION = '<iter>'

HARMLESS = {
    'it only observes the run': """
        BadCaseAnalysisHook.interval PoseVisualizationHook.interval
        TrainAugmentDetVisualizationHook.interval
        CheckInvalidLossHook.interval DetVisualizationHook.interval EmptyCacheHook.after_iter
        LoggerHook.interval LoggerHook.interval_exp_name MemoryProfilerHook.interval
        NaiveVisualizationHook.interval SegVisualizationHook.interval
        TrackVisualizationHook.frame_interval VisualizationHook.interval
    """,
    'it counts epochs': """
        MultiLoaderEpochBasedTrainLoop.val_interval SwAVHook.epoch_queue_starts SwAVHook.interval
        PPYOLOEParamSchedulerHook.warmup_epochs WarmupParamHook.warmup_epochs
        YOLOv5ParamSchedulerHook.warmup_epochs
    """,
    'it counts something inside one forward pass, whatever the batch': """
        BMN.feature_extraction_interval CameraMotionCompensation.num_iters
        Matrix_Decomposition_2D_Base.eval_steps Matrix_Decomposition_2D_Base.train_steps
        PEM.feature_extraction_interval QuasiDenseTracker.memo_momentum RFP.rfp_steps
        SparseConvTensor.batch_size SwAVLoss.sinkhorn_iterations TCANet.feature_extraction_interval
        TemporalTransform.temporal_interval Downsample_module.num_steps RSB.num_steps
        RSN.num_steps Single_stage_RSN.num_steps
    """,
    'it is per sample': 'OHEMPixelSampler.min_kept',
    'it is a ratio or a flag': """
        PPYOLOEParamSchedulerHook.min_lr_ratio SimSiamHook.fix_pred_lr TinyViT.layer_lr_decay
        YOLOv5ParamSchedulerHook.lr_factor
    """,
    "it is the optimizer's momentum, which stays": 'YOLOv5ParamSchedulerHook.warmup_momentum',
    'it only limits the sizes that are tried': """
        DeformConv2d.im2col_step DenseCL.queue_len ITCHead.queue_size MoCo.queue_len
        MultiScaleDeformableAttention.im2col_step PoseWarperNeck.im2col_step SwAVHook.queue_length
    """,
    "a hook's batch_size follows the loader's": 'SwAVHook.batch_size',
    'the momentum beside it makes up for k': """
        BaseAveragedModel.interval CosineEMA.interval ExpMomentumEMA.interval
        ExponentialMovingAverage.interval MeanTeacherHook.interval MomentumAnnealingEMA.interval
    """,
    'it is rescaled through the hook or the model that builds it': """
        CosineEMA.end_momentum CosineEMA.momentum EMAModule.momentum ExpMomentumEMA.momentum
        ExponentialMovingAverage.momentum MomentumAnnealingEMA.momentum
        NormEMAVectorQuantizer.decay
    """,
    'it is compared with a setting that is rescaled': f'BoxInstMaskHead.{READS_ITERATION}',
    'it follows the length of the run': f'CosineEMA.{READS_ITERATION}',
    'it only says how often a random size is drawn': f"""
        BatchSyncRandomResize.interval BatchSyncRandomResize.{READS_ITERATION}
        PPYOLOEBatchRandomResize.interval PPYOLOEBatchRandomResize.{READS_ITERATION}
        YOLOXBatchSyncRandomResize.{READS_ITERATION}
    """,
    "it averages over a few batches, as BatchNorm's does": 'SyncBatchNorm.momentum',
    'the scheduler keeps it': 'last_step',
    'it has no rule, and a run that uses it is warned': 'RFSearchHook',
}


def findings(source: str) -> Iterator[tuple[str, str, str | None]]:
    """The role, the class and the setting of each. ``None`` stands for the class itself."""
    for cls in ast.parse(source).body:
        if not isinstance(cls, ast.ClassDef):
            continue
        registries = [ast.unparse(each).split('.')[0] for each in cls.decorator_list]
        if 'OPTIMIZERS' in registries or cls.name.endswith('OptimWrapper'):
            continue  # Their lr is rescaled, and the rest is left as the recipe has it.
        role = next((ROLES[name] for name in registries if name in ROLES), 'model')
        if role != 'model':
            yield role, cls.name, None
        code = '\n'.join(source.splitlines()[cls.lineno : cls.end_lineno])
        keys = re.findall(r"train_cfg((?:\.(?!get\()\w+|\.get\(\s*'\w+|\['\w+'\])+)", code)
        names = re.findall(r'\w+', ' '.join(keys))
        for method in cls.body:
            if isinstance(method, ast.FunctionDef) and method.name == '__init__':
                names += [each.arg for each in (*method.args.args, *method.args.kwonlyargs)]
        for name in filter(LOOKS_BATCH_DEPENDENT.search, dict.fromkeys(names)):
            yield role, cls.name, name
        if re.search(r"get_info\('(max_)?iters?'", code):
            yield role, cls.name, READS_ITERATION


def uncovered(source: str) -> list[str]:
    harmless = {name for names in HARMLESS.values() for name in names.split()}
    missing = []
    for role, cls, setting in findings(source):
        row, name = table_row(role, [cls]), f'{cls}.{setting}' if setting else cls
        in_table = row is not None and (setting is None or setting in row.fields)
        if not (in_table or name in harmless or setting in harmless):
            missing.append(name)
    return missing


def audit() -> list[str]:
    """What is neither in the table nor harmless, each after its file."""
    missing = []
    for package in filter(package_folder, AUDITED_PACKAGES):
        root = Path(str(package_folder(package)))
        for path in sorted(path for name in FOLDERS for path in (root / name).rglob('*.py')):
            if package != 'mmengine' or 'testing' not in path.parts:
                place = path.relative_to(root.parent)
                missing += [f'{place}: {name}' for name in uncovered(path.read_text('utf-8'))]
    return missing


def main() -> int:
    missing = audit()
    print(*missing, f'{len(missing)} settings are neither in the table nor harmless.', sep='\n')
    return 1 if missing else 0


if __name__ == '__main__':
    sys.exit(main())
