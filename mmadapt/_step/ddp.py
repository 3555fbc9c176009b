"""Retrying a step on one rank, while the other ranks see an ordinary step.

``DistributedDataParallel`` expects one forward pass, and then each parameter's gradient once. So
the retry runs on stand-in parameters that DDP does not watch, and their gradients are handed over
at the end. If backward failed, DDP may already be averaging the last layers' gradients. Those are
complete, so they stay, and only the others are handed over.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from mmadapt import _torch
from mmadapt._engine.patch import Patch, stand_in_parameters
from mmadapt._step.collectives import Collectives
from mmadapt._step.errors import CannotRecoverError


class DdpStep:
    """Follows one training step through DDP, over all of its attempts."""

    def __init__(self, ddp: Any, parameters: list[Any], collectives: Collectives) -> None:
        self._ddp = ddp
        self._collectives = collectives
        self._opened = self._opening = self._forward_done = False
        trainable = [p for p in parameters if p is not None and p.requires_grad]
        self._before = {p: (p.grad, _version(p.grad)) for p in trainable}
        self._delivered: set[nn.Parameter] = set()
        self._stand_ins: dict[nn.Parameter, nn.Parameter] = {}

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Note how far the plain step gets."""
        with (
            Patch(self._ddp, _torch.DDP_PRE_FORWARD, self._open),
            Patch(self._ddp, _torch.DDP_POST_FORWARD, self._close),
        ):
            yield

    def _open(self, *inputs: Any, **kwargs: Any) -> Any:
        self._opening = True
        with self._collectives.excused():  # buffers are broadcast here, and buckets rebuilt
            moved = getattr(type(self._ddp), _torch.DDP_PRE_FORWARD)(self._ddp, *inputs, **kwargs)
        self._opened, self._opening = True, False
        return moved

    def _close(self, output: Any) -> Any:
        self._forward_done = True
        self._collectives.pause()  # from here on they are DDP's own
        return getattr(type(self._ddp), _torch.DDP_POST_FORWARD)(self._ddp, output)

    def check_retry(self) -> None:
        """Raise unless DDP can take the gradients of a retry."""
        self._stand_ins = {}
        ddp = self._ddp
        if self._opening:
            raise CannotRecoverError('it ran out while DDP was setting up the step')
        if ddp.static_graph or ddp.mixed_precision or _torch.delays_all_reduce(ddp):
            raise CannotRecoverError(
                'DDP cannot take a retry with static_graph, mixed_precision or a delayed all-reduce'
            )
        if not self._forward_done:
            return
        for option in ('find_unused_parameters', 'gradient_as_bucket_view'):
            if getattr(ddp, option):
                raise CannotRecoverError(f'DDP cannot take up a failed backward pass with {option}')
        self._delivered = self._changed()
        if len(self._delivered) == len(self._before):
            raise CannotRecoverError('it ran out while DDP was averaging the gradients')

    def _changed(self) -> set[nn.Parameter]:
        """The parameters whose gradient a backward pass has set or added to."""
        return {
            parameter
            for parameter, (gradient, version) in self._before.items()
            if parameter.grad is not gradient or _version(gradient) != version
        }

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Send forward and backward passes around DDP."""
        with (
            stand_in_parameters(self._ddp.module, self._before) as self._stand_ins,
            Patch(self._ddp, 'forward', self._forward),
        ):
            yield

    def _forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._opened:
            inputs, kwargs = self._open(*inputs, **kwargs)
        elif self._ddp.device_ids:
            device = torch.device(self._ddp.device_type, self._ddp.device_ids[0])
            inputs, kwargs = _torch.move_inputs(inputs, kwargs, device)
        return self._ddp.module(*inputs, **kwargs)

    def hand_over(self, synchronise: bool) -> None:
        """Give the real parameters their gradients, in one backward pass that DDP does watch."""
        if self._changed() - self._delivered:
            raise CannotRecoverError(
                'the model reaches its parameters past the modules that own them'
            )
        outputs, gradients = [], []
        for parameter, stand_in in self._stand_ins.items():
            if stand_in.grad is not None and parameter not in self._delivered:
                outputs.append(parameter.view_as(parameter))
                gradients.append(stand_in.grad)
        self._stand_ins = {}
        if not self._forward_done:
            with nullcontext() if synchronise else self._ddp.no_sync():
                outputs = self._close(outputs)
        torch.autograd.backward(outputs, gradients)


def _version(gradient: torch.Tensor | None) -> int | None:
    return None if gradient is None else _torch.version_of(gradient)
