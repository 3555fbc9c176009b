"""What the remedies put in the place of a tensor that autograd saves for backward."""

from __future__ import annotations

from typing import Protocol

import torch

from mmadapt import _torch


class Saved(Protocol):
    def load(self) -> torch.Tensor:
        """The tensor, with its values, shape and strides."""


class Kept:
    """A tensor that stays where it is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # Detached, or an output would hold the node that holds it. Weights stay recognisable.
        is_weight = _torch.is_parameter_or_its_view(tensor)
        self.tensor = tensor if is_weight else tensor.detach()
        self._version = _torch.version_of(tensor)

    def load(self) -> torch.Tensor:
        # Autograd leaves this check out when hooks hold its tensors.
        if _torch.version_of(self.tensor) != self._version:
            raise RuntimeError(
                'one of the variables needed for gradient computation has been modified by an '
                'inplace operation'
            )
        return self.tensor


def load(saved: Saved) -> torch.Tensor:
    return saved.load()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a storage, a dtype, a shape and strides say all that there is to say about it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_inference())
        and tensor.numel() > 0
    )


def storage_of(tensor: torch.Tensor) -> int:
    return _torch.storage_id(tensor.untyped_storage())
