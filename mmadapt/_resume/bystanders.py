"""What the other ranks hand over when one of them must save by itself.

They are inside the next step by then, and wait there for a rank that will not come. So each keeps
a mark of where it stood before that step, which its thread sends on request.
"""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.runner import Runner

from mmadapt import _torch
from mmadapt._engine.view import RunnerView
from mmadapt._resume.draws import Draws
from mmadapt._resume.mailbox import Mailbox
from mmadapt._state.tensors import RunningStatistics

# A living rank hears at once. It may then have to finish something, such as a checkpoint.
_HEARING_SECONDS, _FINISHING_SECONDS = 5.0, 600.0
_STATISTICS = ('running_mean', 'running_var', 'num_batches_tracked')


class BatchNorms:
    """Those layers of a module whose statistics each rank has for itself."""

    def __init__(self, module: torch.nn.Module, prefix: str, device: torch.device) -> None:
        layers = {
            f'{prefix}.{name}': vars(layer)[_torch.BUFFERS]
            for name, layer in module.named_modules()
            if isinstance(layer, _torch.BatchNorm)
            and not isinstance(layer, torch.nn.SyncBatchNorm)
            and all(getattr(getattr(layer, n), 'device', None) == device for n in _STATISTICS)
        }
        self._buffers = list(layers.values())
        self._names = [f'{layer}.{name}' for name in _STATISTICS for layer in layers]

    def copy(self) -> Callable[[], dict[str, torch.Tensor]]:
        """Copy them on the device, without a wait. The result brings the copies to the host."""
        if not self._buffers:
            return dict
        copies = RunningStatistics([each[name] for each in self._buffers for name in _STATISTICS])

        def fetch() -> dict[str, torch.Tensor]:
            copies.copies = tuple(each.cpu() for each in copies.copies)  # type: ignore[assignment]
            return dict(zip(self._names, copies.values))

        return fetch


@dataclass(frozen=True)
class Mark:
    """A rank between two steps.

    Attributes:
        number: How many marks the run has made. All ranks make theirs at the same points.
        copied: On CUDA, the event after which the statistics' copies can be read.
    """

    number: int
    draws: Draws
    statistics: Callable[[], dict[str, torch.Tensor]]
    copied: Any


class Bystanders:
    """Every rank constructs one at the same point.

    Args:
        averages: Gives the statistics of the moving averages, which stand still during a step.
    """

    def __init__(self, runner: Runner, averages: Callable[[], dict[str, torch.Tensor]]) -> None:
        run = RunnerView(runner)
        self._device, self._averages = run.device, averages
        self._layers = BatchNorms(run.bare_model, '0', run.device)
        self.latest = self.window_start = Mark(0, Draws(runner), dict, None)
        self._has_answered = False
        self._mailbox = Mailbox()
        self._mailbox.listen(self._look)

    def close(self) -> None:
        self._mailbox.close()

    def mark(self, draws: Draws) -> None:
        statistics, copied = self._layers.copy(), None
        if self._device.type == 'cuda':
            copied = torch.cuda.current_stream(self._device).record_event()
        self.latest = Mark(self.latest.number + 1, draws, statistics, copied)

    def claim(self, mark: Mark) -> bool:
        """Ask for the others' marks. False if another rank was first, and so saves the run."""
        with suppress(RuntimeError):  # The store's host has gone.
            if self._mailbox.count('claims', 1) > 1:
                return False
            self._mailbox.put('request', json.dumps([self.latest.number, mark.number]).encode())
        return True

    def collect(self) -> list[dict[str, Any]]:
        """Each rank's generators and buffers, or nothing unless all have answered."""
        mailbox, ranks = self._mailbox, self._mailbox.ranks
        with suppress(RuntimeError):
            if mailbox.wait_for(lambda: mailbox.count('heard') == ranks, _HEARING_SECONDS):
                mailbox.wait_for(lambda: mailbox.count('answered') == ranks, _FINISHING_SECONDS)
            answers = [mailbox.get(f'answer/{rank}') for rank in range(ranks)]
            if all(answers):
                return [torch.load(io.BytesIO(each or b''), weights_only=False) for each in answers]
        return []

    def report_saved(self, text: str) -> None:
        with suppress(RuntimeError):
            self._mailbox.put('saved', text.encode())

    def wait_until_saved(self) -> str:
        """A launcher kills all ranks when one exits, so none leaves before the save."""
        with suppress(RuntimeError):
            text = self._mailbox.wait_for(lambda: self._mailbox.get('saved'), _FINISHING_SECONDS)
            return (text or b'').decode()
        return ''

    def _look(self) -> None:
        mailbox = self._mailbox
        if self._has_answered or not (request := mailbox.get('request')):
            return
        self._has_answered = True
        mailbox.count('heard', 1)
        reached, wanted = json.loads(request)
        mailbox.wait_for(lambda: self.latest.number >= reached, _FINISHING_SECONDS)
        try:
            for mark in (self.latest, self.window_start):
                if mark.number == wanted:
                    mailbox.put(f'answer/{mailbox.rank}', self._pack(mark))
        finally:
            mailbox.count('answered', 1)

    def _pack(self, mark: Mark) -> bytes:
        stream = None
        if mark.copied is not None:  # The step's own stream waits for the rank that has stopped.
            stream = torch.cuda.Stream(self._device)
            stream.wait_event(mark.copied)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            buffers = {**mark.statistics(), **self._averages()}
        file = io.BytesIO()
        torch.save(dict(generators=mark.draws.to_plain(), buffers=buffers), file)
        return file.getvalue()
