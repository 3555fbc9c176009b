"""One sample as the bytes of a safetensors file. docs/frame-cache.md describes the layout.

The header is written here because the safetensors library copies the pixels once more in each
direction, and offers no checksum.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmadapt._video.storage.formats import Format

VERSION = 2
_CHECKSUM_BYTES = 8
_ALIGNMENT = 64


class Clip(NamedTuple):
    """The frames of a sample, and the other results that its transforms set, as plain values.

    ``awaits_resize`` says that the frames are a crop which the last resize has yet to enlarge.
    """

    frames: Sequence[np.ndarray] | np.ndarray
    fields: dict[str, Any]
    awaits_resize: bool = False


class Record(NamedTuple):
    """An intact record: who it is for, and its still encoded clips."""

    identity: dict[str, str]
    header: dict[str, Any]
    data: np.ndarray
    size: int

    def clips(self, format: Format) -> list[Clip]:
        clips = []
        for number, clip in enumerate(json.loads(self.header['__metadata__']['clips'])):
            start, stop = self.header[f'frames.{number}']['data_offsets']
            frames = format.decode(self.data[start:stop], clip['shape'], clip)
            clips.append(Clip(frames, clip['fields'], clip['awaits_resize']))
        return clips


def pack(clips: list[Clip], identity: dict[str, str], format: Format) -> np.ndarray:
    """Encode RGB clips as the bytes of a record."""
    header: dict[str, Any] = {}
    pieces: list[np.ndarray] = []
    descriptions = []
    offset = 0
    for number, (frames, fields, awaits_resize) in enumerate(clips):
        shape = [len(frames), *frames[0].shape]
        encoded = format.encode(frames)
        header[f'frames.{number}'] = _tensor(encoded.shape, offset)
        offset += math.prod(encoded.shape)
        pieces.extend(encoded.pieces)
        descriptions.append(
            dict(shape=shape, fields=fields, awaits_resize=awaits_resize, **encoded.notes)
        )
    header['checksum'] = _tensor([_CHECKSUM_BYTES], offset)
    header['__metadata__'] = dict(
        identity=json.dumps(identity), clips=json.dumps(descriptions, separators=(',', ':'))
    )
    text = json.dumps(header, separators=(',', ':')).encode()
    text += b' ' * (-(8 + len(text)) % _ALIGNMENT)
    pieces.insert(0, np.frombuffer(len(text).to_bytes(8, 'little') + text, np.uint8))

    buffer = np.empty(8 + len(text) + offset + _CHECKSUM_BYTES, np.uint8)
    position = 0
    for piece in pieces:
        np.copyto(buffer[position : position + piece.size].reshape(piece.shape), piece, 'no')
        position += piece.size
    buffer[position:] = np.frombuffer(_checksum(buffer), np.uint8)
    return buffer


def unpack(buffer: np.ndarray) -> Record | None:
    """Read the bytes of a record. None if they are not what ``pack`` wrote."""
    if buffer.size <= 8 + _CHECKSUM_BYTES:
        return None
    if _checksum(buffer) != buffer[-_CHECKSUM_BYTES:].tobytes():
        return None
    start = 8 + int.from_bytes(buffer[:8].tobytes(), 'little')
    header = json.loads(buffer[8:start].tobytes())
    identity = json.loads(header['__metadata__']['identity'])
    return Record(identity, header, buffer[start:], buffer.size)


def _tensor(shape: list[int], offset: int) -> dict[str, Any]:
    return dict(dtype='U8', shape=shape, data_offsets=[offset, offset + math.prod(shape)])


def _checksum(buffer: np.ndarray) -> bytes:
    import xxhash

    return xxhash.xxh3_64_digest(buffer[:-_CHECKSUM_BYTES].data)
