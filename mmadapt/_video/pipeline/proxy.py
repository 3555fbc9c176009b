"""A proxy: a video encoded once more, small and quick to seek.

Each GOP is a keyframe and two P-frames, with seven B-frames before each P-frame. Nothing refers to
a B-frame, so any frame takes at most four to decode. There is no container to parse.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from mmadapt._video.pipeline.decoder import Video
from mmadapt._video.storage.formats import packet_of
from mmadapt._video.storage.yuv import Colour, Picture, planes_of

ENCODER = 'libx264'
# CABAC and deblocking would save some space, but every read would pay for them.
_X264 = (
    'keyint=17:scenecut=0:bframes=7:b-adapt=0:b-pyramid=none:ref=1:cabac=0:no-deblock=1:'
    'weightp=0:weightb=0:aq-mode=0:cpu-independent=1'
)
# Quality is spent per frame, whatever the video's own rate.
_NOMINAL_RATE = 30
TYPICAL_BYTES_PER_PIXEL = 0.035


def encoder_options(quality: int) -> dict[str, str]:
    crf = min(51, 17 + (100 - quality) / 2)
    return {'preset': 'superfast', 'crf': f'{crf:g}', 'x264-params': _X264}


def encode(
    video: Video, pictures: Iterable[Picture], quality: int
) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The packets of a proxy of ``video``, whose frames are ``pictures``, and notes on them."""
    import av

    pictures = iter(pictures)
    first = next(pictures)
    height, width = (length + length % 2 for length in first.shape)
    encoder: Any = av.CodecContext.create(ENCODER, 'w')
    encoder.height, encoder.width, encoder.pix_fmt = height, width, 'yuv420p'
    encoder.framerate, encoder.time_base = Fraction(_NOMINAL_RATE), Fraction(1, _NOMINAL_RATE)
    encoder.thread_count, encoder.options = 1, encoder_options(quality)
    packets = []
    frame = av.VideoFrame(width, height, 'yuv420p')  # x264 copies what it is given.
    targets = planes_of(frame)
    for frame.pts, picture in enumerate(itertools.chain([first], pictures)):
        for target, plane in zip(targets, picture.planes):
            rows, columns = plane.shape
            target[:rows, :columns] = plane
            if target.shape != plane.shape:
                target[:rows, columns:] = plane[:, -1:]
                target[rows:] = target[rows - 1]
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    return [np.frombuffer(packet, np.uint8) for packet in packets], dict(
        codec='h264',
        shape=[len(packets), *first.shape],
        colour=first.colour,
        source_shape=video.shape,
        avg_fps=video.avg_fps,
        packet_bytes=[packet.size for packet in packets],
        packet_frames=[packet.pts for packet in packets],
        keyframes=[at for at, packet in enumerate(packets) if packet.is_keyframe],
    )


class ProxyVideo:
    """Stands for the source video. Its frames may be resized already; ``shape`` is the source's."""

    exact_pictures = True

    def __init__(self, data: np.ndarray, notes: dict[str, Any], stock_may_differ: bool) -> None:
        self._data, self._notes = data, notes
        self.total_frames, self.avg_fps = notes['shape'][0], notes['avg_fps']
        self.shape = tuple(notes['source_shape'])
        self.stock_may_differ = stock_may_differ

    def frames(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        return ((index, picture.rgb()) for index, picture in self.pictures(indices))

    def pictures(self, indices: list[int]) -> Iterator[tuple[int, Picture]]:
        import av

        _, height, width = self._notes['shape']
        colour, wanted = Colour(*self._notes['colour']), set(indices)
        decoder: Any = av.CodecContext.create('h264', 'r')
        decoder.thread_count = 1
        # Each GOP begins afresh by itself. A flush would make the decoder rebuild its tables.
        packets = itertools.chain(*self._gops(wanted), [None])
        for frame in itertools.chain.from_iterable(map(decoder.decode, packets)):
            if frame.pts in wanted:
                luma, *chroma = planes_of(frame)
                yield frame.pts, Picture([luma[:height, :width], *chroma], colour)

    def _gops(self, wanted: set[int]) -> Iterator[list[Any]]:
        """In each GOP, the wanted frames' packets and those that they refer to."""
        numbers, keyframes = self._notes['packet_frames'], self._notes['keyframes']
        offsets = [0, *itertools.accumulate(self._notes['packet_bytes'])]
        for start, stop in zip(keyframes, [*keyframes[1:], len(numbers)]):
            if wanted.isdisjoint(numbers[start:stop]):
                continue
            while numbers[stop - 1] not in wanted:
                stop -= 1
            packets, latest = [], -1
            for at in range(start, stop):
                # Only a B-frame is shown before one that was decoded earlier.
                if numbers[at] > latest or numbers[at] in wanted:
                    packets.append(packet_of(self._data[offsets[at] : offsets[at + 1]]))
                    packets[-1].pts = numbers[at]
                latest = max(latest, numbers[at])
            yield packets
