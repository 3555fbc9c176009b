"""Which packet holds which frame, and where decoding may begin, found without decoding.

Frame n is the n-th that a decoder gives when it reads the file from its start.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

_H264_IDR, _H264_SEI, _RECOVERY_POINT = 5, 6, 6
_HEVC_BROKEN_LINK, _HEVC_IDR, _HEVC_CLEAN_ACCESS = (16, 17, 18), (19, 20), 21


class PacketIndex:
    """The packets of a video stream.

    Attributes:
        packets: All of them, in the order of decoding.
        shown: The position of each frame's packet. None if only decoding tells, as in AVI, whose
            timestamps do not follow reordered frames.
        starts: The positions from which all that is shown later decodes exactly.
        is_plain: Whether a keyframe's time and number say all about seeking, as decord assumes.
        can_skip: Whether the decoder may drop the frames that it takes for unreferenced.
        has_recovery_points: Whether it is H.264 with open GOPs.
    """

    def __init__(self, container: Any, stream: Any) -> None:
        self.packets: list[Any] = [packet for packet in container.demux(stream) if packet.size]
        self.shown: list[int] | None = None
        self.starts = [0]
        self.is_plain = self.can_skip = self.has_recovery_points = False
        packets, codec = self.packets, stream.codec_context
        times = self._times = [packet.pts for packet in packets]
        if not packets or None in times or len(set(times)) < len(times):
            return
        self.keyframes = [at for at, packet in enumerate(packets) if packet.is_keyframe]
        timed = any(name in container.format.name for name in ('mp4', 'matroska'))
        if timed and (length_bytes := _length_bytes(codec)):
            entries = {at: _entry(codec.name, packets[at], length_bytes) for at in self.keyframes}
        elif _plays_in_order(codec, packets):
            entries = dict.fromkeys(self.keyframes, 'closed')
        else:
            return
        self.has_recovery_points = codec.name == 'h264' and 'open' in entries.values()
        shown = [at for at, packet in enumerate(packets) if not packet.is_discard]
        shown.sort(key=times.__getitem__)
        # Frames that refer to a part which was cut off have a packet, but are never shown.
        if not entries.get(0) or 'broken' in entries.values() or not shown:
            return
        if times[shown[0]] < times[0] or any(packet.is_corrupt for packet in packets):
            return
        self.shown = shown
        self.starts = [at for at, entry in entries.items() if entry]
        self.is_plain = (
            stream.frames in (0, len(packets))
            and len(shown) == len(packets)
            and set(entries.values()) == {'closed'}
            and all(shown[at] == at for at in self.keyframes)
        )
        # In HEVC with temporal layers, a frame marked as unreferenced may serve a higher layer.
        one_layer = codec.name == 'hevc' and codec.extradata[21] >> 3 & 7 == 1
        self.can_skip = codec.name == 'h264' or one_layer

    def runs(self, positions: list[int]) -> list[range]:
        """The stretches of packets to decode, each from a start, for these packets' frames."""
        runs: list[range] = []
        for start, position in sorted((self._start_for(at), at) for at in positions):
            if runs and start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, position + 1))
            else:
                runs.append(range(start, position + 1))
        return runs

    def _start_for(self, position: int) -> int:
        at = bisect.bisect(self.starts, position) - 1
        # In an open GOP, a frame shown before its keyframe refers to the GOP before.
        while at and self._times[self.starts[at]] > self._times[position]:
            at -= 1
        return self.starts[at]

    def longest_detour(self) -> int:
        """How many more packets a frame may need here than in a reader that trusts keyframes."""
        if self.shown is None:
            return len(self.packets)
        ours, theirs = (
            max(stop - start for start, stop in zip(starts, [*starts[1:], len(self.packets)]))
            for starts in (self.starts, self.keyframes)
        )
        return ours - theirs


def _length_bytes(codec: Any) -> int:
    """The size of the length before each NAL unit, from the avcC or hvcC box. 0 without one."""
    at = {'h264': 4, 'hevc': 21}.get(codec.name)
    header = codec.extradata or b''
    return (header[at] & 3) + 1 if at and len(header) > at and header[0] == 1 else 0


def _units(packet: Any, length_bytes: int) -> Iterator[memoryview]:
    data = memoryview(packet)
    while len(data) > length_bytes:
        stop = length_bytes + int.from_bytes(data[:length_bytes], 'big')
        if stop > length_bytes:
            yield data[length_bytes:stop]
        data = data[stop:]


def _entry(codec: str, packet: Any, length_bytes: int) -> str:
    """What a keyframe begins: a 'closed' or an 'open' GOP, a 'broken' link, or ('') nothing."""
    entry = ''
    for unit in _units(packet, length_bytes):
        if codec == 'hevc':
            kind = unit[0] >> 1 & 0x3F
            if kind in _HEVC_BROKEN_LINK:
                return 'broken'
            if kind in (*_HEVC_IDR, _HEVC_CLEAN_ACCESS):
                return 'closed' if kind in _HEVC_IDR else 'open'
        elif unit[0] & 0x1F == _H264_IDR:
            return 'closed'
        elif unit[0] & 0x1F == _H264_SEI and len(unit) > 3 and unit[1] == _RECOVERY_POINT:
            # Two bits: the picture is whole at once (unlike with intra refresh), and exact.
            entry = 'open' if unit[3] >> 6 == 0b11 else ''
    return entry


def _plays_in_order(codec: Any, packets: list[Any]) -> bool:
    """Whether each packet is the next frame: VP9, and MPEG-4 with no B-frames or dropped frames."""
    steps = {after.pts - before.pts for before, after in zip(packets, packets[1:])}
    if codec.name in ('vp9', 'mjpeg'):
        return min(steps, default=1) > 0
    # A packet of a few bytes is a placeholder, which yields no picture.
    all_coded = all(packet.size > 8 for packet in packets)
    return codec.name == 'mpeg4' and not codec.has_b_frames and len(steps) <= 1 and all_coded
