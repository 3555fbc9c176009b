"""Making one sample for many epochs from one decode, with the user's own transforms."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from mmengine.dataset import Compose

from mmadapt._core.errors import AdaptError
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.pipeline.backends import LibraryVideo, open_video
from mmadapt._video.pipeline.decoder import Video
from mmadapt._video.pipeline.json_values import digest, from_plain, to_plain
from mmadapt._video.pipeline.proxy import ProxyVideo
from mmadapt._video.pipeline.seeding import seed_stage
from mmadapt._video.pipeline.source import Source
from mmadapt._video.pipeline.split import SplitPipeline, stock_name
from mmadapt._video.pipeline.stand_ins import CropRecorder, FrameRecorder, decode_by_number
from mmadapt._video.storage.formats import Clip, Format
from mmadapt._video.storage.yuv import Picture, YuvStack

# A window ends early rather than have a worker hold more decoded frames than this.
MAX_HELD_BYTES = 512 * 2**20
# A crop is stored in YUV unless the last resize would shrink its area by more than this.
_MAX_YUV_AREA = 1.75


def first_line(error: BaseException) -> str:
    return f'{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}'


class ClipBuilder:
    """Makes the clips of one sample, and finishes them at read time.

    Args:
        split: The split pipeline of the sample's dataset.
        info: What the dataset gives its pipeline for the sample.
        seed: The run's seed.
        format: How the frames will be stored.

    Attributes:
        decodes: How many times the source has been decoded.
        slow_decodes: How many of those went through the pipeline's own library.
        obstacle: Why a decode could serve only one epoch, if so.
        stock_may_differ: Whether stock can get other frames of this video than the true ones.
    """

    def __init__(
        self, split: SplitPipeline, info: dict[str, Any], seed: int, format: Format
    ) -> None:
        self.split = split
        self.source = Source(info['filename'], split.opener)
        self.decodes = self.slow_decodes = 0
        self.obstacle: Exception | None = None
        self.stock_may_differ = False
        self._info, self._seed = info, seed
        self._traits = format.traits
        # Transforms that run ahead see only this, so the digest covers all that they can read.
        self._plain_info = {}
        for name, value in info.items():
            if name != 'filename':
                with suppress(TypeError):
                    self._plain_info[name] = to_plain(value)

    @cached_property
    def annotation(self) -> str:
        return digest(self._plain_info)

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise self.error_for(error) from error

    def error_for(self, error: Exception) -> AdaptError:
        path = self.source.path
        return AdaptError(f'Cannot make a sample from the video {path}: {first_line(error)}')

    @cached_property
    def video(self) -> Video | None:
        """A reader that can serve many epochs at once, or None."""
        try:
            video = open_video(self.source, self.split.backend, match_stock=self.split.match_stock)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            self.obstacle = error
            return None  # The stock pipeline has the last word on whether the file can be read.
        self.stock_may_differ = video.stock_may_differ
        return video

    def shared_shape(self, video: Video) -> tuple[int, ...]:
        """The height and width of the frames after the shared resize."""
        return _resized_shape(self.split.shared_resize, video.shape)

    def plain_bytes(self, video: Video, key: SampleKey, *, finished: bool = False) -> int:
        """The size of the sample's frames, found by augmenting one blank frame of each clip."""
        blank: Any = np.zeros((*self.shared_shape(video), 3), np.uint8)
        if not finished and self._works_in_yuv(video):
            blank = Picture.from_rgb(blank)
        order = self._order(video, key)
        counts = [len(results['imgs']) for results in order]
        clips = self._clips(key, order, [[blank]] * len(order), finished=finished)
        return sum(count * clip.plain_bytes for count, clip in zip(counts, clips))

    def make(self, keys: list[SampleKey]) -> Iterator[list[Clip]]:
        """The clips of the first key, then of as many of the next as one decode can serve."""
        video = self.video
        self.decodes += not isinstance(video, ProxyVideo)
        orders, frames = self._decode(video, keys) if video else ([], {})
        self.slow_decodes += not orders or isinstance(video, LibraryVideo)
        if not orders:
            yield self._make_as_stock(keys[0])
        for key, order in zip(keys, orders):
            images = [[frames[frame.number] for frame in results['imgs']] for results in order]
            yield self._clips(key, order, images)

    def finish(self, key: SampleKey, clips: list[Clip]) -> Any:
        """Run the rest of the pipeline on clips with RGB frames, and return what it gives."""
        samples = [self._results(key, number, clip) for number, clip in enumerate(clips)]
        seed_stage(self._seed, key, 'read')
        samples = list(map(Compose(self.split.later), samples))
        return samples if self.split.repeats else samples[0]

    def frames_of(self, key: SampleKey, clip: Clip) -> np.ndarray:
        """The frames of a sample's first clip, as the transforms at read time get them."""
        return np.asarray(self._results(key, 0, clip)['imgs'])

    def _results(self, key: SampleKey, number: int, clip: Clip) -> dict:
        split, later = self.split, self.split.later
        frames: Any = clip.frames
        results = copy.deepcopy(self._info) if split.repeats else dict(self._info)
        results.update((name, from_plain(value)) for name, value in clip.fields.items())
        if split.backend.library == 'cv2':
            results['new_path'] = results['filename']
        # FormatShape would only copy a list of frames back into one array.
        as_array = not clip.unfinished and later and stock_name(later[0]) == 'FormatShape'
        results['imgs'] = frames if as_array and frames.flags.c_contiguous else list(frames)
        return self._last_steps(key, number, results) if clip.unfinished else results

    def resized(self, image: Any, shape: tuple[int, ...]) -> Any:
        """An RGB frame or a ``Picture`` after the shared resize, which gives it this shape."""
        resize = self.split.shared_resize
        if image.shape[:2] == shape:
            return image
        if isinstance(image, Picture):
            return image.resized(shape[0], shape[1], resize.interpolation)
        return resize(dict(imgs=[image]))['imgs'][0]

    def _works_in_yuv(self, video: Video) -> bool:
        if not self.split.only_crops:
            return False
        if isinstance(video, ProxyVideo):
            return True
        return self.shared_shape(video) == video.shape[:2] and video.exact_pictures

    def _decode(self, video: Video, keys: list[SampleKey]) -> tuple[list[list[dict]], dict]:
        # A fault in a later epoch's frames must not change how this epoch's are made.
        for attempt in [keys, keys[:1]][: len(keys)]:
            try:
                return self._decode_together(video, attempt)
            except MemoryError:
                raise
            except Exception as error:
                self.obstacle = error
        return [], {}

    def _decode_together(
        self, video: Video, keys: list[SampleKey]
    ) -> tuple[list[list[dict]], dict[int, Any]]:
        shape, in_yuv = self.shared_shape(video), self._works_in_yuv(video)
        frame_bytes = math.prod(shape) * (1.5 if in_yuv else 3)
        orders: list[list[dict]] = []
        wanted: set[int] = set()
        for key in keys:
            order = self._order(video, key)
            more = wanted.union(frame.number for results in order for frame in results['imgs'])
            if orders and len(more) * frame_bytes > MAX_HELD_BYTES:
                break
            orders.append(order)
            wanted = more
        decoded = (video.pictures if in_yuv else video.frames)(sorted(wanted))
        frames = {number: self.resized(image, shape) for number, image in decoded}
        if len(frames) < len(wanted):
            raise ValueError('the decoder dropped a frame')
        return orders, frames

    def _order(self, video: Video, key: SampleKey) -> list[dict]:
        """Each clip's results after the shared resize, with ``FrameNumber``s for frames."""
        split = self.split
        opened = dict(total_frames=video.total_frames, video_reader=FrameRecorder(video))
        if split.backend.library == 'decord':
            order = self._sample(key, dict(opened, avg_fps=video.avg_fps), split.decode)
        else:
            order = self._sample(key, opened, decode_by_number)
        for results in order if split.shared_resize else ():
            frames = results.pop('imgs')
            split.shared_resize(results)  # With no frames, it only updates the shapes and boxes.
            results['imgs'] = frames
        return order

    def _make_as_stock(self, key: SampleKey) -> list[Clip]:
        split = self.split
        if self.obstacle and not split.backend.is_installed:
            raise self.obstacle
        opened = split.opener(dict(filename=self._info['filename']))
        for name in ('filename', 'new_path'):
            opened.pop(name, None)
        order = self._sample(key, opened, split.decode)
        if split.shared_resize:
            order = [split.shared_resize(results) for results in order]
        return self._clips(key, order, [results['imgs'] for results in order])

    def _sample(self, key: SampleKey, opened: dict, decode: Any) -> list[dict]:
        """Run the frame sampler and ``decode`` on an opened video. One result per clip."""
        split = self.split
        results = {name: from_plain(value) for name, value in self._plain_info.items()}
        results.update(opened)
        seed_stage(self._seed, key, 'sample')
        if not split.repeats:
            return [decode(split.sampler(results))]
        # RepeatAugDataset's own code, on a pipeline that stops after decoding.
        stand_in = SimpleNamespace(
            pipeline=Compose([lambda opened: opened, split.sampler, decode]),
            get_data_info=lambda index: results,
            num_repeats=split.dataset.num_repeats,
            sample_once=split.dataset.sample_once,
        )
        return type(split.dataset).prepare_data(stand_in, 0)

    def _clips(
        self, key: SampleKey, order: list[dict], images: list[list], *, finished: bool = False
    ) -> list[Clip]:
        """Run the transforms after the shared resize, as far as makes the clips smallest."""
        seed_stage(self._seed, key, 'augment')
        augmented = [self._augment(results, frames) for results, frames in zip(order, images)]
        clips = []
        for number, results in enumerate(augmented):
            frames = results['imgs']
            unfinished = not finished and bool(self._is_smaller_unfinished(results))
            if not unfinished:
                if isinstance(frames, YuvStack):
                    results['imgs'] = list(frames.rgb())
                results = self._last_steps(key, number, results)
            frames = results.pop('imgs')
            fields = {name: to_plain(value) for name, value in results.items()}
            for name, value in self._plain_info.items():
                if fields.get(name) == value:
                    fields.pop(name, None)
            clips.append(Clip(frames, fields, unfinished))
        return clips

    def _augment(self, results: dict, images: list) -> dict:
        augment: Any = Compose(self.split.augment)
        if not isinstance(images[0], Picture):
            copies = self.split.writes_to_frames
            return augment(dict(results, imgs=[one.copy() for one in images] if copies else images))
        results = augment(dict(results, imgs=[CropRecorder(*map(range, images[0].shape))]))
        return dict(results, imgs=YuvStack.of(images, results['imgs'][0].box, self._traits.rows))

    def _is_smaller_unfinished(self, results: dict) -> bool:
        shape = results['img_shape']
        area, final = math.prod(shape), math.prod(_resized_shape(self.split.last_resize, shape))
        if isinstance(results['imgs'], YuvStack):
            return area <= final * _MAX_YUV_AREA
        # Resized frames have fine colour, which JPEG would halve before it is enlarged.
        return area < final and not self._traits.halves_colour

    def _last_steps(self, key: SampleKey, number: int, results: dict) -> dict:
        if self.split.last_steps:
            seed_stage(self._seed, key, f'last steps {number}')
        return Compose(self.split.last_steps)(results)


def _resized_shape(resize: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return resize(dict(img_shape=shape[:2]))['img_shape'] if resize else tuple(shape[:2])
