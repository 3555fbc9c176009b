"""Putting frozen parameters back, without copying a frozen backbone at every step.

Most never change, but a momentum teacher is written in ``forward``. So a large one is copied once,
into a file, and compared with that by its checksum. Once it has moved, it is copied every time.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mmadapt._state.tensors import (
    Read,
    SpillFile,
    TensorCopies,
    checksums,
    has_checksum,
    write_back,
)

# Up to here, a copy costs less than the wait for a checksum.
MOST_COPIED_ELEMENTS = 2**16
# Every rank has a file of its own, so a frozen language model must not fill the disk.
MOST_FILE_BYTES = 2**31


@dataclass
class _Original:
    checksum: int
    read: Read | None = None
    has_moved: bool = False


# A parameter, its memory, and what that held when it was first seen.
Still = tuple[torch.Tensor, torch.Tensor, _Original]
_originals = WeakIdKeyDictionary()


class FrozenCopies:
    """The values of parameters that are not trained, as of construction."""

    def __init__(self, parameters: list[torch.Tensor], on_host: bool) -> None:
        self._still, others = find_still(parameters)
        self.copies = TensorCopies(others, on_host)

    def restore(self) -> list[torch.Tensor]:
        """Returns those that have changed and have no copy."""
        self.copies.restore()
        sums = checksums([parameter for parameter, *_ in self._still]).tolist()
        moved = [each for each, checksum in zip(self._still, sums) if checksum != each[2].checksum]
        for *_, original in moved:
            original.has_moved = True
        return put_back_moved(moved)


def find_still(parameters: list[torch.Tensor]) -> tuple[list[Still], list[torch.Tensor]]:
    """The large ones that have never moved, and all the others."""
    large = [p for p in parameters if p.numel() > MOST_COPIED_ELEMENTS and has_checksum(p)]
    still = {id(p): (p, p.data, original) for p, original in _find_still(large)}
    return [*still.values()], [p for p in parameters if id(p) not in still]


def put_back_moved(still: list[Still]) -> list[torch.Tensor]:
    """Restore those that have been seen to move since. Returns those that have no copy."""
    moved = [each for each in still if each[2].has_moved]
    for parameter, data, original in moved:
        if original.read is not None:
            write_back(parameter, data, original.read())
    return [parameter for parameter, _, original in moved if original.read is None]


def _find_still(parameters: list[torch.Tensor]) -> list[tuple[torch.Tensor, _Original]]:
    """Those that are as they were when they were first seen."""
    parameters = [p for p in parameters if p not in _originals or not _originals[p].has_moved]
    if not parameters:
        return []
    file, room = None, MOST_FILE_BYTES
    for parameter, checksum in zip(parameters, checksums(parameters).tolist()):
        if parameter not in _originals:
            original = _originals[parameter] = _Original(checksum)
            if (room := room - parameter.nbytes) >= 0:
                with suppress(OSError):  # With no copy, it is named if it ever moves.
                    file = file or SpillFile()
                    original.read = file.store(parameter.data)
        _originals[parameter].has_moved = checksum != _originals[parameter].checksum
    return [(p, _originals[p]) for p in parameters if not _originals[p].has_moved]
