"""The formats that a user chooses among, and how a record holds a clip's frames."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmadapt._video.storage.yuv import MIN_ROWS, Box, Colour, YuvStack, convert

DEFAULT_QUALITY = 90
_MAX_JPEG_ROWS = 32768

Frames = YuvStack | np.ndarray | Sequence[np.ndarray]


class Codec(Enum):
    NONE = 'none'
    LOSSLESS = 'magicyuv'  # smaller and faster on such crops than FFVHuff or Ut Video
    JPEG = 'jpeg'

    @property
    def typical_ratio(self) -> float:
        """Plain bytes over stored bytes, until records have been measured."""
        return {'none': 1, 'magicyuv': 2.5, 'jpeg': 6}[self.value]


class Traits(NamedTuple):
    """All that tells one format from another. Other modules ask for these, never for its name."""

    codecs: tuple[Codec, ...]  # a sample's: the first, or the last if the budget is tight
    is_exact: bool = False
    makes_proxies: bool = False  # and stores no samples
    halves_colour: bool = False  # of frames in RGB too
    rows: int = MIN_ROWS  # each frame in YUV is padded to a multiple of this


# The estimate measures the others' errors against the first, so that one is exact.
FORMATS = {
    'raw': Traits((Codec.NONE, Codec.LOSSLESS), is_exact=True),
    # A JPEG block of a colour plane covers 16 rows, and should not span two frames.
    'jpeg': Traits((Codec.JPEG,), halves_colour=True, rows=16),
    'proxy': Traits((Codec.NONE,), makes_proxies=True),
}


class Format(NamedTuple):
    """The hook's ``format`` and ``quality``. A namespace's digest covers each field."""

    name: str = 'raw'
    quality: int = DEFAULT_QUALITY

    @property
    def traits(self) -> Traits:
        return FORMATS[self.name]


class Clip(NamedTuple):
    """The frames of a sample, and the other results that its transforms set, as plain values.

    ``unfinished`` says that the last resize and the flips after it have yet to run.
    """

    frames: Frames
    fields: dict[str, Any]
    unfinished: bool = False

    @property
    def plain_bytes(self) -> int:
        if isinstance(self.frames, YuvStack):
            return self.frames.data.size
        return len(self.frames) * self.frames[0].size


Encoded = tuple[list[np.ndarray], dict[str, Any]]


class Coder(Protocol):
    """How one ``Codec`` turns frames into bytes and back."""

    def encode(self, frames: Frames, quality: int) -> Encoded:
        """The bytes in pieces, and notes for ``decode``."""

    def decode(self, data: np.ndarray, notes: dict[str, Any], stack: YuvStack | None) -> Frames:
        """``stack`` is there to be filled if the frames were in YUV. Otherwise they are RGB."""


class _Plain:
    def encode(self, frames: Frames, quality: int) -> Encoded:
        return [frames.data] if isinstance(frames, YuvStack) else list(frames), {}

    def decode(self, data: np.ndarray, notes: dict[str, Any], stack: YuvStack | None) -> Frames:
        if stack is None:
            return data.reshape(notes['shape'])
        stack.data[:] = data
        return stack


class _Lossless:
    def encode(self, frames: Frames, quality: int) -> Encoded:
        import av

        if isinstance(frames, YuvStack):
            tall = frames.frame()
        else:
            frames = np.array(frames)
            image = frames.reshape(-1, *frames.shape[2:])
            tall = convert(av.VideoFrame.from_ndarray(image, 'rgb24'), 'gbrp')
        encoder: Any = av.CodecContext.create(Codec.LOSSLESS.value, 'w')
        encoder.width, encoder.height, encoder.pix_fmt = tall.width, tall.height, tall.format.name
        encoder.time_base, encoder.thread_count = Fraction(1), 1
        encoder.options = {'pred': 'gradient'}
        (packet,) = encoder.encode(tall) + encoder.encode(None)
        return [np.frombuffer(packet, np.uint8)], dict(pixels_xxh3=_pixel_hash(frames))

    def decode(self, data: np.ndarray, notes: dict[str, Any], stack: YuvStack | None) -> Frames:
        import av

        shape = notes['shape']
        decoder: Any = av.CodecContext.create(Codec.LOSSLESS.value, 'r')
        decoder.width, decoder.height, decoder.thread_count = shape[2], shape[0] * shape[1], 1
        (tall,) = decoder.decode(packet_of(data))
        frames: Any = stack
        if stack is None:
            rgb = np.ascontiguousarray(convert(tall, 'rgb24').to_ndarray())
            frames = rgb.reshape(shape)
        else:
            stack.fill_from(tall)
        if _pixel_hash(frames) != notes['pixels_xxh3']:
            raise ValueError('the lossless codec has changed the pixels')
        return frames


class _Jpeg:
    def encode(self, frames: Frames, quality: int) -> Encoded:
        import cv2

        if isinstance(frames, YuvStack):
            images = _grey_images(frames)
        else:
            images = [cv2.cvtColor(frame, cv2.COLOR_RGB2BGR) for frame in frames]
        options = [cv2.IMWRITE_JPEG_QUALITY, quality]
        jpegs = [cv2.imencode('.jpg', image, options)[1].ravel() for image in images]
        return jpegs, dict(jpeg_bytes=[jpeg.size for jpeg in jpegs])

    def decode(self, data: np.ndarray, notes: dict[str, Any], stack: YuvStack | None) -> Frames:
        import cv2

        jpegs = np.split(data, np.cumsum(notes['jpeg_bytes'][:-1], dtype=int))
        if stack is None:
            images: list[Any] = [cv2.imdecode(jpeg, cv2.IMREAD_COLOR) for jpeg in jpegs]
            frames = np.empty((len(images), *images[0].shape), np.uint8)
            for frame, image in zip(frames, images):
                cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=frame)
            return frames
        for plane, jpeg in zip(_grey_images(stack), jpegs):
            plane[:] = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
        return stack


_CODERS: dict[Codec, Coder] = {
    Codec.NONE: _Plain(),
    Codec.LOSSLESS: _Lossless(),
    Codec.JPEG: _Jpeg(),
}


def encode(clip: Clip, codec: Codec, quality: int) -> Encoded:
    """A clip's bytes in pieces, and what ``decode`` needs to know besides."""
    frames = clip.frames
    notes: dict[str, Any] = dict(codec=codec.value, fields=clip.fields, unfinished=clip.unfinished)
    if isinstance(frames, YuvStack):
        notes.update(shape=frames.shape, box=frames.box, colour=frames.colour)
    else:
        notes.update(shape=[len(frames), *frames[0].shape])
    pieces, own_notes = _CODERS[codec].encode(frames, quality)
    return pieces, {**notes, **own_notes}


