"""Things that take a reader's or a frame's place, to learn what the user's transforms want."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mmadapt._video.storage.yuv import Box


class FrameNumber(NamedTuple):
    """Stands for a frame that is not decoded yet."""

    number: int
    shape: tuple[int, ...]


class FrameRecorder:
    """Stands for a decord reader, and answers with ``FrameNumber``s."""

    def __init__(self, video: Any) -> None:
        self._numbers = range(video.total_frames)
        self._shape = video.shape

    def get_batch(self, indices: np.ndarray) -> SimpleNamespace:
        frames = [FrameNumber(self._numbers[index], self._shape) for index in indices.tolist()]
        return SimpleNamespace(asnumpy=lambda: frames)


def decode_by_number(results: dict) -> dict:
    """Sets what ``PyAVDecode`` and ``OpenCVDecode`` do, from a ``FrameRecorder``."""
    if results['frame_inds'].ndim != 1:
        results['frame_inds'] = np.squeeze(results['frame_inds'])
    frames = results['video_reader'].get_batch(results['frame_inds']).asnumpy()
    shape = frames[0].shape[:2]
    return dict(results, imgs=frames, original_shape=shape, img_shape=shape, video_reader=None)


class CropRecorder:
    """Stands for a frame, and remembers which part of it slicing has left."""

    def __init__(self, rows: range, columns: range) -> None:
        self._rows, self._columns = rows, columns
        self.shape = len(rows), len(columns), 3
        self.box = Box(rows.start, columns.start, len(rows), len(columns))

    def __getitem__(self, part: tuple[slice, slice]) -> CropRecorder:
        return CropRecorder(self._rows[part[0]], self._columns[part[1]])
