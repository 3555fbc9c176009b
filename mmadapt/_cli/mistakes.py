"""Telling a user's mistake from a bug, and putting it on one line."""

from __future__ import annotations

import difflib
import errno
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from mmadapt._cli.build_errors import unknown_name
from mmadapt._core.errors import AdaptError

# A disk with less than this left counts as full: small writes can fail before it reads 0.
_FULL_BYTES = 2**20
_PATH_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def describe_mistake(error: Exception) -> str | None:
    """Say what the user has to fix, or return None if ``error`` may be a bug."""
    if is_disk_full(error):
        return _describe_full_disk(error)
    if isinstance(error, _PATH_ERRORS) and error.filename is not None:
        return f'{error.filename}: {error.strerror}'
    if isinstance(error, (AdaptError, *_PATH_ERRORS)):
        unknown = error.__cause__ and unknown_name(error.__cause__)
        return _one_line(str(error)) + (did_you_mean(*unknown) if unknown else '')
    unknown = unknown_name(error)
    modules = [at.f_globals.get('__name__') for at, _ in traceback.walk_tb(error.__traceback__)]
    in_registry = modules[-1:] == ['mmengine.registry.build_functions']
    if unknown or (isinstance(error, (KeyError, TypeError)) and in_registry):
        # An unknown type, or arguments that do not match its signature.
        cause = re.split(r' Please check whether| Did you mean', str(error.args[0]))[0].rstrip('.')
        hint = did_you_mean(*unknown) if unknown else ''
        return _one_line(f'The config cannot be built: {cause}.{hint}')
    return None


def did_you_mean(typed: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    """A sentence to append, if a known name is close. A mapping gives how to show each name."""
    shown = known if isinstance(known, Mapping) else {name: name for name in known}
    names = {name.lower(): name for name in shown}
    closest = difflib.get_close_matches(typed.lower(), names, n=1, cutoff=cutoff)
    return f' Did you mean {shown[names[closest[0]]]}?' if closest else ''


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _describe_full_disk(error: Any) -> str:
    """A failed write seldom names its file, so look at the folder that people overlook."""
    folder, file = tempfile.gettempdir(), str(error.filename or '')
    remedy = 'Free some space there, or set TMPDIR to another folder.'
    if file.startswith(os.path.join(folder, '')):
        return f'{file}: {error.strerror}. {remedy}'
    if file:
        return f'{file}: {error.strerror}.'
    if shutil.disk_usage(folder).free < _FULL_BYTES:
        return f'{error.strerror}: the temporary folder {folder} is full. {remedy}'
    return (
        f'{error.strerror}. Check the work directory, /dev/shm, and the temporary folder {folder}, '
        'which TMPDIR sets.'
    )


def _one_line(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if lines and 'in DataLoader worker' in lines[0]:
        # torch puts the worker's whole traceback into the message.
        return lines[-1].partition(': ')[2] or lines[-1]
    return ' '.join(lines)
