"""Byte sizes and switches, as people type and read them."""

from __future__ import annotations

import math
import re
from numbers import Real

from mmadapt._core.errors import AdaptError

_SIZE = re.compile(r'(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?')


def parse_bytes(value: object, option: str, *, allow_zero: bool = False) -> int:
    """Read a size such as ``8e9``, ``'8GiB'``, ``'8 GB'`` or ``'512M'``.

    ``GB`` is a power of 1000. ``GiB`` and a bare ``G`` are powers of 1024, as in Docker and Slurm.

    Args:
        value: What the user typed.
        option: The option's name, for the error message.
        allow_zero: Whether 0 is a valid size.
    """
    size = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(_normalise(value))):
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024
        size = float(number) * base ** (' kmgt'.index(prefix or ' '))
    if not math.isfinite(size) or not (size >= 1 or (allow_zero and size == 0)):
        kind = 'a' if allow_zero else 'a positive'
        raise AdaptError(
            f'{option}={value!r} is not a size. '
            f"Give {kind} number of bytes, or a string such as '8GiB', '8 GB' or '512M'."
        )
    return int(size)


def _normalise(text: str) -> str:
    return text.strip().lower().replace('_', '')


def format_bytes(size: float) -> str:
    """Write a size in the largest binary unit that keeps it at 1 or more, as in ``1.50 GiB``."""
    for power, unit in ((4, 'TiB'), (3, 'GiB'), (2, 'MiB'), (1, 'KiB')):
        if abs(size) >= 1024**power:
            return f'{size / 1024**power:.{2 if power > 2 else 0}f} {unit}'
    return f'{size:.0f} B'


def is_unset(value: object) -> bool:
    """Whether an option is ``None``, in any of the ways that a command line spells it."""
    return value is None or (isinstance(value, str) and _normalise(value) in ('none', 'null'))


def parse_flag(value: object, option: str) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ('true', 'false', '1', '0'):
        raise AdaptError(f'{option}={value!r} is not allowed. Give True or False.')
    return spelling in ('true', '1')
