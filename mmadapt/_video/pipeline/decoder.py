"""Decoding many epochs' frames in one pass, through PyAV."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from mmadapt._video.pipeline.packets import PacketIndex
from mmadapt._video.storage.formats import packet_of
from mmadapt._video.storage.yuv import PLANAR_FORMATS, Box, Picture, YuvStack, convert

# An MP4's header says all that is needed, so FFmpeg can skip decoding frames to find out.
_TRUST_THE_HEADER = {'probesize': '32', 'skip_frame': 'all'}
# Beyond this many needless frames for one sample, stock's seeking is faster than any window.
_MAX_DETOUR_FRAMES = 2000
# A video that has to be decoded to be counted is kept, if it is no larger than this.
_MAX_KEPT_PIXELS = 128 * 2**20

# For each kind of picture, whether this process converts a crop as it does the whole frame.
_crops_exactly: dict[tuple, bool] = {}


class UnsharedVideoError(Exception):
    """One decode cannot serve several epochs of this video. The message says why."""


class Video(Protocol):
    """A reader whose frames do not depend on which others are asked for with them.

    Attributes:
        shape: Of the source's RGB frames.
        exact_pictures: Whether any crop of ``pictures`` converts to that crop of ``frames``.
        stock_may_differ: Whether the stock pipeline can get other frames of this file.
    """

    total_frames: int
    avg_fps: float
    shape: tuple[int, ...]
    stock_may_differ: bool

    @property
    def exact_pictures(self) -> bool: ...

    def frames(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """The RGB frames at these sorted, distinct indices. Raises if one cannot be decoded."""

    def pictures(self, indices: list[int]) -> Iterator[tuple[int, Picture]]:
        """The same frames in YUV."""


def open_container(data: bytes, *, quickly: bool = True) -> Any:
    import av

    options = dict(_TRUST_THE_HEADER) if quickly and data[4:8] == b'ftyp' else {}
    return av.open(io.BytesIO(data), 'r', options=options, metadata_errors='ignore')


class FastVideo:
    """It skips the frames that nothing wanted refers to, and converts only those wanted.

    Attributes:
        kind: All that decides how its frames convert to RGB.
        declared_frames: The length in the file's header.
    """

    stock_may_differ = False

    def __init__(self, container: Any, stream: Any, *, rotate: bool) -> None:
        self.index = PacketIndex(container, stream)
        if self.index.longest_detour() > _MAX_DETOUR_FRAMES:
            raise UnsharedVideoError('it is long, and has no exact points to seek to')
        self._codec = stream.codec_context
        self._codec.thread_count = 1
        # Concealed damage would look different in each decoder, so it has to raise. After a seek
        # to a recovery point, FFmpeg would also raise for each reference that the stream retires
        # and it never saw. There, the flag on a concealed frame has to do.
        if not self.index.has_recovery_points:
            self._codec.options = {'err_detect': 'explode'}
        self._kept: list[Any] | None = None
        if self.index.shown is None:
            self._first, self.total_frames = self._count()
        else:
            # A copy, since the frame of a packet that an edit list drops would not come out.
            packet = packet_of(np.frombuffer(self.index.packets[0], np.uint8))
            self._first = [*self._codec.decode(packet), *self._codec.decode(None)][0]
            self.total_frames = len(self.index.shown)
        first = self._first
        self._layout = _layout_of(first)
        self._turns = round(first.rotation / 90) % 4 if rotate else 0
        self.kind = (self._codec.name, self._codec.codec_tag, first.rotation, *self._layout)
        self.is_planar = first.format.name in PLANAR_FORMATS
        self.declared_frames = stream.frames
        self.avg_fps = float(stream.average_rate or stream.guessed_rate)
        self.shape = (*(first.height, first.width)[:: -1 if self._turns % 2 else 1], 3)

    def frames(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        for index, frame in self._decode(indices):
            image = convert(frame, 'rgb24').to_ndarray()
            yield index, np.rot90(image, self._turns).copy() if self._turns else image

    def pictures(self, indices: list[int]) -> Iterator[tuple[int, Picture]]:
        if not self.is_planar:
            yield from ((index, Picture.from_rgb(image)) for index, image in self.frames(indices))
            return
        for index, frame in self._decode(indices):
            planes, colour = Picture.from_frame(frame)
            if self._turns:
                planes = [np.rot90(plane, self._turns).copy() for plane in planes]
            yield index, Picture(planes, colour)

    @property
    def exact_pictures(self) -> bool:
        first = self._first
        if not self.is_planar or first.interlaced_frame or first.width % 2 or first.height % 2:
            return False
        if self._layout not in _crops_exactly:
            _crops_exactly[self._layout] = _converts_pixel_by_pixel(first)
        return _crops_exactly[self._layout]

    def _count(self) -> tuple[Any, int]:
        frames = self._feed(range(len(self.index.packets)))
        first, count = next(frames), 1
        self._kept = [first]
        for count, frame in enumerate(frames, start=2):
            if self._kept is None or count * frame.width * frame.height > _MAX_KEPT_PIXELS:
                self._kept = None
            else:
                self._kept.append(frame)
        return first, count

    def _decode(self, indices: list[int]) -> Iterator[tuple[int, Any]]:
        missing = len(indices)
        find = self._in_order if self.index.shown is None else self._seek
        for index, frame in find(indices):
            if _layout_of(frame) != self._layout:
                raise ValueError('the picture format changes within the video')
            missing -= 1
            yield index, frame
        if missing:
            raise ValueError('the decoder dropped a frame')

    def _in_order(self, indices: list[int]) -> Iterator[tuple[int, Any]]:
        wanted = set(indices)
        frames = self._kept or self._feed(range(len(self.index.packets)))
        return (pair for pair in zip(range(indices[-1] + 1), frames) if pair[0] in wanted)

    def _seek(self, indices: list[int]) -> Iterator[tuple[int, Any]]:
        assert self.index.shown is not None
        positions = [self.index.shown[index] for index in indices]
        wanted = {self.index.packets[at].pts: index for at, index in zip(positions, indices)}
        for run in self.index.runs(positions):
            for frame in self._feed(run, wanted):
                if frame.pts in wanted:
                    yield wanted.pop(frame.pts), frame

    def _feed(self, run: range, wanted: dict[int, int] | None = None) -> Iterator[Any]:
        codec, packets = self._codec, self.index.packets[run.start : run.stop]
        if codec.is_open:
            codec.flush_buffers()
        if wanted is not None and run.start:
            # What is shown before the start refers to frames that the decoder has not seen.
            packets = [packet for packet in packets if packet.pts >= packets[0].pts]
        for packet in [*packets, None]:
            if wanted is not None and self.index.can_skip:
                codec.skip_frame = 'DEFAULT' if packet is None or packet.pts in wanted else 'NONREF'
            for frame in codec.decode(packet):
                if frame.is_corrupt:
                    raise ValueError('the video is damaged')
                yield frame


def _layout_of(frame: Any) -> tuple:
    size = frame.width, frame.height, frame.format.name, frame.interlaced_frame
    return (*size, frame.colorspace, frame.color_range)


def _converts_pixel_by_pixel(like: Any) -> bool:
    """Try it on noise: the conversion differs with the build of FFmpeg and with the processor."""
    import av

    frame = av.VideoFrame(like.width, like.height, like.format.name)
    frame.colorspace, frame.color_range = like.colorspace, like.color_range
    noise, generator = Picture.from_frame(frame), np.random.default_rng(0)
    for plane in noise.planes:
        plane[:] = generator.integers(256, size=plane.shape, dtype=np.uint8)
    wholes = np.array([convert(each, 'rgb24').to_ndarray() for each in (frame, like)])
    top, left = like.height // 8 * 2, like.width // 8 * 2
    # One crop with cut edges on all sides, and one that begins within a pair and runs to the end.
    for box in (
        Box(top, left, max(top, 2), max(left, 2)),
        Box(top + 1, left + 1, like.height - top - 1, like.width - left - 1),
    ):
        crops = YuvStack.of([noise, Picture.from_frame(like)], box).rgb()
        if not np.array_equal(
            crops, wholes[:, box.top :, box.left :][:, : box.height, : box.width]
        ):
            return False
    return True
