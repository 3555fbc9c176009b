"""The values that pipelines pass around, as JSON that keeps their types."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import numpy as np
import torch


def to_plain(value: Any) -> Any:
    """Turn a value into JSON's types. Raises TypeError for one that would not come back."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [to_plain(item) for item in value]
    if kind is tuple:
        return {'tuple': [to_plain(item) for item in value]}
    if isinstance(value, dict):
        return {'dict': [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if kind is torch.Tensor:
        return {'tensor': to_plain(value.numpy())}
    if kind is np.ndarray and value.dtype.kind in 'biuf':
        return {'array': value.ravel().tolist(), 'dtype': value.dtype.str, 'shape': value.shape}
    if isinstance(value, np.generic) and value.dtype.kind in 'biuf':
        return {'scalar': value.item(), 'dtype': value.dtype.str}
    raise TypeError(f'a {kind.__name__} cannot be stored')


def from_plain(plain: Any) -> Any:
    if isinstance(plain, list):
        return [from_plain(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if 'tuple' in plain:
        return tuple(from_plain(plain['tuple']))
    if 'dict' in plain:
        return dict(from_plain(plain['dict']))
    if 'tensor' in plain:
        return torch.from_numpy(from_plain(plain['tensor']))
    if 'array' in plain:
        return np.array(plain['array'], plain['dtype']).reshape(plain['shape'])
    return np.dtype(plain['dtype']).type(plain['scalar'])


def digest(plain: Any) -> str:
    """16 hexadecimal digits that identify a plain value."""
    return hashlib.blake2b(json.dumps(plain, sort_keys=True).encode(), digest_size=8).hexdigest()
