"""Whose memory a device uses."""

from __future__ import annotations

import torch


def has_own_memory(device: torch.device) -> bool:
    """Whether it is a CUDA card with memory apart from the host's. Jetson and GB10 have none."""
    return device.type == 'cuda' and not torch.cuda.get_device_properties(device).is_integrated
