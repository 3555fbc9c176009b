"""A sample or a proxy as the bytes of a safetensors file. docs/frame-cache.md gives the layout.

The header is written here because the safetensors library copies the pixels once more in each
direction, and offers no checksum.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Part of each namespace's name, so a client never opens a record of another version.
VERSION = 3
_CHECKSUM_BYTES = 8
_ALIGNMENT = 64


class Record(NamedTuple):
    """An intact record: who it is for, and the bytes and the notes of each of its clips."""

    identity: dict[str, Any]
    clips: list[tuple[np.ndarray, dict[str, Any]]]


def pack(
    clips: Sequence[tuple[Sequence[np.ndarray], dict[str, Any]]], identity: dict[str, Any]
) -> np.ndarray:
    """The bytes of a record, from each clip's bytes in pieces and its notes."""
    header: dict[str, Any] = {}
    offset = 0
    for number, (pieces, _) in enumerate(clips):
        size = sum(piece.size for piece in pieces)
        header[f'frames.{number}'] = _tensor(size, offset)
        offset += size
    header['checksum'] = _tensor(_CHECKSUM_BYTES, offset)
    header['__metadata__'] = dict(
        version=str(VERSION), identity=_json(identity), clips=_json([notes for _, notes in clips])
    )
    text = _json(header).encode()
    text += b' ' * (-(8 + len(text)) % _ALIGNMENT)
    head = np.frombuffer(len(text).to_bytes(8, 'little') + text, np.uint8)

    buffer = np.empty(head.size + offset + _CHECKSUM_BYTES, np.uint8)
    position = 0
    for piece in (head, *(piece for pieces, _ in clips for piece in pieces)):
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
    metadata = header['__metadata__']
    clips = [
        (buffer[start:][slice(*header[f'frames.{number}']['data_offsets'])], notes)
        for number, notes in enumerate(json.loads(metadata['clips']))
    ]
    return Record(json.loads(metadata['identity']), clips)


def _json(value: Any) -> str:
    return json.dumps(value, separators=(',', ':'))


def _tensor(size: int, offset: int) -> dict[str, Any]:
    return dict(dtype='U8', shape=[size], data_offsets=[offset, offset + size])


def _checksum(buffer: np.ndarray) -> bytes:
    import xxhash

    return xxhash.xxh3_64_digest(buffer[:-_CHECKSUM_BYTES].data)