def decode(data: np.ndarray, notes: dict[str, Any]) -> Clip:
    """The clip, with RGB frames. Raises ValueError if an exact one does not come back exactly."""
    stack = None
    if 'colour' in notes:
        stack = YuvStack(notes['shape'], Box(*notes['box']), Colour(*notes['colour']))
    frames = _CODERS[Codec(notes['codec'])].decode(data, notes, stack)
    rgb = frames.rgb() if isinstance(frames, YuvStack) else frames
    return Clip(rgb, notes['fields'], notes['unfinished'])


def _grey_images(stack: YuvStack) -> list[np.ndarray]:
    """Views of the planes. As grey images they skip JPEG's own colour conversion."""
    luma = stack.planes[0].reshape(-1, stack.shape[2])
    chroma = stack.data[luma.size :].reshape(-1, stack.shape[2] // 2)
    return [
        image[top : top + _MAX_JPEG_ROWS]
        for image in (luma, chroma)
        for top in range(0, len(image), _MAX_JPEG_ROWS)
    ]


def packet_of(data: np.ndarray) -> Any:
    """A copy in a packet of FFmpeg's own, which has the padding that decoders read into."""
    import av

    packet = av.Packet(data.size)
    packet.update(data.data)  # type: ignore[arg-type]
    return packet


def _pixel_hash(frames: YuvStack | np.ndarray) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest((frames.data if isinstance(frames, YuvStack) else frames).data)
