"""Counts that loader workers keep and the main process reads."""

from __future__ import annotations

import torch
from torch.utils.data import get_worker_info

from mmadapt._core.sizes import format_bytes

_NAMES = (
    *('samples', 'hits', 'decodes', 'decord_decodes', 'records', 'record_bytes'),
    *('made', 'made_plain_bytes'),  # records, and what they would take with no codec
    *('unshared', 'stock_may_differ'),  # samples
)
_NOTE_BYTES = 1024


class Counters:
    """A row of shared memory for each worker, so that none needs a lock."""

    def __init__(self, num_workers: int) -> None:
        self._rows = torch.zeros(num_workers + 1, len(_NAMES), dtype=torch.int64).share_memory_()
        self._notes = torch.zeros(num_workers + 1, _NOTE_BYTES, dtype=torch.uint8).share_memory_()

    def _own_row(self) -> int:
        worker = get_worker_info()
        return (worker.id + 1) % len(self._rows) if worker else 0

    def add_unshared(self, reason: str) -> None:
        """Count a sample that nothing could be stored for, and keep the reason for the log."""
        self.add(unshared=1)
        text = reason.encode(errors='replace')[:_NOTE_BYTES].ljust(_NOTE_BYTES, b'\0')
        self._notes.numpy()[self._own_row()] = memoryview(text)

    def reason(self) -> str:
        """One of the latest reasons given to ``add_unshared``."""
        notes = (row.tobytes().rstrip(b'\0') for row in self._notes.numpy())
        return next(filter(None, notes), b'').decode(errors='replace')

    def add(self, **counts: int) -> None:
        row = self._rows.numpy()[self._own_row()]
        for name, count in counts.items():
            row[_NAMES.index(name)] += count

    def totals(self) -> dict[str, int]:
        return dict(zip(_NAMES, self._rows.numpy().sum(axis=0).tolist()))


def rates(counts: dict[str, float]) -> dict[str, float]:
    """The figures that the log and ``cache info`` show."""
    samples = counts.get('samples', 0)
    return dict(
        samples=samples,
        hit_rate=counts['hits'] / samples if samples else 0.0,
        decodes_avoided=samples - counts.get('decodes', 0),
        wait_seconds=counts.get('wait_seconds', 0.0),
    )


def describe(figures: dict[str, float], used: int, max_size: int | None) -> str:
    limit = '' if max_size is None else f' of {format_bytes(max_size)}'
    return (
        f'hit rate {figures["hit_rate"]:.1%}, '
        f'{figures["decodes_avoided"]:.0f} of {figures["samples"]:.0f} decodes avoided, '
        f'{format_bytes(used)}{limit} used, '
        f'{figures["wait_seconds"]:.1f} s waiting for data'
    )
