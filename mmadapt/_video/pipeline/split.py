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
from mmadapt._video.pipeline.backends import BACKENDS, Backend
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
        match_stock: Whether stock's frames are wanted even where they are the wrong ones.

    Attributes:
        shared_resize: The fixed resize that follows decoding, if any. Each frame needs it once.
        augment: The transforms after that which run ahead.
        last_steps: A final resize, if any, and the flips after it. They can run at either time.
        only_crops: Whether ``augment`` does no more to the frames than slice them.
        has_own_code: Whether the dataset's class adds code around its pipeline.
        later: The transforms that run at read time.
        fingerprint: Plain values that change whenever the part made ahead does.
    """

    def __init__(self, dataset: Any, *, once: bool, match_stock: bool = False) -> None:
        transforms, self.backend = _video_transforms(dataset)
        self.dataset, self.match_stock = dataset, match_stock
        module = sys.modules.get('mmaction.datasets.repeat_aug_dataset')
        repeat_aug: Any = getattr(module, 'RepeatAugDataset', None)
        self.repeats = bool(repeat_aug) and type(dataset).prepare_data is repeat_aug.prepare_data
        self.has_own_code = not reads_like(dataset, BaseDataset) or not (
            self.repeats or type(dataset).prepare_data is BaseDataset.prepare_data
        )
        self.opener = transforms[0]
        safe = _FIXED if once else _FIXED + _RANDOM
        stop = 3
        while stop < len(transforms) and _describe(transforms[stop], safe):
            stop += 1
        # Copies, so that a hook which edits a transform cannot change what a fingerprint means.
        self.sampler, self.decode, *ahead = copy.deepcopy(transforms[1:stop])
        self.shared_resize: Any = ahead.pop(0) if ahead and _resizes_now(ahead[0]) else None
        self.augment, self.last_steps = _split_at_last_resize(ahead)
        first = self.last_steps[0] if self.last_steps else None
        self.last_resize = first if _resizes_now(first) else None
        self.only_crops = all(stock_name(step) in _CROPS and not step.lazy for step in self.augment)
        self.later = transforms[stop:]
        self._transforms = transforms
        self._described = _describe_all(transforms[1:stop])
        self.fingerprint = [*self._described, match_stock]
        if self.repeats:
            options = [dataset.num_repeats, dataset.sample_once]
            self.fingerprint.append([_source_digest(repeat_aug), options])
        self.storable = not once or _is_deterministic(self.sampler)

    def is_current(self) -> bool:
        """Whether the dataset's pipeline is still the one that was split."""
        transforms = list(self.dataset.pipeline.transforms)
        ahead = transforms[1 : len(self._described) + 1]
        return transforms == self._transforms and _describe_all(ahead) == self._described

    @property
    def proxy_fingerprint(self) -> list[Any]:
        """The same for all pipelines that can read each other's proxies."""
        resize = self.shared_resize
        options = resize and to_plain([resize.scale, resize.keep_ratio, resize.interpolation])
        return [options, self.backend.library, self.match_stock]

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
    if at < 0 or not _resizes_now(transforms[at]):
        at += 1
    return transforms[:at], transforms[at:]


def _video_transforms(dataset: Any) -> tuple[list[Any], Backend]:
    transforms = list(getattr(getattr(dataset, 'pipeline', None), 'transforms', ()))
    names = [stock_name(transform) for transform in transforms]
    backend = next((each for each in BACKENDS if each.decoder in names), None)
    if backend is None:
        raise UnsupportedPipelineError(
            'its pipeline decodes no video with DecordDecode, PyAVDecode or OpenCVDecode'
        )
    plain_call = type(dataset.pipeline).__call__ is Compose.__call__
    if not (isinstance(dataset, BaseDataset) and plain_call and 'pipeline' in vars(dataset)):
        raise UnsupportedPipelineError(f'{type(dataset).__name__} runs its pipeline in its own way')
    if names[0] != backend.opener or names[2:3] != [backend.decoder]:
        raise UnsupportedPipelineError(
            f'its pipeline does not begin with {backend.opener}, a frame sampler and '
            f'{backend.decoder}'
        )
    if not _describe(transforms[1], _SAMPLERS):
        raise UnsupportedPipelineError(
            f'{type(transforms[1]).__name__} is not known to be safe to run ahead of time'
        )
    if getattr(transforms[2], 'mode', 'accurate') != 'accurate':
        raise UnsupportedPipelineError(f"{backend.decoder}(mode='efficient') reads only keyframes")
    if backend.library == 'cv2' and transforms[0].io_backend != 'disk':
        raise UnsupportedPipelineError("OpenCVInit needs io_backend='disk' for it")
    return transforms, backend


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


def _describe_all(transforms: list[Any]) -> list[Any]:
    return [_describe(step, (stock_name(step),)) for step in transforms]


@cache
def _source_digest(kind: type) -> str:
    """People edit their clone of mmaction2, so its version number does not identify its code."""
    return hashlib.blake2b(Path(inspect.getfile(kind)).read_bytes(), digest_size=8).hexdigest()
