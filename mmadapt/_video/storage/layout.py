"""The names of the cache's files. Nothing with another name is ever counted or deleted."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

ROOT_NAME = 'mmadapt-frames'
RECORD_SUFFIX = '.safetensors'
TEMPORARY_SUFFIX = '.tmp'
_NAMESPACE = re.compile(r'(train|val|proxy)-[0-9a-f]{16}')
_EPOCH = re.compile(r'0|[1-9][0-9]*')
_FILE = re.compile(r'[0-9]+\.(safetensors|[0-9a-f]{12}\.(tmp|read))')

BLOCK_BYTES = 4096
_ENTRY_BYTES = 256


class Address(NamedTuple):
    """How the cache and its policy name a record in the store."""

    namespace: str
    epoch: int
    sample: int


def footprint(size: int) -> int:
    """What a file is charged: whole blocks, and room for its name in its folder."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES + _ENTRY_BYTES if size else 0


def holds_proxies(namespace: str) -> bool:
    """The name tells, whichever format or release wrote there."""
    return namespace.startswith('proxy')


def list_namespaces(root: str) -> list[str]:
    return [entry.name for entry in _entries(root, _NAMESPACE, os.DirEntry.is_dir)]


def list_epochs(root: str, namespace: str) -> list[int]:
    entries = _entries(f'{root}/{namespace}', _EPOCH, os.DirEntry.is_dir)
    return sorted(int(entry.name) for entry in entries)


def list_files(root: str, namespace: str, epoch: int) -> Iterator[os.DirEntry]:
    return _entries(f'{root}/{namespace}/{epoch}', _FILE, os.DirEntry.is_file)


def _entries(folder: str, pattern: re.Pattern[str], is_kind: Callable) -> Iterator[os.DirEntry]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if pattern.fullmatch(entry.name) and is_kind(entry, follow_symlinks=False):
                yield entry
