"""What each device of a job holds for itself: all of the model but its trained parameters."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import print_log
from torch import nn

from mmadapt import _torch
from mmadapt._state.backup import ModuleBackup, found_in, warn_of_lost
from mmadapt._state.edits import Edits
from mmadapt._state.object_copies import ObjectCopies
from mmadapt._state.replica import Replica, trained_storages
from mmadapt._step.virtual_ranks.frozen_apart import FrozenApart


class DeviceStates:
    """Lets a model stand for several ranks in turn. Between iterations it is the first of them.

    What hooks do to it there is done to the others too, as each rank's own hooks would.

    Args:
        model: The bare model.
        per_device: False lets every rank write to the one state, as a gathered queue needs.
    """

    def __init__(self, model: nn.Module, per_device: bool = True) -> None:
        self._model, self._per_device = model, per_device
        self._replicas: dict[int, Replica] = {}
        self._present: Replica | None = None
        self._walks: dict[str, ObjectCopies] = {}
        self._broadcast: list[tuple[dict, str, torch.Tensor]] = []
        self._apart: FrozenApart | None = None
        self._unstarted: set[int] = set()
        self._has_warned = False

    def begin_iteration(self) -> None:
        """Look at the model again: a hook may have changed it."""
        if not self._per_device:
            self._backup = ModuleBackup(self._model)
            return
        self._trained = trained_storages(self._model, self._walks)
        before, self._replicas[0] = self._replicas.get(0), self._capture()
        if before is not None and (edits := Edits(before, self._replicas[0])):
            for rank in [*self._replicas][1:]:
                with self.as_rank(rank):
                    self._warn_of_overwritten(edits.apply(self._replicas[rank]))
            self._become(self._replicas[0])

    def broadcast_buffers(self) -> None:
        """In this iteration, start every rank from the buffers that the model has now."""
        if self._per_device:
            self._broadcast = [
                (at, name, at[name].detach().clone()) for at, name in self._buffers()
            ]

    @contextmanager
    def as_rank(self, rank: int, keeps: bool = True) -> Iterator[None]:
        """Run a step as one of the ranks, whose changes are dropped unless it ``keeps`` them."""
        if not self._per_device:
            backup = self._backup if keeps else ModuleBackup(self._model)
            yield
            if rank or not keeps:
                (backup.restore_frozen if keeps else backup.restore)()
            return
        self._become(self._replicas.get(rank, self._replicas[0]))
        self._take_broadcast()
        try:
            yield
            left = self._capture()
        except BaseException:
            self._present = None
            raise
        if keeps:
            self._replicas[rank] = left

    @contextmanager
    def in_turns(self, count: int) -> Iterator[None]:
        """Run a step as ``count`` ranks that ``switch``. It begins and ends as the first."""
        for rank in range(count):
            self._replicas.setdefault(rank, self._replicas[0])
        self._unstarted = set(range(count))
        self._apart = apart = FrozenApart(self._replicas.values(), self.shared_tensors())
        try:
            with self.all_or_nothing():
                self._take_turn(0)
                yield
                self._pause(0)
                self._apart = None
                if apart.ids:
                    self._bring_together(apart, count)
        finally:
            self._apart = None

    def switch(self, old: int, new: int) -> None:
        """In the middle of their steps."""
        self._pause(old)
        self._take_turn(new)

    def _pause(self, rank: int) -> None:
        assert self._apart is not None
        self._replicas[rank] = self._capture(self._apart.ids)
        self._apart.put_aside(rank)

    def _take_turn(self, rank: int) -> None:
        assert self._apart is not None
        self._become(self._replicas[rank])
        if rank in self._unstarted:
            self._unstarted.remove(rank)
            self._take_broadcast()
            self._apart.move_out(rank)
        else:
            self._apart.take_up(rank)

    def _bring_together(self, apart: FrozenApart, count: int) -> None:
        """Make each replica whole again. Where they are alike, they share one copy."""
        whole = None
        for rank in reversed(range(count)):
            self._become(self._replicas[rank])
            apart.move_back(rank)
            self._present = whole or self._present
            self._replicas[rank] = whole = self._capture()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """After a failure, no rank has taken a step."""
        before = dict(self._replicas)
        try:
            yield
        except BaseException:
            self._replicas, self._present = before, None
            raise

    def shared_tensors(self) -> list[torch.Tensor]:
        """The model's tensors, each of which holds the values of whichever rank it is."""
        parts = self._replicas[0].parts
        kinds = ('parameters', 'statistics', 'tensors')
        found = (each for kind in kinds for each in found_in(parts, kind))
        return [each for each in found if each is not None and not each.is_inference()]

    def _take_broadcast(self) -> None:
        if self._broadcast:
            targets = [buffers[name].data for buffers, name, _ in self._broadcast]
            _torch.copy_each(targets, [values for *_, values in self._broadcast])

    def end_iteration(self) -> None:
        self._broadcast = []
        if self._per_device:
            self._become(self._replicas[0])
        else:
            del self._backup

    def each_rank(self) -> Iterator[int]:
        """Between iterations, make the model each rank in turn, to be looked at."""
        if len(self._replicas) < 2:
            yield 0
            return
        self.begin_iteration()
        try:
            for rank, replica in self._replicas.items():
                self._become(replica)
                yield rank
        finally:
            self.end_iteration()

    def branch(self, changes: Mapping[int, Callable[[], None]]) -> None:
        """Before the first iteration, make each of these ranks the model with a change."""
        if self._per_device and changes.keys() - {0}:
            self.begin_iteration()
            for rank in sorted({0, *changes}, reverse=True):  # The others start from the first.
                with self.as_rank(rank):
                    if rank in changes:
                        changes[rank]()
            self.end_iteration()
        elif 0 in changes:
            changes[0]()

    def give_to_all(self, module: nn.Module, name: str) -> None:
        """Between iterations, give every rank the first one's value of an attribute."""
        value = getattr(module, name)
        self.begin_iteration()
        for rank in self._replicas:
            with self.as_rank(rank):
                setattr(module, name, value)
        self.end_iteration()

    @torch.no_grad()
    def average(self, kind: type = nn.Module) -> None:
        """Give all ranks the mean of their buffers, in modules of one kind."""
        if len(self._replicas) < 2:
            return
        self.begin_iteration()
        places = [(at, name) for at, name in self._buffers(kind) if at[name].is_floating_point()]
        sums = [torch.zeros_like(buffers[name]) for buffers, name in places]
        for rank in self._replicas:
            with self.as_rank(rank):
                for total, (buffers, name) in zip(sums, places):
                    total += buffers[name]
        for rank in self._replicas:
            with self.as_rank(rank):
                for total, (buffers, name) in zip(sums, places):
                    buffers[name].data.copy_(total / len(self._replicas))
        self.end_iteration()

    def _buffers(self, kind: type = nn.Module) -> list[tuple[Any, str]]:
        held = (vars(m)[_torch.BUFFERS] for m in self._model.modules() if isinstance(m, kind))
        return [(at, name) for at in held for name, buffer in at.items() if buffer is not None]

    def _capture(self, left_out: Collection[int] = ()) -> Replica:
        self._present = Replica(self._model, self._present, self._walks, self._trained, left_out)
        return self._present

    def _become(self, replica: Replica) -> None:
        if replica is not self._present:
            warn_of_lost(replica.restore(self._present))
            self._present = replica

    def _warn_of_overwritten(self, names: list[str]) -> None:
        if names and not self._has_warned:
            self._has_warned = True
            print_log(
                f'A hook or validation has changed {", ".join(dict.fromkeys(names))} in the model, '
                "of which each of the recipe's devices has its own. The change was made to the "
                "first device's value, and all devices now get that. If the new value depends on "
                'the old one, the result is affected.',
                logger='current',
                level=logging.WARNING,
            )
