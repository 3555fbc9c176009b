"""One call of a metric's ``process``, which can be attempted several times."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from mmadapt._core.plan import StepPlan
from mmadapt._recovery.steps.base import EvalStep, Stage
from mmadapt._state.backup import BatchBackup
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import stacks_samples, take

_LARGEST_DICT = 1000


class MetricStep(EvalStep):
    """Its ``batch`` is the pair of the loader's batch and the predictions."""

    def __init__(self, model: Any, metric: Any, process: Any, arguments: Any, loader: Any) -> None:
        back_up = partial(BatchBackup, copy_large=False)
        super().__init__(
            model,
            lambda each: process(*each[0], **each[1]),
            arguments,
            loader,
            nullcontext,
            back_up,
        )
        self.name = f'{type(metric).__name__}.process'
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

    def _to_move(self, batch: Any) -> Any:
        return batch

    def count(self) -> int:
        args, kwargs = self.batch
        if kwargs or len(args) != 2 or not isinstance(args[1], list):
            raise CannotRecoverError('its arguments cannot be split')
        return len(args[1])

    def _run_in_pieces(self, plan: StepPlan) -> None:
        """The metric sees what a smaller batch size would show it."""
        count, (batch, predictions) = self.count(), self.batch[0]
        ranges = plan.pieces(count)
        pieces = [take(batch, samples, count, stacks_samples(self._loader)) for samples in ranges]
        self.stage = Stage.COMPUTING
        with self._transcript.following(), self._transcript.silence():
            for self.samples, piece in zip(ranges, pieces):
                own = predictions[self.samples.start : self.samples.stop]
                self._call_where_it_fits(([piece, own], {}))
                self._transcript.check_silence()
        self.samples = None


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
