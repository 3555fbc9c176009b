"""Which part of a dataset's pipeline can run ahead of time."""

from __future__ import annotations

import copy
import hashlib
import inspect
import sys
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset, Compose

from mmadapt._engine.datasets import reads_like
from mmadapt._video.pipeline.json_values import to_plain

# mmaction2's transforms whose result depends only on their options, the sample and the global
# generators. A subclass is not on the list: it may keep state, or look at the epoch.
_SAMPLERS = (
    'SampleFrames',
    'DenseSampleFrames',
    'UniformSample',
    'UntrimmedSampleFrames',
    'SampleAVAFrames',
)
_FIXED = ('Resize', 'CenterCrop', 'Fuse')
_CROPS = ('CenterCrop', 'RandomCrop', 'RandomResizedCrop', 'MultiScaleCrop')
_RANDOM = (*_CROPS, 'RandomRescale', 'Flip')


class UnsupportedPipelineError(Exception):
    """The dataset has to be read as it is. The message says why."""


def stock_name(transform: Any) -> str:
    """The class name of one of mmaction2's own transforms, and '' for any other."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith('mmaction.datasets.transforms.') else ''


class SplitPipeline:
    """A pipeline split into what is made ahead and what runs at read time.

    Args:
        dataset: A dataset that wraps no other.
        once: Whether one record is to serve every epoch, so that nothing random may run ahead.

    Attributes:
        shared_resize: The fixed resize that follows decoding, if any. Each frame needs it once.
        augment: The transforms after that which run ahead.
        last_steps: A final resize and the flips after it, which can run at either time.
        later: The transforms that run at read time.
        fingerprint: Plain values that change whenever the part made ahead does.
    """

    def __init__(self, dataset: Any, *, once: bool) -> None:
        transforms = _video_transforms(dataset)
        self.dataset = dataset
        self.repeats = _is_repeat_aug(dataset)
        self.opener = transforms[0]
        safe = _FIXED if once else _FIXED + _RANDOM
        stop = 3
        while stop < len(transforms) and _describe(transforms[stop], safe):
            stop += 1
        # Copies, so that a hook which edits a transform cannot change what a fingerprint means.
        self.sampler, self.decode, *ahead = copy.deepcopy(transforms[1:stop])
        self.shared_resize = ahead.pop(0) if ahead and _resizes_now(ahead[0]) else None
        self.augment, self.last_steps = _split_at_last_resize(ahead)
        self.later = transforms[stop:]
        self.fingerprint = [_describe(step, (stock_name(step),)) for step in transforms[1:stop]]
        if self.repeats:
            options = [dataset.num_repeats, dataset.sample_once]
            self.fingerprint.append([_source_digest(_repeat_aug_class()), options])
        self.storable = not once or _is_deterministic(self.sampler)

    @property
    def writes_to_frames(self) -> bool:
        """Whether a transform after the shared resize may alter the frames that it is given."""
        for transform in (*self.augment, *self.last_steps):
            if _resizes_now(transform) or stock_name(transform) == 'RandomRescale':
                return False
            if stock_name(transform) not in _CROPS:
                return True
        return False


def _resizes_now(transform: Any) -> bool:
    return stock_name(transform) == 'Resize' and not transform.lazy


def _split_at_last_resize(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    at = len(transforms) - 1
    while at >= 0 and stock_name(transforms[at]) == 'Flip':
        at -= 1
    if at >= 0 and _resizes_now(transforms[at]):
        return transforms[:at], transforms[at:]
    return transforms, []


def _video_transforms(dataset: Any) -> list[Any]:
    transforms = list(getattr(getattr(dataset, 'pipeline', None), 'transforms', ()))
    names = [stock_name(transform) for transform in transforms]
    if 'DecordDecode' not in names:
        raise UnsupportedPipelineError('its pipeline decodes no video with DecordDecode')
    if not (
        reads_like(dataset, BaseDataset)
        and type(dataset.pipeline).__call__ is Compose.__call__
        and (type(dataset).prepare_data is BaseDataset.prepare_data or _is_repeat_aug(dataset))
    ):
        raise UnsupportedPipelineError(f'{type(dataset).__name__} runs its pipeline in its own way')
    if names[0] != 'DecordInit' or names[2:3] != ['DecordDecode']:
        raise UnsupportedPipelineError(
            'its pipeline does not begin with DecordInit, a frame sampler and DecordDecode'
        )
    if not _describe(transforms[1], _SAMPLERS):
        raise UnsupportedPipelineError(
            f'{type(transforms[1]).__name__} is not known to be safe to run ahead of time'
        )
    if transforms[2].mode != 'accurate':
        raise UnsupportedPipelineError("DecordDecode(mode='efficient') reads only keyframes")
    return transforms


def _repeat_aug_class() -> Any:
    module = sys.modules.get('mmaction.datasets.repeat_aug_dataset')
    return getattr(module, 'RepeatAugDataset', None)


def _is_repeat_aug(dataset: Any) -> bool:
    kind = _repeat_aug_class()
    return kind is not None and type(dataset).prepare_data is kind.prepare_data


def _is_deterministic(sampler: Any) -> bool:
    return getattr(sampler, 'test_mode', True) and not getattr(sampler, 'temporal_jitter', False)


def _describe(transform: Any, allowed: tuple[str, ...]) -> list[Any] | None:
    """A transform's name, code and options, or None if it is not one of ``allowed``."""
    name = stock_name(transform)
    if name not in allowed:
        return None
    # Resize keeps the factor of its last call, and never reads it again.
    options = {key: value for key, value in vars(transform).items() if key != 'scale_factor'}
    try:
        return [name, _source_digest(transform.__class__), to_plain(options)]
    except TypeError:
        return None


@cache
def _source_digest(kind: type) -> str:
    """People edit their clone of mmaction2, so its version number does not identify its code."""
    return hashlib.blake2b(Path(inspect.getfile(kind)).read_bytes(), digest_size=8).hexdigest()
