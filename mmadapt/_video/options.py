"""The hook's options, as people type them."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterable
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.paths import expand_path
from mmadapt._core.sizes import is_unset
from mmadapt._video.pipeline.proxy import ENCODER
from mmadapt._video.storage.formats import DEFAULT_QUALITY, FORMATS, Format


def parse_folder(value: Any, option: str = 'cache_dir') -> str:
    """An absolute path, with ``~`` and environment variables filled in."""
    if not isinstance(value, (str, os.PathLike)) or is_unset(value) or not value:
        raise AdaptError(f'{option}={value!r} is not the path of a folder.')
    path = os.fspath(value)
    if '://' in path:
        raise AdaptError(f'{option}={value!r} must be a folder on a mounted file system.')
    path = os.path.abspath(expand_path(path))
    if os.path.isfile(path):
        raise AdaptError(f'{option}={value!r} is a file, not a folder.')
    return path


def parse_format(format: Any, quality: Any) -> Format:
    name = str(format).strip().lower().replace('jpg', 'jpeg')
    if name not in FORMATS:
        raise AdaptError(f'format={format!r} is not allowed. Use {_one_of(FORMATS)}.')
    if is_unset(quality):
        return Format(name)
    if FORMATS[name].is_exact:
        lossy = (other for other, traits in FORMATS.items() if not traits.is_exact)
        raise AdaptError(
            f'quality={quality!r} means nothing with format={name!r}, which is exact. '
            f'Leave it out, or use format={_one_of(lossy)}.'
        )
    number = re.fullmatch(r'([0-9]+)(\.0*)?', str(quality).strip())
    if not number or not 1 <= int(number[1]) <= 100:
        raise AdaptError(
            f'quality={quality!r} is not a whole number from 1 to 100. '
            f'Higher is better, and the default is {DEFAULT_QUALITY}.'
        )
    return Format(name, int(number[1]))


def _one_of(names: Iterable[str]) -> str:
    *others, last = map(repr, names)
    return f'{", ".join(others)} or {last}'


def require_libraries(format: Format) -> None:
    if os.name != 'posix':
        raise AdaptError('FrameCacheHook needs POSIX file locks, so it does not run on Windows.')
    missing = [name for name in ('av', 'xxhash') if importlib.util.find_spec(name) is None]
    if missing:
        raise AdaptError(
            f'FrameCacheHook needs {" and ".join(missing)}. Run: pip install {" ".join(missing)}'
        )
    if format.traits.makes_proxies and not can_encode_proxies():
        raise AdaptError(
            f'format={format.name!r} needs a PyAV built with {ENCODER}, as the wheels on PyPI are. '
            "Install one of those, or use format='jpeg'."
        )


def can_encode_proxies() -> bool:
    import av

    return ENCODER in av.codecs_available
