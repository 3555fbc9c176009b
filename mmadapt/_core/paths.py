"""Paths as people type them."""

from __future__ import annotations

import os
import re

from mmadapt._core.errors import AdaptError


def expand_path(path: str | os.PathLike[str]) -> str:
    """Expand what a shell leaves alone in quotes, after ``=`` or inside a config."""
    text = os.fspath(path)
    if '://' in text or ('$' in text and os.path.exists(text)):
        return text
    for name in re.findall(r'\$\{?([A-Za-z_]\w*)', text):
        if not os.environ.get(name):
            raise AdaptError(f'The path {text} uses ${name}, which is not set.')
    return os.path.expanduser(os.path.expandvars(text))
