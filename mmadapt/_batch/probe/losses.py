"""Running a model's step up to its loss, to see how that follows the batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mmadapt._engine.patch import Patch
from mmadapt._step.virtual_ranks import normalizers

Terms = dict[str, float]
_LIFT = 2.0**32
# What each term of a total of zero counts for: too little to matter beside any other total.
_TRACE = 2.0**-20


class Losses:
    """Runs the model's own ``train_step``, with no backward pass and no update.

    Attributes:
        calls: What the last step asked of the optimizer wrapper.
        input_shape: That of one of its samples, after padding.
    """

    def __init__(
        self, model: nn.Module, optim_wrapper: Any, batch_of: Callable[[Any], Any]
    ) -> None:
        self._model, self._optim_wrapper, self._batch_of = model, optim_wrapper, batch_of
        self._needs_graph = False
        self.calls: Counter[str] = Counter()
        self.input_shape: Any = None

    def __call__(self, samples: Any) -> Terms:
        """The terms that the step logs for ``batch_of(samples)``, with the whole under ``''``."""
        try:
            return self._step(samples)
        except RuntimeError as error:
            if self._needs_graph or 'grad' not in str(error):
                raise
        self._needs_graph = True  # It differentiates inside its forward pass.
        return self._step(samples)

    def add_gradients(self, samples: Any, weight: float) -> None:
        """Add those of ``weight`` times the loss, in full precision, to the parameters'."""
        with (
            Patch(self, '_needs_graph', True),
            Patch(self._optim_wrapper, 'optim_context', nullcontext),
        ):
            self._step(samples, weight)

    def _step(self, samples: Any, weight: float = 0.0) -> Terms:
        self.calls.clear()
        terms = {}

        def noting(name: str) -> Callable[..., None]:
            def note(loss: Any = None, *_: Any, **__: Any) -> None:
                self.calls[name] += 1
                if name == 'update_params' and loss is not None:
                    terms[''] = float(loss.detach())
                    if weight and loss.requires_grad:
                        (loss * weight).backward()

            return note

        def note_shape(module: nn.Module, args: tuple, kwargs: dict) -> None:
            self.input_shape = getattr(kwargs.get('inputs', [*args, None][0]), 'shape', ())[1:]

        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._needs_graph))
            stack.enter_context(self._model.register_forward_pre_hook(note_shape, with_kwargs=True))
            for name in ('update_params', 'backward', 'step', 'zero_grad'):
                stack.enter_context(Patch(self._optim_wrapper, name, noting(name)))
            step = type(self._model).train_step  # type: ignore[attr-defined]
            log = step(self._model, self._batch_of(samples), self._optim_wrapper)
        return {**terms, **logged_terms(log)}


def logged_terms(log: Any) -> Terms:
    return {
        name: float(value.detach())
        for name, value in (log or {}).items()
        if 'loss' in name and torch.is_tensor(value) and value.numel() == 1
    }


def turn_off_dropout(model: nn.Module) -> None:
    """Its noise would hide small differences between losses."""
    for module in model.modules():
        if 'Drop' in type(module).__name__:
            module.eval()


@contextmanager
def above_floors(samples: int, normalizer_scale: float = 1.0) -> Iterator[None]:
    """Make every total of a batch large, and keep the way in which it grows with the batch.

    A mean whose divisor has a floor, as in ``total / weights.sum().clamp(min=1)``, acts as a sum
    while the model is too poor to reach that floor. RTMDet's does at its initial weights.
    """
    with (
        _LargeSums(),
        normalizers.replaced(lambda value: value.copy_(_lifted(value, samples) * normalizer_scale)),
    ):
        yield


def _lifted(total: torch.Tensor, count: int) -> torch.Tensor:
    total = total.to(torch.promote_types(total.dtype, torch.float32))
    return torch.where(total == 0, count * _TRACE, total) * _LIFT


class _LargeSums(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_sum = func is torch.sum or func is torch.Tensor.sum
        if is_sum and args and not result.ndim and result.is_floating_point():
            return _lifted(result, args[0].numel())
        return result
