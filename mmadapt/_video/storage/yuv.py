"""Frames as decoders give them: 8-bit YUV 4:2:0, which takes half the bytes of RGB.

FFmpeg turns such a frame into RGB one pixel at a time, so a crop on even coordinates converts to
the very pixels that the whole frame would give there. The decoder checks that it does.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

PLANAR_FORMATS = ('yuv420p', 'yuvj420p')
# PyAV 17 drops rows from a buffer whose picture's height is not a multiple of this.
MIN_ROWS = 4
_FULL_RANGE = 2
# FFmpeg's vector code takes 16 pixels at a time, and may read a little past the last of them.
_COLUMNS_PER_STEP = 16
_SLACK_BYTES = 64


class Colour(NamedTuple):
    """FFmpeg's numbers for the colour matrix and the range of values."""

    space: int
    range: int


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def convert(frame: Any, format: str) -> Any:
    """A PyAV frame in another pixel format."""
    import av
    from av.video.reformatter import VideoReformatter

    # PyAV 17 began to start a thread per core for each conversion, unless told not to.
    options: Any = {'threads': 1} if int(av.__version__.partition('.')[0]) >= 17 else {}
    return VideoReformatter().reformat(frame, format=format, **options)


def planes_of(frame: Any) -> list[np.ndarray]:
    """Views of the planes of a PyAV frame with a byte per value."""
    return [
        np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
        for plane in frame.planes
    ]


class Picture(NamedTuple):
    """One frame. Its colour planes are half as large as the first, rounded up."""

    planes: Sequence[np.ndarray]
    colour: Colour

    @classmethod
    def from_frame(cls, frame: Any) -> Picture:
        full = frame.format.name == 'yuvj420p'
        colour = Colour(int(frame.colorspace), _FULL_RANGE if full else int(frame.color_range))
        return cls(planes_of(frame), colour)

    @classmethod
    def from_rgb(cls, image: np.ndarray) -> Picture:
        """Lossy. The result has JPEG's colours: BT.601, at full range."""
        import cv2

        luma, red, blue = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
        half = _half(luma.shape[1]), _half(luma.shape[0])
        chroma = [cv2.resize(plane, half, interpolation=cv2.INTER_AREA) for plane in (blue, red)]
        return cls([luma, *chroma], Colour(5, _FULL_RANGE))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.planes[0].shape

    def resized(self, height: int, width: int, interpolation: str) -> Picture:
        """Lossy, beside resizing in RGB."""
        import cv2
        from mmcv.image.geometric import cv2_interp_codes

        resize: Any = partial(cv2.resize, interpolation=cv2_interp_codes[interpolation])
        luma, *chroma = self.planes
        scale: dict[str, Any] = dict(dsize=(_half(width), _half(height)))
        if (height % 2 or width % 2) and not (luma.shape[0] % 2 or luma.shape[1] % 2):
            # The last colour sample hangs half over the edge. Stretching the plane to fit would
            # shift the colours, so give OpenCV the factors, nudged so that it rounds the size up.
            fy, fx = np.divide((height, width), luma.shape) + 1e-9
            scale = dict(dsize=None, fx=fx, fy=fy)
        planes = [resize(luma, (width, height)), *(resize(plane, **scale) for plane in chroma)]
        return Picture(planes, self.colour)

    def rgb(self) -> np.ndarray:
        return YuvStack.of([self]).rgb()[0]


class YuvStack:
    """The same part of several frames, one below the other, so that one call serves them all.

    Args:
        shape: The number of frames, and the height and width of each with its margins.
        box: Where the part lies within those margins.
        colour: The frames' colours.

    Attributes:
        data: The three planes, one after another.
        planes: Views of them, as frames x height x width.
    """

    def __init__(self, shape: Sequence[int], box: Box, colour: Colour) -> None:
        self.shape, self.box, self.colour = tuple(shape), box, colour
        count, height, width = shape
        size = count * height * width
        self.data = np.empty(size * 3 // 2 + _SLACK_BYTES, np.uint8)[:-_SLACK_BYTES]
        chroma = self.data[size:].reshape(2, count, height // 2, width // 2)
        self.planes = [self.data[:size].reshape(self.shape), *chroma]

    @classmethod
    def of(
        cls, pictures: Sequence[Picture], box: Box | None = None, rows: int = MIN_ROWS
    ) -> YuvStack:
        """Crop the pictures. Each gets a multiple of ``rows`` rows."""
        box = box or Box(0, 0, *pictures[0].shape)
        inner = Box(box.top % 2, box.left % 2, box.height, box.width)
        height, width = _round_up(inner.top + box.height, 2), _round_up(inner.left + box.width, 2)
        shape = len(pictures), _round_up(height, rows), _round_up(width, _COLUMNS_PER_STEP)
        stack = cls(shape, inner, pictures[0].colour)
        for number, (target, step) in enumerate(zip(stack.planes, (1, 2, 2))):
            top, left = (box.top - inner.top) // step, (box.left - inner.left) // step
            part = np.s_[top : top + height // step, left : left + width // step]
            bottom, right = pictures[0].planes[number][part].shape
            for frame, picture in zip(target, pictures):
                frame[:bottom, :right] = picture.planes[number][part]
            # A margin that repeats the edge costs a codec next to nothing.
            target[:, :bottom, right:] = target[:, :bottom, right - 1 : right]
            target[:, bottom:] = target[:, bottom - 1 : bottom]
        return stack

    def frame(self, format: str = 'yuv420p') -> Any:
        """All of it as one tall PyAV frame, over the same memory."""
        import av

        return av.VideoFrame.from_numpy_buffer(self.data.reshape(-1, self.shape[2]), format)

    def fill_from(self, frame: Any) -> None:
        for target, plane in zip(self.planes, planes_of(frame)):
            target.reshape(plane.shape)[:] = plane

    def rgb(self) -> np.ndarray:
        """The crops, as frames x height x width x 3."""
        frame = self.frame('yuvj420p' if self.colour.range == _FULL_RANGE else 'yuv420p')
        frame.colorspace, frame.color_range = self.colour
        top, left, height, width = self.box
        frames = convert(frame, 'rgb24').to_ndarray().reshape(*self.shape, 3)
        return frames[:, top : top + height, left : left + width]


def _half(length: int) -> int:
    return (length + 1) // 2


def _round_up(length: int, step: int) -> int:
    return -(-length // step) * step
