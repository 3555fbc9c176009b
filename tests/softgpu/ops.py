"""Chooses the ops that native/values.cpp computes, and adapts the libraries to the device."""

import ctypes
import functools
import os
import re

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.softgpu import batch_norm
from tests.softgpu.build import VALUES

_values = ctypes.CDLL(str(VALUES))

# These launch nothing, or leave all work to other ops.
_NO_KERNEL = (
    *('empty.*', 'set_', 'resize_', '_resize_output_?', 'is_set_to', 'record_stream', 'is_pinned'),
    *('_pin_memory', '_local_scalar_dense', '_assert_async', '_efficientzerotensor', '_nested.*'),
    *('_to_sparse.*', '_fused_sdp_choice', '_batch_norm_with_update'),
    *('cudnn_convolution.*', '_conv_depthwise2d'),
)
# These have no kernel for CUDA, but reach one without the dispatcher.
_HIDDEN_KERNEL = ('copy_', 'convolution', 'convolution_backward')
# These cannot be rehearsed, since their host code reads values or calls cuSOLVER or cuFFT.
_NEEDS_VALUES = (
    *('nonzero', 'masked_select', 'repeat_interleave', '_?unique.*', 'bincount', 'histc', 'nms'),
    *('_ctc_loss.*', '_?linalg_(?!vector_norm).*', '_fft.*'),
)


def _is_among(patterns, name):
    return re.fullmatch('|'.join(patterns), name) is not None


def _give_values(space):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        own_space, name, overload = re.fullmatch(r'(\w+)::(\w+)\.?(.*)', qualified).groups()
        if own_space != space or _is_among(_NO_KERNEL, name):
            continue
        is_hidden = name in _HIDDEN_KERNEL and not overload
        if has_kernel(qualified, 'BackendSelect') or not (
            is_hidden or has_kernel(qualified, 'CUDA')
        ):
            continue
        op = getattr(getattr(getattr(torch.ops, space), name), overload or 'default')
        if not op.is_view:
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            needs_values = _is_among(_NEEDS_VALUES, name)
            _values.softgpu_give_values(space.encode(), qualified.encode(), needs_values, is_random)


def set_up_torch(_):
    _give_values('aten')
    batch_norm.register()
    # Fused attention has no twin on the CPU.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    if int(os.environ.get('WORLD_SIZE', 1)) > 1:
        _let_gloo_pose_as_nccl()


def set_up_torchvision(_):
    _give_values('torchvision')


def set_up_mmcv(extension):
    """Its CPU build has plain functions, which the dispatcher never sees."""
    for name, function in vars(extension).copy().items():
        if callable(function) and not name.startswith('_'):
            setattr(extension, name, functools.partial(_call_on_host, function))


def _call_on_host(function, /, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    device = next((each.device for each in tensors if each.is_cuda), 'cpu')
    args, kwargs = tree_map_only(torch.Tensor, _host_view, (args, kwargs))
    return tree_map_only(torch.Tensor, lambda each: each.to(device), function(*args, **kwargs))


def _host_view(tensor):
    if not tensor.is_cuda:
        return tensor
    storage, cpu = tensor.untyped_storage(), torch.device('cpu')
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, len(storage))
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(shared, *layout)


def _let_gloo_pose_as_nccl():
    """The stubs of NCCL move nothing. Like NCCL, this backend takes only CUDA tensors."""
    posing = 'cuda:gloo'
    stock_init, stock_backend = dist.init_process_group, dist.get_backend
    stock_gather = dist.all_gather_into_tensor

    def init_process_group(backend=None, **options):
        return stock_init(posing if backend == 'nccl' else backend, **options)

    def get_backend(group=None):
        backend = stock_backend(group)
        return dist.Backend.NCCL if backend == posing else backend

    def all_gather_into_tensor(gathered, own, *args, **kwargs):
        # NCCL takes any shapes of the right sizes.
        return stock_gather(gathered.view(-1), own.view(-1), *args, **kwargs)

    for each in (init_process_group, get_backend, all_gather_into_tensor):
        setattr(dist, each.__name__, each)
