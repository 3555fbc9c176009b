"""Showing that a block which has run again saved the same bits as the first time."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence

import torch
from mmengine.logging import print_log
from torch import nn

from mmadapt._memory.oom import RemedyError
from mmadapt._state.tensors import checksums

# The host waits for this many of a block's verdicts. Later ones are read once, after the step.
_REPEATS_TO_SHOW = 3
_NEVER_WAITED_FOR = ('cpu',)

# Blocks that have shown that they cannot be run again. Their layers are tried in their place.
unrepeatable: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_repeats: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def sums_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    # In the order of their memory, which spares a copy.
    orders = (sorted(range(each.ndim), key=each.stride, reverse=True) for each in tensors)
    return checksums([each.detach().permute(order) for each, order in zip(tensors, orders)])


class Verdicts:
    """Those of one step, on ``device``."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._unread: list[tuple[nn.Module, torch.Tensor]] = []

    def may_wait_after_call(self, block: nn.Module) -> bool:
        """Calls are counted here, since a block that saves little is never run again."""
        _calls[block] = _calls.get(block, 0) + 1
        return self._may_wait(_calls[block] - 1)

    def _may_wait(self, times_so_far: int) -> bool:
        return self._device.type in _NEVER_WAITED_FOR or times_so_far < _REPEATS_TO_SHOW

    def add(self, block: nn.Module, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Take the checksums of a block's first run and of its second."""
        flags = [(first != second).any().to(self._device) for first, second in pairs if len(first)]
        if not flags:
            return
        differs = torch.stack(flags).any()
        if not self._may_wait(_repeats.get(block, 0)):
            self._unread.append((block, differs))
        elif differs.item():
            raise refusal(block)
        else:
            _repeats[block] = _repeats.get(block, 0) + 1

    def read(self) -> None:
        unread, self._unread = self._unread, []
        flags = torch.stack([differs for _, differs in unread]).tolist() if unread else ()
        if failed := [block for (block, _), differs in zip(unread, flags) if differs]:
            unrepeatable.update(failed)
            print_log(
                f'{type(failed[0]).__name__} gave another result when run again, for the first '
                "time. This step's gradients may be slightly wrong. It will not be recomputed "
                'again.',
                logger='current',
                level=logging.WARNING,
            )


def refusal(block: nn.Module) -> RemedyError:
    unrepeatable.add(block)
    return RemedyError(f'{type(block).__name__} gave another result when run again.')
