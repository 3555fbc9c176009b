"""Training in float64, which the toolboxes were not written for."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from tools.audit_models.families import TOOLBOXES


class _TorchInFloat64:
    float32 = float = torch.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _widen_defaults(module: ModuleType) -> None:
    """Anchors, points and positions are made with ``dtype=torch.float32`` as a default argument."""
    for _, kind in inspect.getmembers(module, inspect.isclass):
        for _, method in inspect.getmembers(kind, inspect.isfunction):
            wide = (torch.float64 if d is torch.float32 else d for d in method.__defaults__ or ())
            method.__defaults__ = tuple(wide) or None


def use_float64() -> None:
    """For the rest of the process, make whatever asks for float32 get float64."""
    from mmcv.ops.nms import NMSop

    torch.set_default_dtype(torch.float64)
    torch.Tensor.float = torch.Tensor.double
    for name, module in [*sys.modules.items()]:
        if name.startswith(TOOLBOXES) and vars(module).get('torch') is torch:
            module.torch = _TorchInFloat64()
            if 'prior_generators' in name or 'position_encoding' in name:
                _widen_defaults(module)
    nms = NMSop.apply

    def nms_in_float32(boxes: torch.Tensor, scores: torch.Tensor, *args: Any) -> torch.Tensor:
        return nms(boxes.to(torch.float32), scores.to(torch.float32), *args)

    NMSop.apply = nms_in_float32
