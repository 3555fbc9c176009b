"""Decoding many epochs' frames in one pass, with the pixels that decord would give.

decord's answer for a frame depends on which other frames were asked for when a file has an edit
list, open GOPs, intra refresh, or B-frames in AVI. Such a file has no "frame 17" to share between
epochs, so ``open_video`` gives no reader for it, and the caller asks decord as mmaction2 does.
"""

from __future__ import annotations

import bisect
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

_IDR_SLICE = 5
_DECORD_CHUNK_FRAMES = 16
# An MP4's header says all that is needed, so FFmpeg can skip decoding frames to find out.
_TRUST_THE_HEADER = {'probesize': '32', 'skip_frame': 'all'}

# Whether this process's PyAV converts each kind of picture to the same RGB as its decord.
_same_pixels: dict[tuple, bool] = {}


def decord_reader(data: bytes, num_threads: int, **options: Any) -> Any:
    import decord

    return decord.VideoReader(io.BytesIO(data), num_threads=num_threads, **options)


def open_video(data: bytes, num_threads: int) -> FastVideo | DecordVideo | None:
    """The fastest reader whose frames do not depend on the request, if there is one."""
    import av

    is_mp4 = data[4:8] == b'ftyp'
    options = dict(_TRUST_THE_HEADER) if is_mp4 else {}
    with av.open(io.BytesIO(data), 'r', options=options, metadata_errors='ignore') as container:
        if len(container.streams.video) != 1:
            return None
        stream = container.streams.video[0]
        packets: list[Any] = [packet for packet in container.demux(stream) if packet.size]
        times = [packet.pts for packet in packets]
        if (
            not packets
            or None in times
            or len(set(times)) < len(times)
            or not packets[0].is_keyframe
            or any(packet.is_discard or packet.is_corrupt for packet in packets)
            or stream.frames not in (0, len(packets))
        ):
            return None
        codec = stream.codec_context
        if codec.name == 'h264' and 'avi' not in container.format.name:
            if not _has_closed_gops(packets, codec.extradata):
                return None
            if is_mp4 and stream.frames:
                video = FastVideo(stream, packets)
                if video.matches_decord(data):
                    return video
        elif not _plays_in_order(codec, packets):
            return None
    return DecordVideo(data, num_threads)


def _has_closed_gops(packets: list[Any], extradata: bytes | None) -> bool:
    """Whether each keyframe is an IDR picture, shown after all before it and before all after."""
    if not extradata or len(extradata) < 5 or extradata[0] != 1:
        return False
    length_bytes = (extradata[4] & 3) + 1
    starts = [position for position, packet in enumerate(packets) if packet.is_keyframe]
    latest = packets[0].pts - 1
    for start, stop in zip(starts, [*starts[1:], len(packets)]):
        times = [packet.pts for packet in packets[start:stop]]
        if not latest < times[0] == min(times) or not _is_idr(packets[start], length_bytes):
            return False
        latest = max(times)
    return True


def _is_idr(packet: Any, length_bytes: int) -> bool:
    data = memoryview(packet)
    position = 0
    while position + length_bytes < len(data):
        if data[position + length_bytes] & 0x1F == _IDR_SLICE:
            return True
        position += length_bytes + int.from_bytes(data[position : position + length_bytes], 'big')
    return False


def _plays_in_order(codec: Any, packets: list[Any]) -> bool:
    """Whether each packet is the next frame: VP9, and MPEG-4 with no B-frames or dropped frames."""
    steps = {after.pts - before.pts for before, after in zip(packets, packets[1:])}
    if codec.name == 'vp9':
        return min(steps, default=1) > 0
    # A packet of a few bytes is a placeholder, which yields no picture.
    all_coded = all(packet.size > 8 for packet in packets)
    return codec.name == 'mpeg4' and not codec.has_b_frames and len(steps) <= 1 and all_coded


