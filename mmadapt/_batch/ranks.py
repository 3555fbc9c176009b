"""Letting each rank probe by itself, and then compare notes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from mmengine.dist import all_gather_object, get_rank, get_world_size

from mmadapt import _torch
from mmadapt._engine.patch import Patch

T = TypeVar('T')


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Run ``work`` on each rank in isolation, and give every rank all the results.

    If it raises on one rank, it raises on all of them, so that none waits for ever.
    """
    if get_world_size() == 1:
        return [work()]
    try:
        with _local_collectives():
            outcome: tuple[Any, str | None] = (work(), None)
    except Exception as error:
        all_gather_object((None, f'rank {get_rank()} failed with {error!r}'))
        raise
    outcomes = all_gather_object(outcome)
    for _, failure in outcomes:
        if failure:
            raise RuntimeError(f'AutoBatchSizeHook stops on every rank, because {failure}.')
    return [result for result, _ in outcomes]


class _Done:
    """A finished collective."""

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _all_reduce(group: Any, tensors: Any, options: Any = None, *_: Any) -> None:
    operation = getattr(options, 'reduceOp', options)
    if operation is None or operation == torch.distributed.ReduceOp.SUM:
        for tensor in tensors if isinstance(tensors, list) else [tensors]:
            if tensor.dtype != torch.bool:
                tensor.mul_(group.size())


def _all_gather(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    for copies, tensor in zip(outputs, inputs):
        for copy in copies:
            # Where ranks send tensors of different sizes, any finite values will do.
            copy.copy_(tensor) if copy.shape == tensor.shape else copy.zero_()


def _all_gather_into(group: Any, output: Any, tensor: Any, *_: Any) -> None:
    output.view(group.size(), -1).copy_(tensor.reshape(1, -1))


def _reduce_scatter(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    for output, parts in zip(outputs, inputs):
        output.copy_(parts[group.rank()])


def _reduce_scatter_from(group: Any, output: Any, tensor: Any, *_: Any) -> None:
    output.view(-1).copy_(tensor.reshape(group.size(), -1)[group.rank()])


def _all_to_all(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    for output, tensor in zip(outputs, inputs):
        _all_gather(group, [[output]], [tensor])


def _all_to_all_single(group: Any, output: Any, tensor: Any, *_: Any) -> None:
    _all_to_all(group, [output], [tensor])


def _keep_local_values(*_: Any) -> None:
    """What a broadcast, a barrier and their kin do when every rank is this one."""


# By the ProcessGroup method through which torch.distributed's functions communicate.
_EMULATIONS: dict[str, Callable[..., None]] = {
    'allreduce': _all_reduce,
    'allreduce_coalesced': _all_reduce,
    'allgather': _all_gather,
    'gather': _all_gather,
    _torch.ALL_GATHER_INTO: _all_gather_into,
    'reduce_scatter': _reduce_scatter,
    _torch.REDUCE_SCATTER_FROM: _reduce_scatter_from,
    'alltoall': _all_to_all,
    'alltoall_base': _all_to_all_single,
    'barrier': _keep_local_values,
    'broadcast': _keep_local_values,
    'reduce': _keep_local_values,
    'scatter': _keep_local_values,
}


@contextmanager
def _local_collectives() -> Iterator[None]:
    """Emulate collectives as if every rank held this rank's data.

    SyncBN, ``reduce_mean`` and ``all_gather`` then take their real memory, but never wait for a
    rank that has run out. Patching the class reaches every group and every style of import.
    """

    def as_method(emulation: Callable[..., None]) -> Callable[..., _Done]:
        def method(group: Any, *arguments: Any, **_: Any) -> _Done:
            with torch.no_grad():
                emulation(group, *arguments)
            return _Done()

        return method

    group_class = torch.distributed.ProcessGroup
    with ExitStack() as stack:
        for name in _EMULATIONS.keys() & vars(group_class).keys():
            stack.enter_context(Patch(group_class, name, as_method(_EMULATIONS[name])))
        yield
