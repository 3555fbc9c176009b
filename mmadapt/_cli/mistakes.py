"""Telling a user's mistake from a bug, and putting it on one line."""

from __future__ import annotations

from mmadapt._core.errors import AdaptError

_PATH_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def describe_mistake(error: Exception) -> str | None:
    """Say what the user has to fix, or return None if ``error`` may be a bug."""
    origin = error.__traceback__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    module = origin.tb_frame.f_globals.get('__name__', '') if origin else ''

    if isinstance(error, _PATH_ERRORS) and error.filename is not None:
        return f'{error.filename}: {error.strerror}'
    if isinstance(error, (AdaptError, *_PATH_ERRORS)):
        return _one_line(str(error))
    if isinstance(error, (KeyError, TypeError)) and module == 'mmengine.registry.build_functions':
        # An unknown type, or arguments that do not match its signature: no constructor has run.
        cause = str(error.args[0]).partition(' Please check whether')[0]
        return _one_line(f'The config cannot be built: {cause}')
    return None


def _one_line(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if lines and 'in DataLoader worker' in lines[0]:
        # torch puts the worker's whole traceback into the message.
        return lines[-1].partition(': ')[2] or lines[-1]
    return ' '.join(lines)
