"""Making one sample for many epochs from one decode, with the user's own transforms."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from mmengine.dataset import Compose

from mmadapt._core.errors import AdaptError
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.pipeline.decoder import FastVideo, decord_reader, open_video
from mmadapt._video.pipeline.json_values import digest, from_plain, to_plain
from mmadapt._video.pipeline.seeding import seed_stage
from mmadapt._video.pipeline.source import Source
from mmadapt._video.pipeline.split import SplitPipeline, stock_name
from mmadapt._video.storage.formats import Format
from mmadapt._video.storage.record import Clip

# A window ends early rather than have a worker hold more decoded frames than this.
MAX_HELD_BYTES = 512 * 2**20


class _Frame(NamedTuple):
    """Stands for a frame that is not decoded yet."""

    number: int
    shape: tuple[int, ...]


class _FrameRecorder:
    """Stands for a decord reader, and answers with ``_Frame``s."""

    def __init__(self, video: Any) -> None:
        self._numbers = range(video.total_frames)
        self._shape = video.shape

    def get_batch(self, indices: np.ndarray) -> SimpleNamespace:
        frames = [_Frame(self._numbers[index], self._shape) for index in indices.tolist()]
        return SimpleNamespace(asnumpy=lambda: frames)


class ClipBuilder:
    """Makes the clips of one sample, and finishes them at read time.

    Args:
        split: The split pipeline of the sample's dataset.
        info: The dataset's ``get_data_info`` for the sample.
        seed: The run's seed.
        format: How the frames will be stored.

    Attributes:
        decodes: How many times the video has been decoded.
        slow_decodes: How many of those went through decord.
    """

    def __init__(
        self, split: SplitPipeline, info: dict[str, Any], seed: int, format: Format
    ) -> None:
        self.split = split
        # Enlarging a JPEG would enlarge its artefacts.
        self.stores_crops = format.exact
        self.source = Source(info['filename'], split.opener)
        self.decodes = self.slow_decodes = 0
        self._info = info
        self._seed = seed
        # Transforms that run ahead see only this, so the digest covers all that they can read.
        self._plain_info = {}
        for name, value in info.items():
            if name != 'filename':
                with suppress(TypeError):
                    self._plain_info[name] = to_plain(value)
        self.annotation = digest(self._plain_info)

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            reason = str(error).strip().partition('\n')[0]
            raise AdaptError(
                f'Cannot make a sample from the video {self.source.path}: '
                f'{type(error).__name__}: {reason}'
            ) from error

    @cached_property
    def video(self) -> Any:
        """A reader that can serve many epochs at once, or None."""
        try:
            return open_video(self.source.data, self.split.opener.num_threads)
        except ImportError:
            raise
        except Exception:
            return None  # decord has the last word on whether the file can be read.

    def raw_bytes(self, key: SampleKey) -> int:
        """The size of the sample's frames, found by augmenting one blank frame of each clip."""
        order = self._order(key)
        counts = [len(results['imgs']) for results in order]
        for results in order:
            results['imgs'] = [np.zeros(self.video.shape, np.uint8)]
        clips = self._augment(key, order, self.split.shared_resize)
        return sum(count * clip.frames[0].nbytes for count, clip in zip(counts, clips))

    def make(self, keys: list[SampleKey]) -> Iterator[list[Clip]]:
        """The clips of the first key, then of as many of the next as one decode can serve."""
        self.decodes += 1
        try:
            orders, frames = self._decode_together(keys) if self.video else ([], {})
        except Exception:
            # A fault in a later epoch's frames must not fail this epoch's.
            orders = []
        if not orders or not isinstance(self.video, FastVideo):
            self.slow_decodes += 1
        if not orders:
            yield self._make_alone(keys[0])
            return
        resize, copies = self.split.shared_resize, self.split.writes_to_frames
        for key, order in zip(keys, orders):
            for results in order:
                images = [frames[frame.number] for frame in results.pop('imgs')]
                if resize:
                    resize(results)  # With no frames, it only updates the shapes and boxes.
                results['imgs'] = [image.copy() for image in images] if copies else images
            yield self._augment(key, order)

    def finish(self, key: SampleKey, clips: list[Clip]) -> Any:
        """Run the rest of the pipeline, and return what the dataset would."""
        later = self.split.later
        samples = []
        for number, (frames, fields, awaits_resize) in enumerate(clips):
            results: Any = copy.deepcopy(self._info) if len(clips) > 1 else dict(self._info)
            results.update((name, from_plain(value)) for name, value in fields.items())
            # FormatShape would only copy a list of frames back into one array.
            as_array = not awaits_resize and later and stock_name(later[0]) == 'FormatShape'
            results['imgs'] = frames if as_array else list(frames)
            samples.append(self._last_steps(key, number, results) if awaits_resize else results)
        seed_stage(self._seed, key, 'read')
        samples = list(map(Compose(later), samples))
        return samples if self.split.repeats else samples[0]

    def _decode_together(self, keys: list[SampleKey]) -> tuple[list[list[dict]], dict[int, Any]]:
        resize = self.split.shared_resize
        height, width = _resized_shape(resize, self.video.shape)
        if (height, width) == self.video.shape[:2]:
            resize = None
        orders: list[list[dict]] = []
        wanted: set[int] = set()
        for key in keys:
            order = self._order(key)
            more = wanted.union(frame.number for results in order for frame in results['imgs'])
            if orders and len(more) * height * width * 3 > MAX_HELD_BYTES:
                break
            orders.append(order)
            wanted = more
        frames = {}
        for number, image in self.video.frames(sorted(wanted)):
            frames[number] = resize(dict(imgs=[image]))['imgs'][0] if resize else image
        return orders, frames

    def _order(self, key: SampleKey) -> list[dict]:
        video = self.video
        return self._sample(key, _FrameRecorder(video), video.total_frames, video.avg_fps)

    def _make_alone(self, key: SampleKey) -> list[Clip]:
        reader = decord_reader(self.source.data, self.split.opener.num_threads)
        decoded = self._sample(key, reader, len(reader), reader.get_avg_fps())
        return self._augment(key, decoded, self.split.shared_resize)

    def _sample(self, key: SampleKey, reader: Any, total_frames: int, avg_fps: float) -> list[dict]:
        """Run the frame sampler and DecordDecode on ``reader``. One result per clip."""
        split = self.split
        results = {name: from_plain(value) for name, value in self._plain_info.items()}
        results.update(total_frames=total_frames, video_reader=reader, avg_fps=avg_fps)
        seed_stage(self._seed, key, 'sample')
        if not split.repeats:
            return [split.decode(split.sampler(results))]
        # RepeatAugDataset's own code, on a pipeline that stops after decoding.
        stand_in = SimpleNamespace(
            pipeline=Compose([lambda opened: opened, split.sampler, split.decode]),
            get_data_info=lambda index: results,
            num_repeats=split.dataset.num_repeats,
            sample_once=split.dataset.sample_once,
        )
        return type(split.dataset).prepare_data(stand_in, 0)

    def _augment(self, key: SampleKey, decoded: list[dict], resize: Any = None) -> list[Clip]:
        seed_stage(self._seed, key, 'augment')
        pipeline = Compose([resize, *self.split.augment] if resize else self.split.augment)
        clips = []
        for number, results in enumerate([pipeline(results) for results in decoded]):
            # A small crop is stored before it is enlarged: the same work, in less space.
            awaits_resize = self.stores_crops and self._would_grow(results['img_shape'])
            if self.split.last_steps and not awaits_resize:
                results = self._last_steps(key, number, results)
            frames = results.pop('imgs')
            fields = {name: to_plain(value) for name, value in results.items()}
            for name, value in self._plain_info.items():
                if fields.get(name) == value:
                    fields.pop(name, None)
            clips.append(Clip(frames, fields, awaits_resize))
        return clips

    def _would_grow(self, shape: tuple[int, int]) -> bool:
        if not self.split.last_steps:
            return False
        height, width = _resized_shape(self.split.last_steps[0], shape)
        return bool(height * width > shape[0] * shape[1])

    def _last_steps(self, key: SampleKey, number: int, results: dict) -> dict:
        seed_stage(self._seed, key, f'last steps {number}')
        return Compose(self.split.last_steps)(results)


def _resized_shape(resize: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return resize(dict(img_shape=shape[:2]))['img_shape'] if resize else shape[:2]
