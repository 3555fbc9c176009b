"""Keeping an optimizer's step counters on the host, where a fresh run has them.

mmengine loads a checkpoint straight onto the device, and torch leaves the counters where it finds
them. Adam would then wait for the device twice for each parameter, at every step.
"""

from __future__ import annotations

from typing import Any

import torch


def move_step_counters_to_host(state: Any) -> None:
    """Edit a checkpoint's optimizer state. A fused or capturable optimizer moves them back."""
    for key, value in state.items() if isinstance(state, dict) else ():
        if key == 'step' and torch.is_tensor(value):
            state[key] = value.cpu()
        else:
            move_step_counters_to_host(value)
