"""The words for what happened."""

from __future__ import annotations

import logging
from typing import Any

from mmengine.dist import get_rank
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmadapt import _torch
from mmadapt._core.plan import StepPlan
from mmadapt._engine.datasets import FILE_KEYS
from mmadapt._resume.mid_epoch import replay_batch_indices
from mmadapt._step.micro_batches import sample_lists

_MOST_FILES = 4


def warn(runner: Runner, text: str) -> None:
    # On the other ranks, mmengine's logger drops everything below ERROR.
    runner.logger.log(logging.ERROR if get_rank() else logging.WARNING, text)


def describe_samples(batch: Any, position: int | None, loader: Any, batch_idx: int) -> str:
    """Name the file of the sample at ``position``, or the first files of the batch."""
    lists = sample_lists(batch)
    files = [_file_of(sample) for sample in lists[0]] if lists else []
    if not any(files) and hasattr(getattr(loader, 'dataset', None), 'get_data_info'):
        # mmaction2 packs no file name into its samples.
        indices = replay_batch_indices(loader, batch_idx)
        files = [_file_of(loader.dataset.get_data_info(i)) or f'item {i}' for i in indices]
    if position is not None:
        file = files[position] if position < len(files) else None
        return f'The sample is {file or f"number {position + 1} of its batch, and names no file"}.'
    if not (known := [file for file in files if file]):
        return ''
    more = f' and {len(known) - _MOST_FILES} more' if len(known) > _MOST_FILES else ''
    return f'The batch holds {", ".join(known[:_MOST_FILES])}{more}.'


def _file_of(sample: Any) -> str | None:
    if isinstance(sample, (BaseDataElement, dict)):
        for key in FILE_KEYS:
            if value := sample.get(key):
                return str(value[0] if isinstance(value, (list, tuple)) else value)
    return None


def describe_change(place: str, before: StepPlan | None, plan: StepPlan | None) -> str:
    if plan is None:
        step = 'whole batch' if before is not None and before.splits else 'ordinary step'
        return f'The {step} fits again at {place}.'
    ways = [f'in micro-batches of {plan.piece_size}'] if plan.splits else []
    ways += ['each preprocessed by itself'] if plan.split_first else []
    ways += [f'with {" and ".join(map(str, plan.remedies))}'] if plan.remedies else []
    return f'Memory is short at {place}: going on {", ".join(ways)}.'


def describe_exactness(split_steps: int, changed_kernels: bool) -> str:
    if split_steps:
        return 'The result may now differ, because a training batch has been split.'
    if changed_kernels:
        return 'Rounding now differs, because torch has had to switch to other CPU kernels.'
    return 'The result is not affected.'


def describe_differences(model: Any) -> str:
    """What a user must know the first time that a training batch is split."""
    text = (
        'No sample is skipped and the schedule stays. A loss that compares samples, or that is '
        'not a mean over them, now sees one micro-batch at a time'
    )
    if any(isinstance(module, _torch.BatchNorm) and module.training for module in model.modules()):
        text += ", and so do this model's BatchNorm layers"
    return f'{text}.'
