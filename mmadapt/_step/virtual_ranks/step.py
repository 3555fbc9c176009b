"""One iteration as the training steps of several virtual ranks, and one update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import StepPlan
from mmadapt._engine.accumulation import at_loss_scale_of, begins_update, weighted, without_update
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._state.backup import BatchBackup, GradientBackup
from mmadapt._state.rng import preserve_rng
from mmadapt._step.micro_batches import merge_logs
from mmadapt._step.virtual_ranks.collate import PieceCollate, SmallerPieces
from mmadapt._step.virtual_ranks.ddp_options import DdpOptions
from mmadapt._step.virtual_ranks.normalizers import SharedNormalizers, rescaled
from mmadapt._step.virtual_ranks.state import DeviceStates

Step = Callable[[Any, Any], dict]


@dataclass(frozen=True)
class Pieces:
    """How a rank's batch stands for those of the recipe's devices.

    Attributes:
        plan: Its remedies are in force during each piece.
        collate: What put the batch together; ``None`` if the batch is one piece.
        devices: How many of the recipe's devices the rank stands for.
        loss_weight: What the loss is multiplied by.
        shared_normalizers: Whether the model calls ``reduce_mean``.
        normalizer_scale: What its results are multiplied by.
    """

    plan: StepPlan
    collate: PieceCollate | SmallerPieces | None
    devices: float
    loss_weight: float
    shared_normalizers: bool
    normalizer_scale: float


class VirtualRanksStep:
    """Wraps ``train_step``. Each piece goes through it as one iteration of accumulation would.

    Args:
        runner: The run.
        pieces: How to run them. It may be replaced between iterations.
        states: The virtual ranks' own state.
    """

    def __init__(self, runner: Runner, pieces: Pieces, states: DeviceStates) -> None:
        self.pieces, self._states = pieces, states
        self._model, self._ddp = RunnerView(runner).bare_model, DdpOptions.of(runner)

    def __call__(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        how = self.pieces
        if how.collate is None:
            weight, scale = how.loss_weight, how.normalizer_scale
            with (
                at_loss_scale_of(optim_wrapper, how.devices),
                weighted(optim_wrapper, weight) if weight != 1 else nullcontext(),
                rescaled(scale) if scale != 1 else nullcontext(),
            ):
                return self._run(step, data, optim_wrapper)
        # The first rank goes last: it is the one whose state stays, and that takes the update.
        pieces = list(enumerate(how.collate.split(data)))[::-1]
        groups = optim_wrapper.optimizer.param_groups
        gradients = GradientBackup([each for group in groups for each in group['params']], False)
        self._states.begin_iteration()
        try:
            if self._ddp.broadcasts_buffers and begins_update(optim_wrapper):
                self._ddp.broadcast_to_real_ranks()
                self._states.broadcast_buffers()
            with at_loss_scale_of(optim_wrapper, how.devices):
                return self._run_pieces(step, pieces, optim_wrapper)
        except Exception:
            gradients.restore()  # A checkpoint may follow, and must hold no part of this batch.
            raise
        finally:
            self._states.end_iteration()

    def _run(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        with self.pieces.plan.remedies_applied(self._model):
            return step(data, optim_wrapper)

    def _run_pieces(self, step: Step, pieces: list, optim_wrapper: Any) -> dict:
        sizes = [count for _, (count, _) in pieces]
        normalizers = None
        if self.pieces.shared_normalizers:
            normalizers = self._collect_normalizers(step, pieces, optim_wrapper)
        logs = []
        while pieces:
            # Popped, since a preprocessor may leave its output in the piece.
            rank, (count, piece) = pieces.pop(0)
            with ExitStack() as stack:
                # DDP weighs the ranks alike, even where one of them has a sample less.
                stack.enter_context(weighted(optim_wrapper, self.pieces.loss_weight / len(sizes)))
                stack.enter_context(self._states.as_rank(rank))
                if rank:
                    stack.enter_context(_as_other_rank(optim_wrapper, self._ddp.static_graph))
                if normalizers:
                    stack.enter_context(normalizers.supplying(count))
                log = self._run(step, piece, optim_wrapper) or {}
            logs.append({k: v.detach() if torch.is_tensor(v) else v for k, v in log.items()})
        return merge_logs(logs, sizes)

    def _collect_normalizers(
        self, step: Step, pieces: list, optim_wrapper: Any
    ) -> SharedNormalizers:
        normalizers = SharedNormalizers(self._model)
        # The second pass must draw the same random numbers, and find the same batch.
        with preserve_rng(), torch.no_grad(), Patch(optim_wrapper, 'backward', _do_nothing):
            for rank, (count, piece) in pieces:
                backup = BatchBackup(piece, True)
                with (
                    self._states.as_rank(rank, keeps=False),
                    _as_other_rank(optim_wrapper),
                    normalizers.collecting(count),
                ):
                    step(piece, optim_wrapper)
                backup.restore()
        normalizers.reduce(self.pieces.normalizer_scale)
        return normalizers


@contextmanager
def _as_other_rank(optim_wrapper: Any, syncs: bool = False) -> Iterator[None]:
    """A static graph cannot do without ``syncs``. Averaging a sum again leaves it as it is."""
    with (
        without_update(optim_wrapper, _refuse_own_update),
        Patch(optim_wrapper, 'should_sync', lambda: syncs),
    ):
        yield


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _refuse_own_update(*_: Any, **__: Any) -> NoReturn:
    raise AdaptError(
        "The model's train_step steps or clears the optimizer by itself, so it cannot run in "
        'pieces. Leave the update to optim_wrapper.update_params.'
    )
