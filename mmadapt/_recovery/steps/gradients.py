"""Taking up a backward pass that failed halfway, with no copy of the gradients.

An exact retry computes the same gradients. So what the failed pass has already added to a
parameter's gradient can stay, as long as the retry does not add it again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from mmadapt import _torch
from mmadapt._engine.patch import stand_in_parameters
from mmadapt._step.errors import CannotRecoverError

_GRADIENT = attrgetter('grad')


class GradientProgress:
    """How often the attempts at one step have added to each parameter's gradient.

    Args:
        ddp: The wrapper, if any. A gradient that it has seen cannot be taken back.
    """

    def __init__(self, ddp: Any = None) -> None:
        self.delivered: Counter[nn.Parameter] = Counter()
        self._ddp = ddp
        self._was_bypassed = False
        self._parameters: list[Any] = []
        self._gradients: list[Any] = []
        self._versions: list[int | None] = []
        self._counted: Counter[nn.Parameter] | None = None
        self._forwarded: Counter[nn.Parameter] = Counter()
        self._to_skip: Counter[nn.Parameter] = Counter()

    def begin(self, parameters: list[Any]) -> None:
        """Call before each attempt."""
        self._parameters = parameters
        self._gradients = list(map(_GRADIENT, parameters))
        self._versions = [None if g is None else _torch.version_of(g) for g in self._gradients]
        self._counted, self._forwarded = None, Counter()

    def had_gradients(self) -> bool:
        return self._versions.count(None) < len(self._versions)

    def are_dense(self) -> bool:
        return all(each is None or each.layout is torch.strided for each in self._gradients)

    def are_all_delivered(self) -> bool:
        return all(each in self.delivered for each in self._parameters if each.requires_grad)

    def _additions(self) -> Counter[nn.Parameter]:
        """Those of this attempt. An addition is made in place, and so advances the version."""
        if self._counted is not None:
            return self._counted
        additions: Counter[nn.Parameter] = Counter()
        for parameter, gradient, version in zip(self._parameters, self._gradients, self._versions):
            if version is not None and (count := _torch.version_of(gradient) - version):
                additions[parameter] = count
            elif parameter.grad is not gradient:
                additions[parameter] = 1
        return additions

    def restore(self) -> None:
        """After a failure: take back the gradients that are new, and note those that must stay."""
        self._was_bypassed |= self._reached_any(self.delivered)
        additions = self._additions()
        for parameter, gradient in zip(self._parameters, self._gradients):
            if self._ddp is None and parameter.grad is not gradient:
                parameter.grad = gradient
                if gradient is None:
                    del additions[parameter]
        self.delivered += additions
        self.begin(self._parameters)

    def check_untouched(self, replaced: Iterable[nn.Parameter]) -> None:
        """Raise if a gradient has reached a parameter for which there was a stand-in."""
        if self._was_bypassed or self._reached_any(replaced):
            raise CannotRecoverError(
                'the model reaches its parameters past the modules that own them'
            )

    def _reached_any(self, replaced: Iterable[nn.Parameter]) -> bool:
        additions = self._additions()
        return any(additions[each] != self._forwarded[each] for each in replaced)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Under DDP: count with hooks where versions mislead.

        The views of a bucket share one version, and DDP advances it when it writes the average.
        """
        with ExitStack() as stack:
            if self.delivered or (self._ddp.gradient_as_bucket_view and self.had_gradients()):
                counted = self._counted = Counter()
                for each in {p for p in self._parameters if p.requires_grad}:
                    hook = each.register_post_accumulate_grad_hook(lambda p: counted.update([p]))
                    stack.enter_context(hook)
            yield

    @contextmanager
    def skipping(self, model: nn.Module, *, is_exact: bool) -> Iterator[None]:
        """A context for one forward and backward pass, which leaves out what has been added."""
        self._to_skip = self.delivered.copy()
        with stand_in_parameters(model, self.delivered) as stand_ins:
            for parameter, stand_in in stand_ins.items():
                hook = partial(self._receive, parameter, is_exact and self._ddp is None)
                stand_in.register_post_accumulate_grad_hook(hook)
            yield

    @torch.no_grad()
    def _receive(self, parameter: Any, may_add: bool, stand_in: nn.Parameter) -> None:
        gradient, stand_in.grad = stand_in.grad, None
        if self._to_skip[parameter]:
            self._to_skip[parameter] -= 1
        elif may_add:  # under a reentrant checkpoint, a shared weight gets its gradient in parts
            parameter.grad += gradient
            self._forwarded[parameter] += 1
        else:
            raise CannotRecoverError("the failed attempt had added a part of a weight's gradient")
