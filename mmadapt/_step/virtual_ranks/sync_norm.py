"""The layers that are a SyncBatchNorm on the recipe's devices, and that layer over virtual ranks.

torch's own runs only on accelerators, and mmengine has replaced it where there is one process.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import nn
from torch.autograd.function import once_differentiable

from mmadapt import _torch
from mmadapt._engine.config import class_names
from mmadapt._engine.patch import Patch
from mmadapt._step.virtual_ranks.job import VirtualJob

# mmengine's revert_sync_batchnorm leaves a _BatchNormXd where a SyncBatchNorm was.
_SYNCED, _REVERTED = 'SyncBatchNorm', '_BatchNormXd'


def converts_to_sync_norm(recipe: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether every BatchNorm is converted once there are several ranks, and only then."""
    option = inspect.signature(type(model).__init__).parameters.get('use_syncbn')
    by_default = option is not None and option.default is True  # RTMDet, mmyolo
    return bool(recipe.get('sync_bn') or (recipe.get('model') or {}).get('use_syncbn', by_default))


def training_norms(model: nn.Module) -> list[nn.Module]:
    """The BatchNorm layers that take statistics from the batch."""
    modules = [module for module in model.modules() if module.training]
    kinds = {kind for kind in set(map(type, modules)) if _is_norm(kind)}
    return [module for module in modules if type(module) in kinds]


def _is_norm(kind: type) -> bool:
    return issubclass(kind, _torch.BatchNorm) or _SYNCED in class_names(kind)


def is_synced(norm: nn.Module, converts: bool) -> bool:
    """Whether it is a SyncBatchNorm on the recipe's devices."""
    return converts or bool({_SYNCED, _REVERTED} & {*class_names(type(norm))})


def is_synced_here(norm: nn.Module) -> bool:
    return _SYNCED in class_names(type(norm))


def lacks_sync_norm(recipe: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether a plain BatchNorm stands where the recipe's devices have a SyncBatchNorm."""
    converts = converts_to_sync_norm(recipe, model)
    norms = (module for module in model.modules() if _is_norm(type(module)))
    return any(is_synced(norm, converts) and not is_synced_here(norm) for norm in norms)


def lost_sync_norms(recipe: Mapping[str, Any], model: nn.Module) -> list[str]:
    """The subclasses of SyncBatchNorm whose own ``forward`` went when mmengine reverted them.

    That leaves no trace in the model, so they are looked for in its config and its defaults.
    """
    if not any(_REVERTED in class_names(type(module)) for module in model.modules()):
        return []
    kinds = dict.fromkeys(_classes_in(recipe.get('model'), ()))
    stock = nn.SyncBatchNorm
    return [k.__name__ for k in kinds if issubclass(k, stock) and k.forward is not stock.forward]


def _classes_in(node: Any, outer: tuple[type, ...]) -> Iterator[Any]:
    if isinstance(node, Mapping):
        kind = node.get('type')
        if isinstance(kind, str):
            with MODELS.switch_scope_and_registry(node.get('_scope_')) as registry:
                kind = registry.get(kind)
        if inspect.isclass(kind) and kind not in outer:
            yield kind
            parameters = inspect.signature(kind.__init__).parameters
            node = {**{name: each.default for name, each in parameters.items()}, **node}
            outer = (*outer, kind)
        node = [*node.values()]
    for child in node if isinstance(node, (list, tuple)) else ():
        yield from _classes_in(child, outer)


def synced_norms(model: nn.Module, converts: bool) -> list[nn.Module]:
    return [norm for norm in training_norms(model) if is_synced(norm, converts)]


@contextmanager
def synchronised(norms: Collection[nn.Module], job: VirtualJob) -> Iterator[None]:
    """Have these layers take their statistics from all ranks of the job."""
    members = {*map(id, norms)}

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(norm: Any, *args: Any, **kwargs: Any) -> Any:
            if id(norm) in members and norm.training:
                return _normalise(norm, job, *args, *kwargs.values())
            return original(norm, *args, **kwargs)

        return _torch.disable_dynamo(forward)

    # On the classes, since each rank has its own of whatever an instance holds.
    replacements = {kind: replacement(kind.forward) for kind in {*map(_synced_class, norms)}}
    with ExitStack() as stack:
        for kind, forward in replacements.items():
            stack.enter_context(Patch(kind, 'forward', forward))
        yield


def _synced_class(norm: nn.Module) -> Any:
    """A subclass of SyncBatchNorm keeps its own ``forward``. A layer that is converted does not."""
    bases = (base for base in reversed(type(norm).__mro__) if base.__name__ == _SYNCED)
    return next(bases, type(norm))


def _normalise(norm: Any, job: VirtualJob, inputs: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        count, mean, variance = job.gather(_moments(inputs), 'SyncBatchNorm', _pooled)
        if norm.track_running_stats and norm.running_mean is not None:
            norm.num_batches_tracked.add_(1)
            step = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            for running, value in (
                (norm.running_mean, mean),
                (norm.running_var, variance * count / (count - 1)),
            ):
                running.data.lerp_(value.to(running.dtype), step)
    scale = (variance + norm.eps).rsqrt()
    return _Normalise.apply(inputs, norm.weight, norm.bias, mean, scale, count, job)


def _other_dims(inputs: torch.Tensor) -> list[int]:
    return [0, *range(2, inputs.ndim)]


def _per_channel(values: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (inputs.ndim - 2))


def _moments(inputs: torch.Tensor) -> torch.Tensor:
    """The count, the mean and the variance of each channel, in at least single precision."""
    inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    if not inputs.numel():  # A head may get no box from a device's images.
        return inputs.new_zeros(3, inputs.shape[1])
    variance, mean = torch.var_mean(inputs, _other_dims(inputs), correction=0)
    return torch.stack([torch.full_like(mean, inputs.numel() // len(mean)), mean, variance])


def _pooled(moments: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    counts, means, variances = torch.stack(moments).unbind(1)
    count = counts.sum(0)
    shares = counts / count
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalise(torch.autograd.Function):
    """Like torch's own, it saves only its input, and leaves the weights' gradients to DDP."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Any, weight: Any, bias: Any, mean: Any, scale: Any, count: Any, job: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight, mean, scale, count)
        ctx.job = job
        outputs = inputs - _per_channel(mean, inputs)
        outputs *= _per_channel(scale if weight is None else scale * weight, inputs)
        if bias is not None:
            outputs += _per_channel(bias, inputs)
        return outputs.to(inputs.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, mean, scale, count = ctx.saved_tensors
        dims, needs = _other_dims(inputs), ctx.needs_input_grad
        normal = (inputs - _per_channel(mean, inputs)).mul_(_per_channel(scale, inputs))
        of_weight, of_bias = (gradient * normal).sum(dims), gradient.sum(dims, dtype=normal.dtype)
        of_inputs = None
        if needs[0]:
            totals = ctx.job.reduce(torch.stack([of_weight, of_bias]), "SyncBatchNorm's backward")
            slope, offset = (_per_channel(each, inputs) for each in totals / count)
            of_inputs = normal.mul_(-slope).add_(gradient).sub_(offset)
            of_inputs *= _per_channel(scale if weight is None else scale * weight, inputs)
        return (
            of_inputs,
            of_weight if needs[1] else None,
            of_bias if needs[2] else None,
            *[None] * 4,
        )
