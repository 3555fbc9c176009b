"""One call of a metric's ``process``, which can be attempted several times."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from mmadapt._recovery.steps.base import EvalStep
from mmadapt._state.backup import BatchBackup
from mmadapt._step.errors import CannotRecoverError

_LARGEST_DICT = 1000


class MetricStep(EvalStep):
    """Its ``batch`` is the pair of the loader's batch and the predictions."""

    def __init__(self, model: Any, metric: Any, process: Any, arguments: Any) -> None:
        back_up = partial(BatchBackup, copy_large=False)
        super().__init__(model, process, arguments, None, nullcontext, back_up)
        self._metric = metric
        self._results: _ResultsBackup | None = None

    def _back_up(self, on_host: bool, in_pieces: bool) -> None:
        super()._back_up(on_host, in_pieces)
        self._results = _ResultsBackup(self._metric)
        self._backups.append(self._results)

    def check_retry(self) -> None:
        super().check_retry()
        if self._results is not None and not self._results.is_complete:
            raise CannotRecoverError(f'what {type(self._metric).__name__} holds cannot be put back')

    def count(self) -> int:
        raise CannotRecoverError(f'{type(self._metric).__name__}.process cannot be split')


class _ResultsBackup:
    """What a metric has gathered so far. Its lists only grow, so their lengths are enough."""

    def __init__(self, metric: Any) -> None:
        self.is_complete = True
        self._lengths: list[tuple[list, int]] = []
        self._dicts: list[tuple[dict, dict]] = []
        sums, pending = [], [vars(metric)]
        seen = {id(getattr(metric, 'dataset_meta', None))}
        while pending:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, list):
                self._lengths.append((node, len(node)))
            elif isinstance(node, (torch.Tensor, np.ndarray, set)):
                sums.append(node)
            elif isinstance(node, dict) and len(node) > _LARGEST_DICT:
                self.is_complete = False
            elif isinstance(node, dict):
                self._dicts.append((node, dict(node)))
                pending.extend(node.values())
        self._sums = BatchBackup(sums, copy_large=True)

    def restore(self) -> None:
        for items, length in self._lengths:
            del items[length:]
        for node, contents in self._dicts:
            node.clear()
            node.update(contents)
        self._sums.restore()
