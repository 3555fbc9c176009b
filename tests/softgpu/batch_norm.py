"""CPU kernels for the ops of BatchNorm that torch has only on CUDA: cuDNN's and SyncBatchNorm's."""

import torch

_library = torch.library.Library('aten', 'IMPL')


def _sum(values):
    """Over all but the channels."""
    return values.sum([0, *range(2, values.ndim)])


def _along(x, *vectors):
    """Values for each channel, shaped to broadcast against ``x``."""
    return [each.reshape(-1, *[1] * (x.ndim - 2)) for each in vectors]


def cudnn_batch_norm(*arguments):
    return *torch.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x, grad, weight, running_mean, running_var, mean, invstd, eps, _):
    statistics = (running_mean, running_var, mean, invstd)
    return torch.ops.aten.native_batch_norm_backward(
        grad, x, weight, *statistics, True, eps, [True] * 3
    )


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return mean, torch.rsqrt(variance + eps)


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    count = counts.sum()
    mean = counts @ means / count
    variance = counts @ (invstds.pow(-2) - eps + (means - mean).square()) / count
    if running_mean is not None:
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (variance * count / (count - 1) - running_var)
    return mean, torch.rsqrt(variance + eps)


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    mean, scale, shift = _along(x, mean, scale, torch.zeros_like(mean) if bias is None else bias)
    return (x - mean) * scale + shift


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
    centred = _sum(grad * (x - _along(x, mean)[0]))
    return _sum(grad), centred, centred * invstd, _sum(grad)


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, summed, centred, counts):
    scale = invstd if weight is None else invstd * weight
    slope = centred * invstd.square() / counts.sum()
    mean, scale, slope, offset = _along(x, mean, scale, slope, summed / counts.sum())
    return (grad - offset - (x - mean) * slope) * scale


def register():
    for name, kernel in globals().items():
        if 'batch_norm' in name:
            _library.impl(name, kernel, 'CPU')
