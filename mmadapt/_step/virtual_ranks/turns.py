"""Running several ranks' steps in one process, one at a time, from meeting to meeting.

Each rank has a thread, because torch keeps a step's context for each thread: the grad mode,
autocast, the hooks on saved tensors, and the backward pass that is under way. Coroutines would
share those. Only one thread ever runs, and the order is fixed, so a run can be repeated.
"""

from __future__ import annotations

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from mmadapt import _torch
from mmadapt._core.errors import AdaptError


class _AbandonedError(BaseException):
    """Unwinds a rank once another has failed. No ``except Exception`` of a model catches it."""


class Turns:
    """One step of ``count`` ranks. The first of them runs on the caller's thread.

    Args:
        count: The ranks.
        switch: Called with the rank that pauses and the one that goes on.

    Attributes:
        rank: Whose turn it is.
    """

    def __init__(self, count: int, switch: Callable[[int, int], None]) -> None:
        self.count, self.rank, self._switch = count, 0, switch
        self._signals: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(count)]
        self._unfinished = set(range(count))
        self._offers: list[Any] = []
        self._purpose: Hashable = None
        self._outcome: Any = None
        self._errors: list[BaseException] = []

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        """The result of ``work`` for each rank. The first error is raised once all have ended."""
        results: list[Any] = [None] * self.count
        threads = [_thread(rank) for rank in range(1, self.count)]

        def in_turn(rank: int) -> None:
            self._wait(rank)
            results[rank] = self._finish(rank, work)
            self._hand_on()

        for rank, thread in enumerate(threads, start=1):
            thread.put(functools.partial(contextvars.copy_context().run, in_turn, rank))
        self._signals[0].put(None)
        in_turn(0)
        self._wait(0)
        self._offers, self._outcome = [], None
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()
        return results

    def meet(self, purpose: Hashable, offer: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Wait for all ranks. Each gets the one result of ``combine`` on their offers."""
        rank = self.rank
        if self._errors:
            raise _AbandonedError
        if len(self._unfinished) < self.count:
            raise _out_of_step('has ended its step', f'waits in {purpose}')
        if self._offers and purpose != self._purpose:
            raise _out_of_step(f'waits in {self._purpose}', f'waits in {purpose}')
        self._purpose = purpose
        self._offers.append(offer)
        if len(self._offers) == self.count:
            offers, self._offers = self._offers, []
            self._outcome = combine(offers)
        self._hand_on()
        self._wait(rank)
        if self._errors:
            raise _AbandonedError
        return self._outcome

    def _finish(self, rank: int, work: Callable[[int], Any]) -> Any:
        try:
            result = None if self._errors else work(rank)
            if self._offers:
                raise _out_of_step(f'waits in {self._purpose}', 'has ended its step')
        except BaseException as error:
            self._errors.append(error)
            with suppress(Exception):
                _torch.drain_autograd()
            return None
        finally:
            self._unfinished.remove(rank)
        return result

    def _hand_on(self) -> None:
        """To the next rank that has work left, and at the end back to the first."""
        order = (each % self.count for each in range(self.rank + 1, self.rank + self.count + 1))
        following = next((rank for rank in order if rank in self._unfinished), 0)
        if following != self.rank and not self._errors:
            try:
                self._switch(self.rank, following)
            except BaseException as error:
                self._errors.append(error)
        self.rank = following
        self._signals[following].put(None)

    def _wait(self, rank: int) -> None:
        try:
            self._signals[rank].get()
        except BaseException as error:  # Ctrl-C. The others must let go of the model first.
            self._errors.append(error)
            self._signals[rank].get()


def _out_of_step(first: str, second: str) -> AdaptError:
    return AdaptError(
        f"One of the recipe's devices {first}, while another {second}. Real devices would hang "
        'there. Have the model make the same calls to the other ranks for every batch.'
    )


@functools.cache
def _thread(rank: int) -> SimpleQueue[Callable[[], None]]:
    """A rank keeps its thread, since cuDNN tunes its kernels anew for each."""
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name=f'virtual rank {rank}', daemon=True).start()
    return jobs


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_thread.cache_clear)
