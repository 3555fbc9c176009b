"""Standing between a model and the other ranks.

``torch.distributed``'s functions all end in a method of ``ProcessGroup``. Patching that class
reaches every group and every style of import, from any thread.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from mmadapt import _torch
from mmadapt._engine.patch import Patch


class Kind(enum.Enum):
    ALL_REDUCE = enum.auto()
    GATHER = enum.auto()  # into a list of tensors for each input
    GATHER_INTO = enum.auto()  # into one tensor for each input
    REDUCE_SCATTER = enum.auto()
    REDUCE_SCATTER_FROM = enum.auto()
    ALL_TO_ALL = enum.auto()
    FROM_OR_TO_ROOT = enum.auto()
    BARRIER = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()


_KINDS = {
    'allreduce': Kind.ALL_REDUCE,
    'allreduce_coalesced': Kind.ALL_REDUCE,
    'allgather': Kind.GATHER,
    'gather': Kind.GATHER,
    _torch.ALL_GATHER_INTO: Kind.GATHER_INTO,
    'all_gather_single': Kind.GATHER_INTO,
    'all_gather_single_coalesced': Kind.GATHER_INTO,
    'allgather_into_tensor_coalesced': Kind.GATHER_INTO,
    'reduce_scatter': Kind.REDUCE_SCATTER,
    _torch.REDUCE_SCATTER_FROM: Kind.REDUCE_SCATTER_FROM,
    'reduce_scatter_single': Kind.REDUCE_SCATTER_FROM,
    'reduce_scatter_single_coalesced': Kind.REDUCE_SCATTER_FROM,
    'reduce_scatter_tensor_coalesced': Kind.REDUCE_SCATTER_FROM,
    'alltoall': Kind.ALL_TO_ALL,
    'alltoall_base': Kind.ALL_TO_ALL,
    'all_to_all_single': Kind.ALL_TO_ALL,
    'broadcast': Kind.FROM_OR_TO_ROOT,
    'reduce': Kind.FROM_OR_TO_ROOT,
    'scatter': Kind.FROM_OR_TO_ROOT,
    'barrier': Kind.BARRIER,
    'monitored_barrier': Kind.BARRIER,
    'send': Kind.SEND,
    'recv': Kind.RECEIVE,
}


@dataclass
class Collective:
    """One call of a ``ProcessGroup`` method. Its first argument is what it writes to."""

    name: str
    group: Any
    args: tuple
    kwargs: dict
    _receivers: list[Handler]

    @property
    def kind(self) -> Kind | None:
        """``None`` for a call whose effect is not known."""
        kind = _KINDS.get(self.name)
        return kind if self.args or kind is Kind.BARRIER else None

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [] if self.kind in (None, Kind.BARRIER, Kind.SEND) else flatten(self.args[0])

    def pass_on(self) -> Any:
        """Hand the call to the next handler outwards, and after the last to the other ranks."""
        if self._receivers:
            return self._receivers.pop()(self)
        return _torch.communicating_methods()[self.name](self.group, *self.args, **self.kwargs)


# Returns what the method would: something to ``wait()`` on.
Handler = Callable[[Collective], Any]
# Each with the thread that gave it, from the outside in.
_handlers: list[tuple[int, Handler]] = []
_patches, _lock = ExitStack(), threading.Lock()


class Done:
    """A finished collective."""

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def flatten(tensors: Any) -> list[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    return [tensor for item in tensors for tensor in flatten(item)]


@contextmanager
def intercept_collectives(handler: Handler) -> Iterator[None]:
    """Send every collective to ``handler``, and not to the other ranks. The innermost is asked."""
    entry = threading.get_ident(), handler
    with _lock:
        if not _handlers:
            for name in _torch.communicating_methods():
                _patches.enter_context(Patch(torch.distributed.ProcessGroup, name, _method(name)))
        _handlers.append(entry)
    try:
        yield
    finally:
        with _lock:
            _handlers.remove(entry)
            if not _handlers:
                _patches.close()


def _method(name: str) -> Callable[..., Any]:
    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        by_thread: dict[int, list[Handler]] = {}
        latest: list[Handler] = []
        for thread, handler in _handlers.copy():
            (latest := by_thread.setdefault(thread, [])).append(handler)
        # A thread with no handler, such as autograd's, works for the step that began last.
        receivers = by_thread.get(threading.get_ident(), latest)
        return Collective(name, group, args, kwargs, receivers).pass_on()

    return method
