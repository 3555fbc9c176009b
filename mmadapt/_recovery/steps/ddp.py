"""Retrying a step on one rank, while the other ranks see an ordinary step.

``DistributedDataParallel`` expects one forward pass, and then each parameter's gradient once. It
averages a bucket as soon as that is full, between whatever collectives the model makes in backward.

An exact retry therefore goes on where DDP stands: it leaves out what DDP does around the forward
pass if that is done, and the missing gradients arrive at the same points as on the other ranks.
Micro-batches run on stand-in parameters that DDP does not watch, and their gradients are handed
over at the end. Either way, gradients that DDP already has are complete, and stay.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from mmadapt import _torch
from mmadapt._engine.patch import Patch, stand_in_parameters
from mmadapt._recovery.steps.gradients import GradientProgress
from mmadapt._state.tensors import TensorCopies
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.transcript import Transcript


class DdpStep:
    """Follows one training step through DDP, over all of its attempts."""

    def __init__(self, ddp: Any, gradients: GradientProgress, transcript: Transcript) -> None:
        self._ddp = ddp
        self._gradients = gradients
        self._transcript = transcript
        self._opened = self._opening = self._forward_done = False
        self._forward_passes = 0
        self._broadcast: TensorCopies | None = None
        self._stand_ins: dict[nn.Parameter, nn.Parameter] = {}

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Note how far a whole step gets, and leave out what an earlier attempt has done."""
        self._forward_passes = 0
        with (
            Patch(self._ddp, _torch.DDP_PRE_FORWARD, self._before_forward),
            Patch(self._ddp, _torch.DDP_POST_FORWARD, self._after_forward),
        ):
            yield

    def _before_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._forward_passes += 1
        if self._forward_passes > 1:
            self._opened = self._forward_done = False
        return self._open(inputs, kwargs, is_first=True)

    def _open(self, inputs: tuple, kwargs: dict, *, is_first: bool) -> Any:
        ddp = self._ddp
        if not self._opened:
            self._opening = True
            with self._transcript.uncounted():  # buffers are broadcast here, and buckets rebuilt
                moved = getattr(type(ddp), _torch.DDP_PRE_FORWARD)(ddp, *inputs, **kwargs)
            if ddp.broadcast_buffers:
                self._broadcast = TensorCopies(ddp.module.buffers(), on_host=False)
            self._opened, self._opening = True, False
            return moved
        if self._broadcast is not None and is_first:
            self._broadcast.restore()  # the undo has put this rank's own values back
        if not ddp.device_ids:
            return inputs, kwargs
        return _torch.move_inputs(inputs, kwargs, torch.device(ddp.device_type, ddp.device_ids[0]))

    def _after_forward(self, output: Any) -> Any:
        self._transcript.stop_counting()
        if self._forward_done:
            return output
        self._forward_done = True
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
        if self._forward_passes > 1:
            raise CannotRecoverError('the step makes several forward passes through DDP')
        if self._gradients.are_all_delivered():
            self.check_averaged()

    def check_plain_options(self) -> None:
        for option in ('find_unused_parameters', 'gradient_as_bucket_view'):
            if self._forward_done and getattr(self._ddp, option):
                raise CannotRecoverError(
                    f"remedy='split' cannot take up a failed backward pass with {option}"
                )

    def check_averaged(self) -> None:
        if not _torch.has_averaged_gradients(self._ddp):
            raise CannotRecoverError('it ran out while DDP was averaging the gradients')

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Send forward and backward passes around DDP."""
        passes = 0

        def forward(*inputs: Any, **kwargs: Any) -> Any:
            nonlocal passes
            passes += 1
            inputs, kwargs = self._open(inputs, kwargs, is_first=passes == 1)
            return self._ddp.module(*inputs, **kwargs)

        trainable = [p for p in self._ddp.module.parameters() if p.requires_grad]
        with (
            stand_in_parameters(self._ddp.module, trainable) as self._stand_ins,
            Patch(self._ddp, 'forward', forward),
        ):
            yield

    def hand_over(self, synchronise: bool) -> None:
        """Give the real parameters their gradients, in one backward pass that DDP does watch."""
        self._gradients.check_untouched(self._stand_ins)
        outputs, gradients = [], []
        for parameter, stand_in in self._stand_ins.items():
            if stand_in.grad is not None and parameter not in self._gradients.delivered:
                outputs.append(parameter.view_as(parameter))
                gradients.append(stand_in.grad)
        self._stand_ins = {}
        with nullcontext() if synchronise else self._ddp.no_sync():
            outputs = self._after_forward(outputs)
        if outputs:
            torch.autograd.backward(outputs, gradients)
        self.check_averaged()
