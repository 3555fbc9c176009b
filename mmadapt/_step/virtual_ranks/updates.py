"""Making the backward passes of several virtual ranks add up to one update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from mmadapt._core.errors import AdaptError
from mmadapt._engine.accumulation import without_update
from mmadapt._engine.patch import Patch


@contextmanager
def as_other_rank(optim_wrapper: Any, syncs: bool = False) -> Iterator[None]:
    """A static graph cannot do without ``syncs``. Averaging a sum again leaves it as it is."""
    with (
        without_update(optim_wrapper, refuse_own_update),
        Patch(optim_wrapper, 'should_sync', lambda: syncs),
    ):
        yield


def refuse_own_update(*_: Any, **__: Any) -> NoReturn:
    raise AdaptError(
        "The model's train_step steps or clears the optimizer by itself, so it cannot run in "
        'micro-batches. Leave the update to optim_wrapper.update_params.'
    )


@contextmanager
def past_ddp(
    ddp: Any, parameters: Sequence[Any], optim_wrapper: Any, pieces: int
) -> Iterator[None]:
    """Average the pieces' gradients afterwards. DDP cannot follow several backward passes at once.

    Meanwhile the parameters hold only this iteration's gradients, so a failure can drop them all.
    """
    earlier = [each.grad for each in parameters]
    step, has_stepped = optim_wrapper.step, False

    @torch.no_grad()
    def add_earlier() -> None:
        for parameter, gradient in zip(parameters, earlier):
            if (own := parameter.grad) is not None:
                own /= pieces
            if gradient is not None:
                parameter.grad = gradient if own is None else own.add_(gradient)

    def averaged_step(**kwargs: Any) -> Any:
        nonlocal has_stepped
        has_stepped = True
        add_earlier()
        if ddp is not None:
            _average_gradients(parameters, ddp.process_group)
        return step(**kwargs)

    drop_gradients(parameters)
    try:
        with (
            Patch(optim_wrapper, 'step', averaged_step),
            nullcontext() if ddp is None else Patch(ddp, 'forward', ddp.module.__call__),
        ):
            yield
    except BaseException:  # A checkpoint may follow, and must hold no part of this batch.
        for parameter, gradient in zip(parameters, earlier):
            parameter.grad = gradient
        raise
    if not has_stepped:
        add_earlier()


def drop_gradients(parameters: Sequence[Any]) -> None:
    for parameter in parameters:
        parameter.grad = None


@torch.no_grad()
def _average_gradients(parameters: Sequence[Any], group: Any) -> None:
    """A parameter that no rank has used keeps no gradient, as with ``find_unused_parameters``."""
    users = parameters[0].new_tensor(
        [each.grad is not None for each in parameters], dtype=torch.int
    )
    dist.all_reduce(users, group=group)
    pending = []
    for parameter, is_used in zip(parameters, users.tolist()):
        if is_used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad /= group.size()
            pending.append(dist.all_reduce(parameter.grad, group=group, async_op=True))
    for work in pending:
        work.wait()
