"""mmaction2's three ways to decode, and a reader that gives the pixels of each.

decord, PyAV and OpenCV each bundle their own FFmpeg. So PyAV's frames are compared with those of
the pipeline's library, once for each kind of picture, and that library decodes where they differ.
"""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmadapt._video.pipeline.decoder import FastVideo, UnsharedVideoError, Video, open_container
from mmadapt._video.pipeline.source import Source
from mmadapt._video.storage.yuv import Picture

_DECORD_CHUNK_FRAMES = 16
_SECOND_LOOK = 24

_same_pixels: dict[tuple, bool] = {}


class Backend:
    """``PyAVInit`` and ``PyAVDecode``, and the base of the other two."""

    opener, decoder, library = 'PyAVInit', 'PyAVDecode', 'av'
    rotates = False

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None

    def streams(self, container: Any) -> list[Any]:
        """The video streams that the library may read, the likeliest first."""
        return list(container.streams.video[:1])

    def may_err(self, video: FastVideo) -> bool:
        """Whether stock can get other frames of this file than those that it asks for."""
        return video.declared_frames != video.total_frames

    def read(self, source: Source, indices: list[int], *, seek: bool) -> Iterator[np.ndarray]:
        """The library's own frames. Without ``seek``, it reads from the start."""
        raise NotImplementedError


class Decord(Backend):
    opener, decoder, library = 'DecordInit', 'DecordDecode', 'decord'
    rotates = True

    def streams(self, container: Any) -> list[Any]:
        streams = list(container.streams.video)
        if len(streams) > 1:
            best = container.streams.best('video').index
            streams.sort(key=lambda stream: stream.index != best)
        return streams if len(streams) < 2 or self.is_installed else streams[:1]

    def may_err(self, video: FastVideo) -> bool:
        return not video.index.is_plain

    def read(self, source: Source, indices: list[int], *, seek: bool) -> Iterator[np.ndarray]:
        import decord

        # By default decord replaces a frame that it cannot decode with one asked for earlier.
        reader = decord.VideoReader(io.BytesIO(source.data), num_threads=1, fault_tol=1e-9)
        if seek:
            for start in range(0, len(indices), _DECORD_CHUNK_FRAMES):
                yield from reader.get_batch(indices[start : start + _DECORD_CHUNK_FRAMES]).asnumpy()
            return
        wanted = set(indices)
        for index in range(indices[-1] + 1):
            frame = reader.next()
            if index in wanted:
                yield frame.asnumpy()


class OpenCV(Backend):
    opener, decoder, library = 'OpenCVInit', 'OpenCVDecode', 'cv2'
    rotates = True

    def may_err(self, video: FastVideo) -> bool:
        # It seeks by time, at the mean frame rate.
        times = sorted(packet.pts or 0 for packet in video.index.packets)
        steps = np.diff(times) if len(times) > 1 else np.ones(1)
        return not video.index.is_plain or bool(steps.max() > 1.5 * steps.min())

    def read(self, source: Source, indices: list[int], *, seek: bool) -> Iterator[np.ndarray]:
        import cv2

        capture, wanted = cv2.VideoCapture(source.path), set(indices)
        for index in range(indices[-1] + 1):
            if not capture.grab():
                raise ValueError('OpenCV cannot decode a frame')
            if index in wanted:
                yield cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)


BACKENDS = (Decord(), Backend(), OpenCV())


class LibraryVideo:
    """One pass of the pipeline's own library over the frames of many epochs."""

    exact_pictures = False

    def __init__(self, backend: Backend, source: Source, counted: FastVideo) -> None:
        self._backend, self._source = backend, source
        self.total_frames, self.avg_fps = counted.total_frames, counted.avg_fps
        self.stock_may_differ = counted.stock_may_differ
        self.shape = next(self.frames([0]))[1].shape

    def frames(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        seek = not self.stock_may_differ
        return zip(indices, self._backend.read(self._source, indices, seek=seek))

    def pictures(self, indices: list[int]) -> Iterator[tuple[int, Picture]]:
        return ((index, Picture.from_rgb(image)) for index, image in self.frames(indices))


def open_video(source: Source, backend: Backend, *, match_stock: bool = False) -> Video:
    """The fastest reader of the file's true frames. Raises if there is none."""
    with open_container(source.data) as container:
        numbers = [stream.index for stream in backend.streams(container)]
        if len(numbers) == 1:
            video = FastVideo(container, container.streams[numbers[0]], rotate=backend.rotates)
        else:
            video = _stream_that_stock_reads(source, backend, numbers)
    video.stock_may_differ = backend.may_err(video)
    if video.stock_may_differ and match_stock:
        raise UnsharedVideoError(
            "match_decord=True asks for stock's frames, which depend on the request"
        )
    if backend.library == 'av':
        return video
    kind = (backend.library, *video.kind)
    same = _same_pixels.get(kind)
    if same is None and backend.is_installed:
        same = _matches(video, source, backend)
        if same is None:
            return video if video.is_planar else LibraryVideo(backend, source, video)
        _same_pixels[kind] = same
    return LibraryVideo(backend, source, video) if same is False else video


def _matches(video: FastVideo, source: Source, backend: Backend) -> bool | None:
    """Whether the pixels are the library's. None if they are, but too grey to speak for others."""
    indices = sorted({0, min(video.total_frames // 2, _SECOND_LOOK)})
    ours = dict(video.frames(indices))
    theirs = backend.read(source, indices, seek=False)
    if not all(np.array_equal(ours[index], next(theirs)) for index in indices):
        return False
    return any(np.mean(image[..., 0] != image[..., 2]) > 0.25 for image in ours.values()) or None


def _stream_that_stock_reads(source: Source, backend: Backend, numbers: list[int]) -> FastVideo:
    """Each version of FFmpeg ranks streams in its own way, so the pixels have to tell."""
    found = []
    for number in numbers:
        with open_container(source.data, quickly=False) as container:
            video = FastVideo(container, container.streams[number], rotate=backend.rotates)
        if _matches(video, source, backend) is not False:
            found.append(video)
    if len(found) != 1:
        raise UnsharedVideoError(f'it has {len(numbers)} video streams, and none stands out')
    return found[0]
