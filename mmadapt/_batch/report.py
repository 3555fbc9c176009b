"""What AutoBatchSizeHook tells the user."""

from __future__ import annotations

from collections.abc import Mapping
from logging import Logger
from typing import Any

from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.options import Options
from mmadapt._core.global_batch import FEWEST_UPDATES
from mmadapt._core.search import Trial
from mmadapt._core.sizes import format_bytes
from mmadapt._engine.optim import wrappers_of
from mmadapt._engine.view import RunnerView
from mmadapt._memory.meters import Meter

# Why the batch is not larger, and what would lift that limit.
_LIMITS = {
    'memory': (
        'A larger batch does not fit in memory.',
        'Raise memory_limit or memory_fraction, or train with AMP.',
    ),
    'size_limit': ('The model failed on a larger batch, with the error above.', ''),
    'max_scale': ('max_scale allows no larger batch.', 'Raise it, or lift it with max_scale=None.'),
    'max_batch_size': ('max_batch_size allows no larger batch.', ''),
    'configured': ("mode='safe' never grows the batch.", "mode='full' does."),
    'dataset': ("A batch cannot be larger than each rank's share of the data.", ''),
    'schedule': ('A larger batch would leave the run or its warmup too few iterations.', ''),
    'host_memory': (
        "The loader's queue of larger batches would not fit in host memory.",
        'Lower num_workers or prefetch_factor.',
    ),
    'shared_memory': (
        "The loader's queue of larger batches would not fit in /dev/shm.",
        "Enlarge that (Docker's --shm-size), or lower num_workers.",
    ),
}
_HEADER = f'{"batch":>7} {"memory":>13} {"samples/s":>10}'


def log_start(logger: Logger, options: Options, meter: Meter, limit: int, ceiling: int) -> None:
    if options.memory_limit is not None and limit < options.memory_limit:
        logger.warning(
            f'memory_limit is {format_bytes(options.memory_limit)}, but only '
            f'{format_bytes(limit)} is available. AutoBatchSizeHook goes by the latter.'
        )
    logger.info(
        f'AutoBatchSizeHook ({options.mode}) measures some steps. They may take '
        f'{format_bytes(ceiling)} of {meter.description}, which is {options.memory_fraction:.0%} '
        f'of {format_bytes(limit)}.'
    )


def log_header(logger: Logger) -> None:
    logger.info(_HEADER)


def log_trial(logger: Logger, trial: Trial, speed: float | None, cannot_run: bool) -> None:
    row = describe_trial(trial.peak_bytes, speed, trial.fits, cannot_run)
    logger.info(f'{trial.batch_size:>7} {row}')


def describe_trial(peak_bytes: int | None, speed: float | None, fits: bool, needs_two: bool) -> str:
    if peak_bytes is None or speed is None:
        reason = 'the model cannot run at this size' if needs_two else 'out of memory'
        return f'{"-":>13} {"-":>10}  {reason}'
    return f'{format_bytes(peak_bytes):>13} {speed:>10.1f}  {"fits" if fits else "does not fit"}'


def log_validation(logger: Logger, validation: Mapping[str, Any], limit: int, index: int) -> None:
    if validation['fits']:
        logger.info(f'Validation fits: {format_bytes(validation["peak_bytes"])} at its largest')
    else:
        logger.warning(
            f'Validation will run out of memory: a batch with its largest sample (index {index}) '
            f'does not fit in {format_bytes(limit)}. The training batch size has no effect on '
            'this. Lower val_dataloader.batch_size, resize the validation images, or use '
            'sliding-window inference.'
        )


def log_loss_reduction(logger: Logger, reduction: str, growth: float, factor: float) -> None:
    if reduction == 'sum':
        logger.warning(
            f'The loss is a sum over the batch, so its gradient is already {growth:.4g} times what '
            f'it was. The LR is not scaled for that again: it is multiplied by {factor:.4g}.'
        )
    elif reduction != 'mean':
        logger.warning(
            'The loss did not measure as a mean over the batch, nor as a sum. The LR is scaled as '
            "for a mean. If the loss grows with the batch, use lr_scaling='none'."
        )


