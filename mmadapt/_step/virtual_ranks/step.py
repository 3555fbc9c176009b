"""One iteration as the training steps of several virtual ranks, and one update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from mmadapt._core.plan import StepPlan
from mmadapt._engine.accumulation import at_loss_scale_of, begins_update, weighted
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._state.backup import BatchBackup, GradientBackup
from mmadapt._state.rng import preserve_rng
from mmadapt._step.errors import CannotRecoverError, StartOverError
from mmadapt._step.micro_batches import merge_logs
from mmadapt._step.remedies import without_recomputing
from mmadapt._step.virtual_ranks.collate import PieceCollate, SmallerPieces
from mmadapt._step.virtual_ranks.ddp_options import DdpOptions
from mmadapt._step.virtual_ranks.lockstep import Lockstep
from mmadapt._step.virtual_ranks.normalizers import SharedNormalizers, rescaled
from mmadapt._step.virtual_ranks.state import DeviceStates
from mmadapt._step.virtual_ranks.updates import as_other_rank, drop_gradients, past_ddp

Step = Callable[[Any, Any], dict]


class NoRoomForLockstepError(StartOverError):
    """No exact remedy was enough, and recovery has come to split the batch."""


@dataclass(frozen=True)
class Pieces:
    """How a rank's batch stands for those of the recipe's devices.

    Attributes:
        plan: Its remedies are in force during each piece.
        collate: What put the batch together; ``None`` if the batch is one piece.
        devices: How many of the recipe's devices the rank stands for.
        loss_weight: What the loss is multiplied by.
        ranks_weight: And by this, for a model that counts the ranks and finds only the real ones.
        shared_normalizers: Whether the model calls ``reduce_mean``.
        normalizer_scale: What its results are multiplied by.
        lockstep: Whether the pieces run side by side, and meet at each collective.
    """

    plan: StepPlan
    collate: PieceCollate | SmallerPieces | None
    devices: float
    loss_weight: float
    ranks_weight: float
    shared_normalizers: bool
    normalizer_scale: float
    lockstep: bool

    @property
    def weight(self) -> float:
        return self.loss_weight * self.ranks_weight


class VirtualRanksStep:
    """Wraps ``train_step``. Each piece goes through it as one iteration of accumulation would.

    Args:
        runner: The run.
        pieces: How to run them. It may be replaced between iterations.
        states: The virtual ranks' own state.
    """

    def __init__(self, runner: Runner, pieces: Pieces, states: DeviceStates) -> None:
        self.pieces, self.states = pieces, states
        self._model, self._ddp = RunnerView(runner).bare_model, DdpOptions.of(runner)
        self.lockstep = Lockstep(runner, states)
        # While pieces run in lockstep: the batch, and the wrapper's way to update.
        self._whole: tuple[Any, Any] | None = None
        self._has_ended_a_piece = False
        self._only_reads_pixels = self._has_written_pixels = False

    @property
    def can_start_over(self) -> bool:
        """Whether undoing the piece that is under way leaves nothing of this iteration."""
        is_averaging = self.pieces.collate is None or self._ddp.static_graph
        return not self._has_ended_a_piece and not (self._ddp.wrapper is not None and is_averaging)

    def __call__(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        how, self._has_ended_a_piece = self.pieces, False
        if how.collate is None and not how.lockstep:
            weight, scale = how.weight, how.normalizer_scale
            with (
                at_loss_scale_of(optim_wrapper, how.devices),
                weighted(optim_wrapper, weight) if weight != 1 else nullcontext(),
                rescaled(scale) if scale != 1 else nullcontext(),
            ):
                return self._run(step, data, optim_wrapper)
        self.states.begin_iteration()
        try:
            if self._ddp.broadcasts_buffers and begins_update(optim_wrapper):
                self._ddp.broadcast_to_real_ranks()
                self.states.broadcast_buffers()
            if how.lockstep:
                return self._run_together(step, data, optim_wrapper)
            return self._run_one_by_one(step, data, optim_wrapper)
        finally:
            self.states.end_iteration()

    def split(self, data: Any) -> list[tuple[int, Any]]:
        """The number of samples and the batch of each virtual rank."""
        return self.pieces.collate.split(data) if self.pieces.collate else [(1, data)]

    def _run_together(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        """``step`` is recovery's, if the run has that, and leads to ``in_lockstep``."""
        self._whole = data, optim_wrapper.update_params
        try:
            with (
                past_ddp(self._ddp.wrapper, self._trained(), optim_wrapper, len(self.split(data))),
                without_recomputing(),
            ):
                return self._run(step, data, optim_wrapper)
        finally:
            self._whole = None

    def in_lockstep(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        """Wraps the model's own ``train_step``, for one attempt at an iteration."""
        if self._whole is None:
            return step(data, optim_wrapper)
        if data is not self._whole[0] or optim_wrapper.update_params != self._whole[1]:
            if get_world_size() == 1:
                raise NoRoomForLockstepError
            raise CannotRecoverError('one rank cannot leave the lockstep of the others')
        sizes, pieces = zip(*self.split(data))
        try:
            with weighted(optim_wrapper, self.pieces.loss_weight):
                logs = self.lockstep(step, pieces, optim_wrapper)
        except BaseException:
            drop_gradients(self._trained())
            raise
        return merge_logs([*map(_detached, logs)], [*sizes])

    def _trained(self) -> list[Any]:
        return [each for each in self._model.parameters() if each.requires_grad]

    def _run_one_by_one(self, step: Step, data: Any, optim_wrapper: Any) -> dict:
        # The first rank goes last: it is the one whose state stays, and that takes the update.
        pieces = list(enumerate(self.split(data)))[::-1]
        groups = optim_wrapper.optimizer.param_groups
        gradients = GradientBackup([each for group in groups for each in group['params']], False)
        try:
            with (
                at_loss_scale_of(optim_wrapper, self.pieces.devices),
                self.states.all_or_nothing(),
            ):
                return self._run_pieces(step, pieces, optim_wrapper)
        except Exception:
            gradients.restore()  # A checkpoint may follow, and must hold no part of this batch.
            raise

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
                stack.enter_context(weighted(optim_wrapper, self.pieces.weight / len(sizes)))
                stack.enter_context(self.states.as_rank(rank))
                if rank:
                    stack.enter_context(as_other_rank(optim_wrapper, self._ddp.static_graph))
                if normalizers:
                    stack.enter_context(normalizers.supplying(count))
                logs.append(_detached(self._run(step, piece, optim_wrapper)))
            self._has_ended_a_piece = True
        return merge_logs(logs, sizes)

    def _collect_normalizers(
        self, step: Step, pieces: list, optim_wrapper: Any
    ) -> SharedNormalizers:
        normalizers = SharedNormalizers(self._model)
        # The second pass must draw the same random numbers, and find the same batch.
        with preserve_rng(), torch.no_grad(), Patch(optim_wrapper, 'backward', _do_nothing):
            for rank, (count, piece) in pieces:
                with (
                    self._left_as_found(piece),
                    self.states.as_rank(rank, keeps=False),
                    as_other_rank(optim_wrapper),
                    normalizers.collecting(count),
                ):
                    step(piece, optim_wrapper)
        normalizers.reduce(self.pieces.normalizer_scale)
        return normalizers

    @contextmanager
    def _left_as_found(self, piece: Any) -> Iterator[None]:
        """Images of bytes are copied only until a step has shown that the model just reads them."""
        backup = BatchBackup(piece, True, watch_pixels=True)
        with_pixels = None if self._only_reads_pixels else BatchBackup(piece, True)
        yield
        self._only_reads_pixels = not (self._has_written_pixels or backup.lost_a_tensor())
        self._has_written_pixels = not self._only_reads_pixels
        if self._has_written_pixels and with_pixels is None:
            raise AdaptError(
                "The model has begun to write into the batch's images. To average reduce_mean over "
                'the micro-batches, each must run twice on the same images. Have the model work on '
                'a copy.'
            )
        (with_pixels or backup).restore()


def _detached(log: dict | None) -> dict:
    return {k: v.detach() if torch.is_tensor(v) else v for k, v in (log or {}).items()}


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
