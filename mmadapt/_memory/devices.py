"""Whose memory a device uses."""

from __future__ import annotations

import os
import socket

import torch
from mmengine.dist import all_gather_object, get_backend, get_world_size


def has_own_memory(device: torch.device) -> bool:
    """Whether it is a CUDA card with memory apart from the host's. Jetson and GB10 have none."""
    return device.type == 'cuda' and not torch.cuda.get_device_properties(device).is_integrated


_ranks_on_card = 1


def ranks_on_card() -> int:
    """How many ranks use this rank's card, as of the last ``count_ranks_on_card``."""
    return _ranks_on_card if get_world_size() > 1 else 1


def count_ranks_on_card() -> None:
    """Compare cards with the other ranks. All of them must call it."""
    global _ranks_on_card
    _ranks_on_card = 1
    if torch.cuda.is_available() and get_backend() != 'nccl':  # NCCL refuses a shared card
        card = (socket.gethostname(), _card_name())
        _ranks_on_card = all_gather_object(card).count(card)


def _card_name() -> str:
    index = torch.cuda.current_device()
    visible = os.environ.get('CUDA_VISIBLE_DEVICES')
    name = visible.split(',')[index].strip() if visible else str(index)
    if name.startswith('MIG-'):  # the slices of one card have memory of their own
        return name
    return str(getattr(torch.cuda.get_device_properties(index), 'uuid', name))
