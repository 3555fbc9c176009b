"""Letting each rank probe by itself, and then compare notes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from mmengine.dist import all_gather_object, get_rank, get_world_size

from mmadapt import _torch
from mmadapt._core.errors import AdaptError
from mmadapt._engine.patch import Patch
from mmadapt._memory.devices import count_ranks_on_card
from mmadapt._step.collectives import Collective, Done, Kind, flatten, intercept_collectives

T = TypeVar('T')


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Run ``work`` on each rank in isolation, and give every rank all the results.

    If it raises on one rank, it raises on all of them, so that none waits for ever.
    """
    if get_world_size() == 1:
        return [work()]
    count_ranks_on_card()
    try:
        with (
            intercept_collectives(_emulate),
            _torch.functional_collectives_refused(_refusal),
            # It would unpickle the empty buffer in which a rank waits for the objects.
            Patch(torch.distributed, 'broadcast_object_list', _keep_local_values),
        ):
            outcome: tuple[Any, str | None] = (work(), None)
    except Exception as error:
        all_gather_object((None, f'rank {get_rank()} failed with {error!r}'))
        raise
    outcomes = all_gather_object(outcome)
    for _, failure in outcomes:
        if failure:
            raise RuntimeError(f'AutoBatchSizeHook stops on every rank, because {failure}.')
    return [result for result, _ in outcomes]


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


def _all_gather_into(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    for output, tensor in zip(flatten(outputs), flatten(inputs)):
        output.view(group.size(), -1).copy_(tensor.reshape(1, -1))


def _reduce_scatter(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    for output, parts in zip(outputs, inputs):
        output.copy_(parts[group.rank()])


def _reduce_scatter_from(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    for output, tensor in zip(flatten(outputs), flatten(inputs)):
        output.view(-1).copy_(tensor.reshape(group.size(), -1)[group.rank()])


def _all_to_all(group: Any, outputs: Any, inputs: Any, *_: Any) -> None:
    _all_gather(group, [[output] for output in flatten(outputs)], flatten(inputs))


def _keep_local_values(*_: Any, **__: Any) -> None:
    """What a broadcast, a barrier and their kin do when every rank is this one."""


_EMULATIONS: dict[Kind | None, Callable[..., None]] = {
    Kind.ALL_REDUCE: _all_reduce,
    Kind.GATHER: _all_gather,
    Kind.GATHER_INTO: _all_gather_into,
    Kind.REDUCE_SCATTER: _reduce_scatter,
    Kind.REDUCE_SCATTER_FROM: _reduce_scatter_from,
    Kind.ALL_TO_ALL: _all_to_all,
    Kind.FROM_OR_TO_ROOT: _keep_local_values,
    Kind.BARRIER: _keep_local_values,
}


def _emulate(call: Collective) -> Done:
    """Act as if every rank held this rank's data.

    SyncBN, ``reduce_mean`` and ``all_gather`` then take their real memory, but never wait for a
    rank that has run out.
    """
    if call.kind not in _EMULATIONS:
        raise _refusal(f'ProcessGroup.{call.name}')
    with torch.no_grad():
        _EMULATIONS[call.kind](call.group, *call.args)
    return Done()


def _refusal(name: str) -> AdaptError:
    return AdaptError(
        f'The model talks to other ranks through {name}, which AutoBatchSizeHook cannot emulate '
        'while each rank probes by itself. Set the batch size by hand.'
    )
