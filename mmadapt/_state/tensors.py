"""Copies of tensors' values, to be written back in place.

Values go back through ``.data``, so autograd does not take that for a write. For the same reason a
tensor's version cannot show that it is unchanged, and only its values can.
"""

from __future__ import annotations

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch

from mmadapt import _torch

SMALL_ELEMENTS = 2**14
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
# Odd, so that the same change to every element, as by halving, does not wrap around to nothing.
_ROW = 251

Read = Callable[[], torch.Tensor]


def has_values(tensor: torch.Tensor) -> bool:
    """False for a meta tensor, and for an expanded view, which cannot be written to."""
    if tensor.layout is torch.strided and 0 in (strides := tensor.stride()):
        return all(stride or size < 2 for stride, size in zip(strides, tensor.shape))
    return not tensor.is_meta


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def write_back(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor the memory that it had, as ``data``, with these values."""
    with torch.inference_mode():  # which alone may write to what it has made
        data.copy_(values)
    tensor.data = data


class TensorCopies:
    """Small tensors are copied together in one kernel, and large ones ``on_host`` if asked."""

    def __init__(self, tensors: Iterable[torch.Tensor], on_host: bool) -> None:
        self.tensors = [tensor for tensor in tensors if has_values(tensor)]
        self.data = [tensor.data for tensor in self.tensors]
        self._copies: list[tuple[list[int], torch.Tensor]] = []
        groups = defaultdict(list)
        for at, data in enumerate(self.data):
            if data.numel() > SMALL_ELEMENTS or not is_dense(data):
                self._copies.append(([at], data.to('cpu' if on_host else data.device, copy=True)))
            else:
                groups[data.dtype, data.device].append(at)
        for group in groups.values():
            self._copies.append((group, _torch.concatenate_flat([self.data[at] for at in group])))

    @cached_property
    def values(self) -> list[torch.Tensor]:
        values = {}
        for group, copy in self._copies:
            if is_dense(copy) and copy.ndim == 1:
                parts = zip(group, copy.split([self.data[at].numel() for at in group]))
                values.update({at: part.view(self.data[at].shape) for at, part in parts})
            else:
                values[group[0]] = copy
        return [values[at] for at in range(len(values))]

    @property
    def copies(self) -> list[torch.Tensor]:
        return [copy for _, copy in self._copies]

    def bytes_on(self, device: torch.device) -> int:
        return sum(c.numel() * c.element_size() for _, c in self._copies if c.device == device)

    def restore(self) -> None:
        for tensor, data, values in zip(self.tensors, self.data, self.values):
            write_back(tensor, data, values)


class RunningStatistics:
    """Copies of BatchNorm's buffers. Their shapes are known, so no tensor is looked at."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        statistics, counts = buffers[0::3] + buffers[1::3], buffers[2::3]
        self.tensors = statistics + counts
        self.copies = (torch.cat(statistics), _torch.concatenate_flat(counts))

    @property
    def data(self) -> list[torch.Tensor]:
        return [tensor.data for tensor in self.tensors]

    @cached_property
    def values(self) -> list[torch.Tensor]:
        statistics, counts = self.copies
        return [*statistics.split([len(each) for each in self.tensors[: -len(counts)]]), *counts]

    def bytes_on(self, device: torch.device) -> int:
        return sum(copy.nbytes for copy in self.copies if copy.device == device)

    def restore(self) -> None:
        _torch.copy_each(self.data, self.values)


class SpillFile:
    """A temporary file for values whose copies should not count as resident memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def store(self, data: torch.Tensor) -> Read:
        offset, shape, dtype = self._file.seek(0, 2), data.shape, data.dtype
        self._file.write(_bytes_of(data.cpu().contiguous()))

        def read() -> torch.Tensor:
            values = torch.empty(shape, dtype=dtype)
            self._file.seek(offset)
            self._file.readinto(_bytes_of(values))
            return values

        return read


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def has_checksum(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta and tensor.element_size() in _INTEGERS


def checksums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A number for each tensor's bits. It takes little memory, and does not wait for the device."""
    sums = []
    for tensor in tensors:
        bits = tensor.data.contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
        rows, rest = bits.split([len(bits) - len(bits) % _ROW, len(bits) % _ROW])
        terms = torch.cat([rows.view(-1, _ROW).sum(1, dtype=bits.dtype), rest])
        places = torch.arange(1, 2 * len(terms) + 1, 2, device=bits.device)
        sums.append((terms * places).sum().to(tensors[0].device))
    return torch.stack(sums) if sums else torch.empty(0, dtype=torch.int64)


def differ(pairs: Sequence[tuple[torch.Tensor | None, torch.Tensor]]) -> list[bool]:
    """Whether each pair has other values, where NaN equals NaN. It waits for the device once."""
    flags = {
        at: ((first != second) & ((first == first) | (second == second)))
        .any()
        .to(pairs[0][1].device)
        for at, (first, second) in enumerate(pairs)
        if first is not None
        and is_dense(first)
        and (first.shape, first.device) == (second.shape, second.device)
    }
    known = dict(zip(flags, torch.stack([*flags.values()]).tolist())) if flags else {}
    return [known.get(at, True) for at in range(len(pairs))]
