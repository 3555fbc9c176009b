"""The benchmarks' videos, and what people turn videos into today to load them faster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import cv2
import numpy as np

SIZES = {256: (340, 256), 720: (1280, 720)}
_CUT_FRAMES = 45


def find_clips(folder: Path, height: int) -> list[Path]:
    """The videos in ``folder`` whose short side is ``height``."""
    clips = []
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in ('.mp4', '.mkv', '.webm', '.avi', '.mov'):
            with av.open(str(path)) as container:
                stream = container.streams.video[0]
                if min(stream.width, stream.height) == height:
                    clips.append(path.resolve())
    if not clips:
        raise SystemExit(f'{folder} has no video whose short side is {height}.')
    return clips


def write_video(
    path: Path, frames: Iterable[av.VideoFrame], codec: str = 'libx264', **options: str
) -> Path:
    with av.open(str(path), 'w') as container:
        stream = container.add_stream(codec, rate=30, options=options)
        stream.codec_context.thread_count = 1
        for number, frame in enumerate(frames):
            if not number:
                stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, 'yuv420p'
            frame.pts, frame.time_base, frame.pict_type = number, 1 / stream.codec_context.rate, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_clip(path: Path, height: int) -> Path:
    """Ten seconds of a camera drifting over a texture, with x264's defaults."""
    width = SIZES[height][0]
    random = np.random.default_rng(0)
    octaves = [random.normal(size=(cells, cells, 3)).astype(np.float32) for cells in (6, 30, 200)]
    texture = sum(cv2.resize(octave, (2 * width, 2 * width)) for octave in octaves)
    texture = np.clip(128 + 35 * texture, 0, 255).astype(np.uint8)

    def frames() -> Iterator[av.VideoFrame]:
        for number in range(300):
            camera = cv2.getRotationMatrix2D((width, width), number / 10, 1 + number / 1000)
            camera[:, 2] -= width / 2
            image = cv2.warpAffine(texture, camera, (width, height))
            yield av.VideoFrame.from_ndarray(image, format='rgb24')

    return write_video(path, frames())


def _frames(clip: Path, short_side: int | None = None) -> Iterator[av.VideoFrame]:
    with av.open(str(clip)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        scale = short_side / min(stream.width, stream.height) if short_side else 1
        width, height = (2 * round(side * scale / 2) for side in (stream.width, stream.height))
        reformatter = av.video.reformatter.VideoReformatter()
        for frame in container.decode(stream):
            yield reformatter.reformat(frame, width, height)


def as_hevc(clip: Path, path: Path) -> Path:
    """With x265's defaults, which include open GOPs."""
    return write_video(path, _frames(clip), 'libx265', **{'x265-params': 'log-level=none'})


def as_cut(clip: Path, path: Path) -> Path:
    """What ``ffmpeg -ss 1.5 -i CLIP -c copy`` gives: an edit list hides the first frames."""
    with av.open(str(clip)) as whole, av.open(str(path), 'w') as part:
        source = whole.streams.video[0]
        stream = part.add_stream_from_template(source)
        shift = int(_CUT_FRAMES / source.average_rate / source.time_base)
        for packet in whole.demux(source):
            if packet.size:
                packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
                packet.stream = stream
                part.mux(packet)
    return path


def as_short_gop(clip: Path, path: Path) -> Path:
    """As mmaction2's resize_videos.py has it with ``--dense``: 256 pixels high, and ``-g 16``."""
    return write_video(path, _frames(clip, 256), g='16')


def as_frames(clip: Path, folder: Path) -> Path:
    """A JPEG file for each frame, 256 pixels high, at OpenCV's default quality."""
    folder.mkdir()
    for number, frame in enumerate(_frames(clip, 256), start=1):
        cv2.imwrite(str(folder / f'img_{number:05}.jpg'), frame.to_ndarray(format='bgr24'))
    return folder