class DecordVideo:
    """One pass of decord over the frames of many epochs."""

    def __init__(self, data: bytes, num_threads: int) -> None:
        # By default decord replaces a frame that it cannot decode with one asked for earlier.
        self._reader = decord_reader(data, num_threads, fault_tol=1e-9)
        self.total_frames = len(self._reader)
        self.avg_fps = self._reader.get_avg_fps()
        self.shape = self._reader[0].shape

    def frames(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, len(indices), _DECORD_CHUNK_FRAMES):
            chunk = indices[start : start + _DECORD_CHUNK_FRAMES]
            yield from zip(chunk, self._reader.get_batch(chunk).asnumpy())


class FastVideo:
    """H.264 through PyAV: it skips the frames that nothing wanted refers to, and converts few."""

    def __init__(self, stream: Any, packets: list[Any]) -> None:
        from av.video.reformatter import VideoReformatter

        self._packets = packets
        self._codec = stream.codec_context
        self._codec.thread_count = 1
        # Concealed damage would look different from decord's, so it has to raise.
        self._codec.options = {'err_detect': 'explode'}
        self._reformatter = VideoReformatter()
        self._reformat_options = {'threads': 1} if _reformat_takes_threads() else {}
        self._by_time = sorted(range(len(packets)), key=lambda position: packets[position].pts)
        self._keyframes = [at for at, packet in enumerate(packets) if packet.is_keyframe]
        self._first = next(self._decode([0]))[1]
        self._kind = _kind_of(self._first)
        self.total_frames = len(packets)
        self.avg_fps = float(stream.average_rate)
        self.shape = (self._first.height, self._first.width, 3)

    def frames(self, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """The RGB frames at these sorted, distinct indices. Raises if one cannot be decoded."""
        for index, frame in self._decode(indices):
            if _kind_of(frame) != self._kind:
                raise ValueError('the picture format changes within the video')
            rgb = self._reformatter.reformat(frame, format='rgb24', **self._reformat_options)
            yield index, rgb.to_ndarray()

    def matches_decord(self, data: bytes) -> bool:
        """Compare with decord, once per kind of picture: the two bundle different FFmpegs."""
        first = self._first
        if first.rotation or first.format.name not in ('yuv420p', 'yuvj420p'):
            return False
        if self._kind not in _same_pixels:
            reader = decord_reader(data, 1)
            for index in (0, self.total_frames // 2):
                ours = next(self.frames([index]))[1]
                same = np.array_equal(ours, reader[index].asnumpy())
                # A black or grey frame says nothing about the colour conversion of other videos.
                if not same or np.mean(ours[..., 0] != ours[..., 2]) > 0.25:
                    _same_pixels[self._kind] = same
                    break
        return _same_pixels.get(self._kind, True)

    def _decode(self, indices: list[int]) -> Iterator[tuple[int, Any]]:
        wanted = {self._packets[self._by_time[index]].pts: index for index in indices}
        last_of_gop: dict[int, int] = {}
        for position in sorted(self._by_time[index] for index in indices):
            last_of_gop[self._keyframes[bisect.bisect(self._keyframes, position) - 1]] = position
        for start, last in last_of_gop.items():
            if self._codec.is_open:
                self._codec.flush_buffers()
            for packet in [*self._packets[start : last + 1], None]:
                needed = packet is None or packet.pts in wanted
                self._codec.skip_frame = 'DEFAULT' if needed else 'NONREF'
                for frame in self._codec.decode(packet):
                    if frame.is_corrupt:
                        raise ValueError('the video is damaged')
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), frame
        if wanted:
            raise ValueError('the decoder dropped a frame')


def _kind_of(frame: Any) -> tuple:
    layout = frame.width, frame.height, frame.format.name, frame.interlaced_frame
    return (*layout, frame.colorspace, frame.color_range, frame.rotation)


def _reformat_takes_threads() -> bool:
    """PyAV 17 began to start a thread per core for each conversion, unless told not to."""
    import av

    return int(av.__version__.partition('.')[0]) >= 17
