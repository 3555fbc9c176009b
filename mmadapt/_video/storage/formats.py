"""The ways in which a clip's frames are stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Encoded(NamedTuple):
    """A clip's bytes in pieces, the shape that they are stored under, and notes for decoding."""

    pieces: Sequence[np.ndarray] | np.ndarray
    shape: list[int]
    notes: dict[str, Any]


class Format(Protocol):
    """Turns RGB frames into bytes and back.

    Attributes:
        name: The hook's ``format``.
        exact: Whether decoding gives the same pixels.
        typical_ratio: Raw bytes over stored bytes, until records have been measured.
    """

    name: str
    exact: bool
    typical_ratio: int

    def encode(self, frames: Sequence[np.ndarray] | np.ndarray) -> Encoded: ...

    def decode(self, data: np.ndarray, shape: list[int], notes: dict[str, Any]) -> np.ndarray:
        """The frames, as one array of ``shape``."""


class Raw:
    name, exact, typical_ratio = 'raw', True, 1

    def encode(self, frames: Sequence[np.ndarray] | np.ndarray) -> Encoded:
        return Encoded(frames, [len(frames), *frames[0].shape], {})

    def decode(self, data: np.ndarray, shape: list[int], notes: dict[str, Any]) -> np.ndarray:
        return data.reshape(shape)


class Jpeg:
    name, exact, typical_ratio = 'jpeg', False, 12
    quality = 90

    def encode(self, frames: Sequence[np.ndarray] | np.ndarray) -> Encoded:
        import cv2

        options = [cv2.IMWRITE_JPEG_QUALITY, self.quality]
        images = (cv2.cvtColor(frame, cv2.COLOR_RGB2BGR) for frame in frames)
        jpegs = [cv2.imencode('.jpg', image, options)[1].ravel() for image in images]
        sizes = [jpeg.size for jpeg in jpegs]
        return Encoded(jpegs, [sum(sizes)], {'jpeg_bytes': sizes})

    def decode(self, data: np.ndarray, shape: list[int], notes: dict[str, Any]) -> np.ndarray:
        import cv2

        frames = np.empty(shape, np.uint8)
        starts = np.cumsum(notes['jpeg_bytes'][:-1], dtype=int)
        for frame, jpeg in zip(frames, np.split(data, starts)):
            image: Any = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
            cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=frame)
        return frames


FORMATS: dict[str, Format] = {'raw': Raw(), 'jpeg': Jpeg()}