def log_added_accumulation(run: RunnerView, added: float, scale: float) -> None:
    run.logger.info(
        f'An update takes {run.accumulation} iterations here, and is taken to have needed '
        f'{run.accumulation / added:g} in the recipe. So the LR is scaled for an update that has '
        f"{scale:.4g} times the recipe's samples. Settings that count iterations are scaled for an "
        f'iteration that has {scale / added:.4g} times as many.'
    )


def describe_decision(run: RunnerView, decision: Decision, lr_scaling: str) -> list[str]:
    """That of ``full`` or ``safe``."""
    old, new = decision.configured_batch_size, decision.batch_size
    size = f'goes from {old} to {new}' if old != new else f'stays {new}'
    lines = [
        f'The batch size {size}. The global batch is multiplied by k = {decision.scale:.4g}, and '
        f'the LR by {decision.lr_factor:.4g}.'
    ]
    if decision.limited_by in _LIMITS:
        reason, way = _LIMITS[decision.limited_by]
        is_unwise = run.updates < FEWEST_UPDATES and new > old
        lines.append(reason if is_unwise else f'{reason} {way}'.strip())
    if run.uses_sgd and decision.scale >= 4 and lr_scaling == 'sqrt' and decision.lr_factor > 1:
        lines.append(
            "With SGD and k >= 4, lr_scaling='linear' may keep more accuracy. From about k = 8 "
            'it can also diverge.'
        )
    return lines


def describe_changes(decision: Decision) -> list[str]:
    lines = [
        f'  {change["setting"]}: {_short(change["old"])} -> {_short(change["new"])}'
        for change in decision.changes
    ]
    return ['These settings change:', *lines] if lines else []


def describe_workers(choice: Choice) -> list[str]:
    counts = choice.feeding.workers
    lines = []
    if counts:
        val = f' for training and {counts["val"]} for validation' if 'val' in counts else ''
        lines.append(f'The number of loader workers is {counts["train"]}{val}.')
    if choice.feeding.adds_fast_pipeline:
        lines.append('FastPipelineHook is added, because the loader could not keep up.')
    return lines


def describe_lr(run: RunnerView) -> str:
    """As the optimizer has it."""
    lrs = sorted(
        {
            float(group.get('max_lr', group.get('initial_lr', group['lr'])))
            for wrapper in wrappers_of(run.runner.optim_wrapper)
            for group in wrapper.optimizer.param_groups
        }
    )
    text = f'{lrs[0]:.6g}' if len(lrs) == 1 else f'{lrs[0]:.6g} to {lrs[-1]:.6g} by param group'
    scaled = ', after auto_scale_lr' if (run.runner.auto_scale_lr or {}).get('enable') else ''
    return f'The LR that the schedule starts from is {text}{scaled}.'


def _short(value: Any) -> str:
    return f'{value:.6g}' if isinstance(value, float) else str(value)


def nothing_fits(
    size: int, need: str, limit: int, ceiling: int, options: Options, needs_two: bool
) -> str:
    remedies = [
        'AMP',
        'activation checkpointing (with_cp=True)',
        'smaller inputs or a smaller model',
    ]
    if options.min_batch_size > 1 or options.multiple_of > 1:
        remedies.insert(0, 'a lower min_batch_size or multiple_of')
    if options.memory_fraction < 1:
        remedies.insert(0, 'a higher memory_fraction')
    limited_by_user = options.memory_limit == limit
    remedies.insert(0, 'a higher memory_limit' if limited_by_user else 'freeing the device')
    return (
        f'No batch size fits. A batch of {size} needs {need}, and a step may take '
        f'{format_bytes(ceiling)} ({options.memory_fraction:.0%} of {format_bytes(limit)}). '
        + ('The model cannot train on one sample (BatchNorm). ' if needs_two else '')
        + f'Try {", ".join(remedies)}.'
    )
