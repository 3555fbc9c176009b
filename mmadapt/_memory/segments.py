"""Expandable segments, with which CUDA's allocator loses no memory to fragmentation.

By default it splits blocks of fixed sizes, and a step whose tensors would fit can still fail. No
result depends on the setting.
"""

from __future__ import annotations

import os
import sys

import torch

from mmadapt import _torch
from mmadapt._memory.oom import is_out_of_memory

_VARIABLES = ('PYTORCH_CUDA_ALLOC_CONF', 'PYTORCH_ALLOC_CONF')
_OPTION = 'expandable_segments'
_is_expanded = False
_is_supported = sys.platform == 'linux' and torch.version.hip is None


def expand_segments(device: torch.device) -> None:
    """Turn them on for the process, unless the user has chosen or the card cannot do it."""
    global _is_expanded, _is_supported
    if _is_expanded or not _is_supported or device.type != 'cuda':
        return
    if _OPTION in _users_settings() or torch.cuda.get_allocator_backend() != 'native':
        return
    _set(True)
    _is_expanded = True
    torch.cuda.empty_cache()
    try:
        # No block is cached for a new stream, so this maps a segment.
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.empty(1, device=device)
    except RuntimeError as error:
        if not is_out_of_memory(error):  # Some virtual GPUs cannot map memory.
            _is_supported = False
            restore_segments()
    torch.cuda.empty_cache()


def restore_segments() -> None:
    global _is_expanded
    if _is_expanded:
        _set(False)
        _is_expanded = False
        torch.cuda.empty_cache()


def _users_settings() -> str:
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), '')


def _set(is_on: bool) -> None:
    # torch resets each setting that the text leaves out.
    _torch.set_allocator_settings(','.join(filter(None, [_users_settings(), f'{_OPTION}:{is_on}'])))
