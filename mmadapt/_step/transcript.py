"""Letting one rank repeat a computation that talks to the others, without their noticing.

An exact repeat makes the same calls with the same inputs. So it is given the results that this
rank has already received, and talks to the others only from where the first run stopped.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from mmengine.dist import get_world_size

from mmadapt import _torch
from mmadapt._step.collectives import Collective, Done, intercept_collectives
from mmadapt._step.errors import CannotRecoverError

_DIVERGED = 'the retry did not make the calls to the other ranks that the first attempt had made'
_TALKS = (
    'one rank cannot split its batch alone, because the model talks to the other ranks within '
    'a step (as SyncBN, reduce_mean and all_gather do)'
)


class _Entry:
    """Takes the place of a collective's ``Work``, and copies its results when they arrive."""

    def __init__(self, call: Collective) -> None:
        self.signature = _signature(call)
        self._outputs = call.outputs
        # Allocated before the call, where running out of memory does no harm.
        self.results = [torch.empty_like(output) for output in self._outputs]
        self.work: Any = None
        self.is_faithful = True

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        finished = self.work is None or self.work.wait(*args, **kwargs) is not False
        if finished:
            _copy(self._outputs, self.results)
            self._outputs, self.work = [], None
        return finished

    def is_completed(self) -> bool:
        return (self.work is None or self.work.is_completed()) and self.wait()

    def __getattr__(self, name: str) -> Any:
        self.is_faithful = False  # through a future, the results may change before they are copied
        return getattr(self.work, name)


def _signature(call: Collective) -> tuple:
    return call.name, id(call.group), [(each.shape, each.dtype) for each in call.outputs]


@torch.no_grad()
def _copy(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    for source, target in zip(sources, targets):
        target.data.copy_(source)  # a real collective does not advance the version either


class Transcript:
    """The collectives of one computation, over all of its runs. On one rank it does nothing.

    Args:
        keeps_results: False where they are too large, as the weights that FSDP gathers are. A
            collective then rules out another run.
    """

    def __init__(self, keeps_results: bool = True) -> None:
        self.is_complete = False
        """Set it once a run has finished, so that no later run can add a collective."""
        self._keeps_results = keeps_results
        self._groups = _torch.process_groups() if get_world_size() > 1 else []
        self._entries: list[_Entry] = []
        self._position = 0
        self._problem: str | None = None
        self._silent = False
        self._mark: int | None = None

    def following(self) -> AbstractContextManager[None]:
        """A context for one run: it replays what earlier runs received, and records the rest."""
        return self._following() if self._groups else nullcontext()

    @contextmanager
    def _following(self) -> Iterator[None]:
        self._position, self._mark = 0, self._count()
        try:
            with intercept_collectives(self._handle):
                yield
        finally:
            self.stop_counting()

    @property
    def problem(self) -> str | None:
        """Why there can be no further run."""
        if not all(entry.is_faithful for entry in self._entries):
            return 'the step took the future of a collective, whose result cannot be replayed'
        return self._problem

    def check_caught_up(self) -> None:
        """Raise if this run has left out a collective that the other ranks have seen."""
        if self._position < len(self._entries):
            raise CannotRecoverError(_DIVERGED)

    @contextmanager
    def silence(self) -> Iterator[None]:
        """For the rest of a run that is no exact repeat: a collective raises, and is not sent."""
        if self._position < len(self._entries):
            raise CannotRecoverError(_TALKS)
        self._silent = True
        try:
            yield
        finally:
            self._silent = False

    def check_silence(self) -> None:
        """Raise if a collective has got past ``silence``."""
        with self.uncounted():
            if self._problem:
                raise CannotRecoverError(self._problem)

    def _handle(self, call: Collective) -> Any:
        if self._silent:
            raise CannotRecoverError(_TALKS)
        if self._position < len(self._entries):
            return self._replay(call, self._entries[self._position])
        if self.is_complete:
            raise CannotRecoverError(_DIVERGED)
        if not self._keeps_results:
            self._problem = 'the model talks to the other ranks within a step, and not under DDP'
            with self.uncounted():
                return call.pass_on()
        entry = _Entry(call)
        if call.kind is None:
            self._problem = f'the model calls ProcessGroup.{call.name}, which cannot be replayed'
        try:
            with self.uncounted():
                entry.work = call.pass_on()
        except Exception:
            self._problem = 'a collective failed, so it is not known what the other ranks received'
            raise
        self._entries.append(entry)
        self._position += 1
        if call.kind is None:
            return entry.work
        if entry.work is None:  # it ran on the current stream
            entry.wait()
            return None
        return entry

    def _replay(self, call: Collective, entry: _Entry) -> Done:
        if entry.signature != _signature(call):
            raise CannotRecoverError(_DIVERGED)
        entry.wait()
        _copy(entry.results, call.outputs)
        self._position += 1
        return Done()

    # Compiled extensions reach a group without passing through Python. The group counts them.

    def _count(self) -> int:
        return sum(map(_torch.collectives_started, self._groups))

    def stop_counting(self) -> None:
        """From here on, the collectives that go past Python are DDP's own."""
        if self._mark is not None and self._mark != self._count():
            self._problem = 'the model talks to the other ranks past torch.distributed'
        self._mark = None

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        was_counting = self._mark is not None
        self.stop_counting()
        try:
            yield
        finally:
            self._mark = self._count() if was_counting else None
