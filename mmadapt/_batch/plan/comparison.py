"""Comparing the loss of some samples in pieces of two sizes, at the run's present weights."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from mmadapt._batch.probe.losses import Losses, Terms, turn_off_dropout
from mmadapt._batch.probe.prepared import preprocessed_once
from mmadapt._engine.patch import Patch
from mmadapt._state.backup import ModuleBackup
from mmadapt._state.rng import preserve_rng
from mmadapt._state.tensors import TensorCopies
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.virtual_ranks.normalizers import SharedNormalizers
from mmadapt._step.virtual_ranks.sync_norm import training_norms

# A loss that samples at random is compared again, until a difference is within its noise.
_MOST_ROUNDS, _STANDARD_ERRORS = 8, 6
_WORK_TOLERANCE = 0.05


@dataclass(frozen=True)
class Cut:
    """A size of piece, with what its loss and its ``reduce_mean`` are multiplied by."""

    size: int
    loss_weight: float = 1.0
    normalizer_scale: float = 1.0


class Comparison:
    """Finds what differs but for BatchNorm's statistics and padding, and leaves no trace.

    Attributes:
        uses_normalizers: Whether the model has called ``reduce_mean``.
    """

    def __init__(self, model: Any, optim_wrapper: Any, first: Cut, second: Cut) -> None:
        self._model, self._optim_wrapper = model, optim_wrapper
        self._small, self._large = sorted((first, second), key=lambda cut: cut.size)
        self._work: Counter[str] = Counter()
        # The sum of what reaches each layer, in this pass and in each piece.
        self._sums: dict[str, Any] = defaultdict(float)
        self._contents: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.uses_normalizers = False

    def difference(self, batch: Any, stacked: bool) -> str:
        """What differs for a ``batch`` of the larger size; empty if nothing does."""
        with self._on_equal_terms(batch, stacked) as (losses, backup):
            history: list[Terms] = []
            suspects: list[str] = []
            for _ in range(_MOST_ROUNDS):
                history.append(self._excess(losses, backup))
                names = suspects or history[0]
                if not (suspects := [n for n in names if _stands_out(n, history)]):
                    return ''
        return max(suspects, key=lambda name: name not in ('the loss', 'loss'))

    @contextmanager
    def _on_equal_terms(self, batch: Any, stacked: bool) -> Iterator[tuple[Losses, ModuleBackup]]:
        model, count = self._model, self._large.size
        with ExitStack() as stack:
            stack.enter_context(preserve_rng())
            stack.callback(ModuleBackup(model, on_host=True).restore)
            trained = (each for each in model.parameters() if each.requires_grad)
            stack.callback(TensorCopies(trained, on_host=True).restore)
            # In full precision, since kernels for another size round otherwise.
            stack.enter_context(Patch(self._optim_wrapper, 'optim_context', nullcontext))
            batch_of = stack.enter_context(preprocessed_once(model, batch, count, stacked))
            losses = Losses(model, self._optim_wrapper, batch_of)
            turn_off_dropout(model)
            norms = training_norms(model)
            for norm in norms:
                norm.momentum = 1.0  # type: ignore[assignment]
            losses(range(count))
            if losses.calls != {'update_params': 1}:
                raise CannotRecoverError('its train_step updates by itself')
            for norm in norms:  # From here on, every piece has the statistics of the whole.
                norm.eval()
            for name, module in model.named_modules():
                has_weights = next(module.parameters(recurse=False), None) is not None
                if has_weights and not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(self._note_input, f'what reaches {name}')
                    stack.enter_context(module.register_forward_pre_hook(hook))
            self._work.clear()
            yield losses, ModuleBackup(model, on_host=True)

    def _excess(self, losses: Losses, backup: ModuleBackup) -> Terms:
        """Each difference, in units of what rounding explains."""
        (whole,), (whole_work,) = self._run(self._large, losses, backup)
        self._contents.clear()
        parts, works = self._run(self._small, losses, backup)
        # Accelerators may multiply in less than single precision.
        tolerance = 1e-4 if next(self._model.parameters()).is_cpu else 2e-3
        floor = 1e-6 * abs(whole['']) * self._large.loss_weight + 1e-12
        excess = {}
        for name in dict.fromkeys(name for terms in (whole, *parts) for name in terms):
            expected = sum(part.get(name, 0) for part in parts) / len(parts)
            expected *= self._small.loss_weight
            found = whole.get(name, 0) * self._large.loss_weight
            excess[name or 'the loss'] = (found - expected) / (tolerance * abs(expected) + floor)
        # A cap on a batch's boxes hardly moves their mean loss, but fewer of them are trained.
        for name, total in sum(works, Counter()).items():
            # What is the same for every batch, such as a grid of positions, is no work on samples.
            is_as_large = all(work[name] == whole_work[name] for work in works)
            if not (is_as_large and len({*map(float, self._contents[name])}) <= 1):
                excess[name] = (whole_work[name] / total - 1) / _WORK_TOLERANCE
        return excess

    def _note_input(self, name: str, module: nn.Module, args: tuple) -> None:
        if args and isinstance(args[0], torch.Tensor):
            self._work[name] += args[0].numel()
            self._sums[name] = self._sums[name] + args[0].detach().sum().abs()

    def _run(
        self, cut: Cut, losses: Losses, backup: ModuleBackup
    ) -> tuple[list[Terms], list[Counter[str]]]:
        pieces = [range(at, at + cut.size) for at in range(0, self._large.size, cut.size)]
        shared = SharedNormalizers(self._model)

        def run_each(context: Any) -> tuple[list[Terms], list[Counter[str]]]:
            terms, works = [], []
            for piece in pieces:
                with context(cut.size):
                    terms.append(losses(piece))
                works.append(self._work.copy())
                for name, total in self._sums.items():
                    self._contents[name].append(total)
                self._sums.clear()
                backup.try_to_restore()
                self._work.clear()
            return terms, works

        found = run_each(shared.collecting)
        self.uses_normalizers |= shared.is_used
        if not shared.is_used or (len(pieces) == 1 and cut.normalizer_scale == 1):
            return found
        shared.reduce(cut.normalizer_scale)
        return run_each(shared.supplying)


def _stands_out(name: str, history: list[Terms]) -> bool:
    found = [excess.get(name, 0.0) for excess in history]
    if not all(map(math.isfinite, found)):
        return False
    noise = statistics.stdev(found) / math.sqrt(len(found)) if len(found) > 1 else 0
    return abs(statistics.mean(found)) > 1 + _STANDARD_ERRORS * noise
