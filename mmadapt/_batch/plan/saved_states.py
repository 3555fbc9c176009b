"""Carrying each virtual rank's own state through a checkpoint.

Resuming restores each process's model, which is its first virtual rank. So this stores only where
the others differ from that.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from mmengine.dist import broadcast_object_list, gather_object, get_rank, get_world_size

from mmadapt._engine.view import RunnerView
from mmadapt._resume.changes import entries
from mmadapt._resume.changes.picture import Picture
from mmadapt._resume.changes.values import Packed, refill
from mmadapt._state.tensors import has_checksum
from mmadapt._step.virtual_ranks.state import DeviceStates

# Of a virtual rank's attributes. Beyond that they are activations that it keeps, and no state.
_MOST_BYTES = 2**24


class SavedStates:
    """Writes and reads one part of a checkpoint's record.

    Args:
        run: The run.
        states: The virtual ranks' own state.
        piece_size: That of the plan.
        pieces: How many of them a rank has.
    """

    def __init__(self, run: RunnerView, states: DeviceStates, piece_size: int, pieces: int) -> None:
        self._run, self._states = run, states
        self._piece_size, self._pieces = piece_size, pieces
        self._pending: Mapping[str, Any] | None = None

    def of_this_process(self) -> Mapping[str, Any]:
        """For a checkpoint that the first process saves by itself."""
        return self._pending or self._part([self._of_own_ranks(None)])

    def of_all_processes(self) -> Mapping[str, Any]:
        """Every process calls this, and the first one gets the result."""
        if self._pending:
            return self._pending
        in_checkpoint = [self._checksums()]
        broadcast_object_list(in_checkpoint)
        return self._part(gather_object(self._of_own_ranks(in_checkpoint[0])) or [])

    def _part(self, processes: list[dict[int, Any]]) -> dict[str, Any]:
        return dict(piece_size=self._piece_size, world_size=get_world_size(), processes=processes)

    def _untrained(self) -> dict[str, torch.Tensor]:
        model = self._run.bare_model
        named = (*model.named_parameters(), *model.named_buffers())
        return {name: each for name, each in named if not each.requires_grad and has_checksum(each)}

    def _checksums(self) -> dict[str, int]:
        return {name: Packed(tensor).checksum() for name, tensor in self._untrained().items()}

    def _of_own_ranks(self, in_checkpoint: Mapping[str, int] | None) -> dict[int, Any]:
        saved: dict[int, Any] = {}
        for turn in self._states.each_rank():
            picture, sums = Picture({'model': self._run.bare_model}), self._checksums()
            if not turn:
                first, known = picture, (sums, in_checkpoint or sums)
            paths = picture.changes_since(first)
            values, lost = entries.describe(paths, first, picture, _MOST_BYTES)
            tensors = {
                name: tensor.detach().to('cpu', copy=True)
                for name, tensor in self._untrained().items()
                if any(each.get(name) != sums[name] for each in known)
            }
            saved[turn] = dict(values=values, tensors=tensors, lost=lost)
        return saved

    def expect(self, part: Mapping[str, Any]) -> None:
        """Keep a checkpoint's part for ``restore``, if it is of the same virtual ranks."""
        first = part['processes'][0]
        is_cut_alike = part['piece_size'] == self._piece_size or len(first) == self._pieces
        if is_cut_alike and part['world_size'] == get_world_size():
            self._pending = part
        elif any(own['values'] or own['tensors'] for own in first.values()):
            self._run.logger.info(
                "The checkpoint has buffers, such as BatchNorm's running statistics, for each of "
                "the recipe's devices. It had another number of ranks or another micro-batch size, "
                'so all devices go on from the buffers and attributes of the first one.'
            )

    def restore(self) -> None:
        """Call it once the model itself has been restored, and before anything changes it."""
        part, self._pending = self._pending, None
        if part is None:
            return
        processes = part['processes']
        if len(processes) < get_world_size() and len(processes[0]) > 1:
            self._run.logger.info(
                'One rank saved the checkpoint by itself, so it lacks the buffers, such as '
                "BatchNorm's running statistics, that the other ranks kept for each micro-batch. "
                "Those micro-batches go on from their rank's buffers and attributes."
            )
        saved = processes[get_rank()] if get_rank() < len(processes) else {}
        self._states.branch({turn: partial(self._change, own) for turn, own in saved.items()})
        if lost := sorted({path for own in saved.values() for path in own['lost']}):
            self._run.logger.warning(
                f"Each of the recipe's devices had its own {', '.join(lost)}, which the "
                "checkpoint could not hold. All go on from the first device's value, so the result "
                "may differ from the uninterrupted run's."
            )

    def _change(self, own: Mapping[str, Any]) -> None:
        tensors = self._untrained()
        for name, values in own['tensors'].items():
            refill(tensors.get(name), values)
        if own['values']:
            entries.apply(own['values'], Picture({'model': self._run.bare_model}), self._run.device)
