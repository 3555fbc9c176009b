"""The recipe's job as a model sees it: a default process group whose ranks are the virtual ones.

All of ``torch.distributed`` ends in that group's methods, however it was imported and whoever wraps
it. A collective is a meeting of this process's ranks, and one real collective among the processes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_backend, get_dist_info

from mmadapt import _torch
from mmadapt._core.errors import AdaptError
from mmadapt._engine.patch import Patch
from mmadapt._step.collectives import Collective, Done, Kind, flatten, intercept_collectives
from mmadapt._step.virtual_ranks.turns import Turns

_default_group: ContextVar[Any] = ContextVar('default group', default=None)
_OPERATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    'SUM': torch.add,
    'AVG': torch.add,
    'PRODUCT': torch.mul,
    'MIN': torch.minimum,
    'MAX': torch.maximum,
    'BAND': torch.bitwise_and,
    'BOR': torch.bitwise_or,
    'BXOR': torch.bitwise_xor,
}


class VirtualJob:
    """With n ranks in each of w processes, process p has the ranks p, p + w, p + 2w, ...

    Args:
        turns: This process's ranks.
        device: Where the model is.
    """

    def __init__(self, turns: Turns, device: torch.device) -> None:
        self._turns, self._device = turns, device
        self._process, self._processes = get_dist_info()
        self.size = turns.count * self._processes
        self._backend = get_backend() or ('nccl' if device.type == 'cuda' else 'gloo')
        self._group = _group_class()(self)

    @property
    def rank(self) -> int:
        return self._process + self._turns.rank * self._processes

    @contextmanager
    def joined(self) -> Iterator[None]:
        """For this thread and those that work for it. Any other still finds the real group."""
        world, name = _torch.default_group_property()
        real = vars(world)[name]

        def default_group(world: Any) -> Any:
            return real.fget(world) if (group := _default_group.get()) is None else group

        with (
            _torch.group_registered(self._group, self._backend),
            Patch(world, name, real.getter(default_group)),
            _as_default(self._group),
            intercept_collectives(_pass_on_our_own),
        ):
            yield

    def left(self) -> AbstractContextManager[None]:
        """Deal with the real ranks for a while."""
        return _as_default(None)

    def gather(
        self, tensor: torch.Tensor, purpose: str, combine: Callable[[list], Any] = list
    ) -> Any:
        """What ``combine`` makes of all ranks' tensors. They share it, so none may write to it."""
        # A copy, since it may be a buffer, which holds the next rank's values by then.
        offer = tensor.detach().clone()
        return self._turns.meet(purpose, offer, lambda own: combine(self._of_all_ranks(own)))

    def _of_all_ranks(self, own: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._processes == 1:
            return own
        stack = torch.stack(own)
        stacks = [torch.empty_like(stack) for _ in range(self._processes)]
        with self.left():
            dist.all_gather(stacks, stack)
        return [tensor for turn in zip(*stacks) for tensor in turn]

    def reduce(self, tensor: torch.Tensor, purpose: str, operation: str = 'SUM') -> torch.Tensor:
        """The sum of all ranks' tensors, or another ``ReduceOp``. They share it, as above."""

        def combine(own: list[torch.Tensor]) -> torch.Tensor:
            total = functools.reduce(_OPERATIONS[operation], own).contiguous()
            if self._processes > 1:
                with self.left():
                    dist.all_reduce(total, getattr(dist.ReduceOp, operation.replace('AVG', 'SUM')))
            return total / self.size if operation == 'AVG' else total

        purpose = f'{purpose} of shape {list(tensor.shape)}'
        return self._turns.meet(purpose, tensor.detach().clone(), combine)

    @torch.no_grad()
    def answer(self, call: Collective) -> Done:
        """Do what a real group does in this call."""
        if call.kind is Kind.BARRIER:  # The processes must meet too.
            self.reduce(torch.zeros(1, device=self._device), 'barrier')
            return Done()
        for output, values in zip(call.outputs, self._results(call)):
            # Through .data, since a real collective does not advance the version either.
            output.data.copy_(values.reshape(output.shape))
        return Done()

    def _results(self, call: Collective) -> list[torch.Tensor]:
        """The values of this rank's outputs."""
        name, kind, outputs = call.name, call.kind, call.outputs
        options: Any = call.args[-1] if call.args else None
        if kind is Kind.ALL_REDUCE or name == 'reduce':
            totals = [self.reduce(each, name, _operation_of(options)) for each in outputs]
            return totals if name != 'reduce' or self.rank == options.rootRank else []
        if name == 'broadcast':
            return [self.gather(each, name)[options.rootRank] for each in outputs]
        if kind in (None, Kind.SEND, Kind.RECEIVE):
            raise _refusal(name)
        inputs = flatten(call.args[1])
        if kind is Kind.GATHER:
            return [part for each in inputs for part in self.gather(each, name)]
        if kind is Kind.GATHER_INTO:
            return [self.gather(each, name, torch.stack) for each in inputs]
        if name == 'scatter':
            parts = torch.stack(inputs or outputs * self.size)  # Only the root has any.
            return [self.gather(parts, name)[options.rootRank][self.rank]]
        if kind is Kind.ALL_TO_ALL:
            return self._all_to_all(call, inputs)
        wholes = [torch.stack(inputs)] if kind is Kind.REDUCE_SCATTER else inputs
        totals = [self.reduce(each, name, _operation_of(options)) for each in wholes]
        return [total.view(self.size, -1)[self.rank] for total in totals]

    def _all_to_all(self, call: Collective, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        is_one_tensor = isinstance(call.args[1], torch.Tensor)
        sizes = [*call.args[2], *call.args[3]] if is_one_tensor else [t.shape for t in inputs]
        if len(set(sizes)) > 1:
            raise _refusal('all_to_all with parts of several sizes')
        parts = torch.stack(inputs).reshape(self.size, -1)
        received = [each[self.rank] for each in self.gather(parts, call.name)]
        return [torch.stack(received)] if is_one_tensor else received


@contextmanager
def _as_default(group: Any) -> Iterator[None]:
    token = _default_group.set(group)
    try:
        yield
    finally:
        _default_group.reset(token)


def _pass_on_our_own(call: Collective) -> Any:
    if _default_group.get() is not None:
        raise _refusal(f'{call.name} on a process group that it keeps')
    return call.pass_on()


def _operation_of(options: Any) -> str:
    given = getattr(options, 'reduceOp', dist.ReduceOp.SUM)
    for name in _OPERATIONS:
        if given == getattr(dist.ReduceOp, name):
            return name
    raise _refusal('a reduction with a factor of its own')


def _refusal(what: str) -> AdaptError:
    return AdaptError(
        f'The model calls {what}, which micro-batches that run in lockstep cannot answer. Run it '
        "on the recipe's devices, or use mode='safe'."
    )


@functools.cache  # Some builds of torch have no ProcessGroup, so it is not named on import.
def _group_class() -> type:
    class VirtualGroup(dist.ProcessGroup):
        def __init__(self, job: VirtualJob) -> None:
            super().__init__(0, job.size)  # type: ignore[call-arg]
            self.job = job

        def rank(self) -> int:
            return self.job.rank

    def method(name: str) -> Callable[..., Done]:
        return lambda group, *args, **kwargs: group.job.answer(
            Collective(name, group, args, kwargs, [])
        )

    for name in _torch.communicating_methods():
        setattr(VirtualGroup, name, method(name))
    return VirtualGroup
