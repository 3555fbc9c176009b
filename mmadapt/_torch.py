"""Every use of torch's private names. ``tests/contract/test_torch.py`` pins each of them."""

from __future__ import annotations

import ctypes
import functools
import importlib
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _global_forward_hooks
from torch.utils.data import DataLoader

BatchNorm = _BatchNorm
disable_dynamo = torch._disable_dynamo
is_compiling = getattr(torch.compiler, 'is_compiling', None) or torch._utils.is_compiling

# Where a module's __dict__ keeps its children, parameters and buffers.
MODULES, PARAMETERS, BUFFERS = '_modules', '_parameters', '_buffers'
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
FORWARD_HOOKS = ('_forward_pre_hooks', '_forward_hooks')
MODULE_HOOKS = (*FORWARD_HOOKS, '_backward_pre_hooks', '_backward_hooks')
# The methods that DistributedDataParallel.forward calls around the module's own.
DDP_PRE_FORWARD, DDP_POST_FORWARD = '_pre_forward', '_post_forward'
# The ProcessGroup methods behind all_gather_into_tensor and reduce_scatter_tensor.
ALL_GATHER_INTO, REDUCE_SCATTER_FROM = '_allgather_base', '_reduce_scatter_base'
# The dict that Tensor.register_hook fills, or None.
gradient_hooks_of = operator.attrgetter('_backward_hooks')


def version_of(tensor: torch.Tensor) -> int:
    """A counter that every in-place operation advances."""
    return tensor._version


def version_preserved(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """A context whose in-place operations on the tensor autograd will not know of."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def set_version(tensor: torch.Tensor, version: int) -> None:
    set_counter: Any = torch._C._autograd._unsafe_set_version_counter
    try:
        set_counter((tensor,), (version,))
    except TypeError:  # older torch takes one tensor
        set_counter(tensor, version)


def drain_autograd() -> None:
    """Drop the tasks that a failed backward pass leaves queued, with the graph that they hold."""
    if not torch.is_inference_mode_enabled():
        with torch.enable_grad():
            torch.zeros((), requires_grad=True).neg().backward()


def uncompiled(function: Any) -> Any:
    """What ``torch.compile`` was given, if it made this function."""
    while inner := getattr(function, '_torchdynamo_orig_callable', None):
        function = inner
    return function


def function_modes() -> list[Any]:
    """This thread's ``TorchFunctionMode``s, such as the one behind ``set_default_device``."""
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def under_function_modes(modes: list[Any]) -> Iterator[None]:
    for mode in modes:
        torch.overrides._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch.overrides._pop_mode()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_parameter_or_its_view(tensor: torch.Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def is_inside_transform() -> bool:
    """Whether ``torch.vmap`` or one of its kin is at work, whose tensors have no storage."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def storage_id(storage: torch.UntypedStorage) -> int:
    """The same for all views of one storage, and unique while that lives."""
    return storage._cdata


def storage_owners(storage: torch.UntypedStorage) -> int:
    """How many tensors hold a storage, plus one for the object that is passed."""
    if hasattr(torch._C, '_storage_Use_Count'):
        return torch._C._storage_Use_Count(storage._cdata)
    # Early CPU builds lack the getter. The count follows the pointer to the virtual table.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """What autocast casts to on ``'cpu'`` or ``'cuda'``, or ``None`` where it is off."""
    if hasattr(torch, 'get_autocast_dtype'):
        enabled = torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    if device_type == 'cpu':
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def empty_pinned_cache() -> None:
    """Unpin the host memory that torch keeps for later, where torch can."""
    if hasattr(torch._C, '_host_emptyCache') and torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def set_allocator_settings(text: str) -> None:
    """Give CUDA's allocator new settings, written as in ``PYTORCH_CUDA_ALLOC_CONF``."""
    newer = getattr(torch._C, '_accelerator_setAllocatorSettings', None)
    (newer or torch.cuda.memory._set_allocator_settings)(text)


def concatenate_flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A flat copy of tensors of one dtype and device, with no Python loop over them."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # of one tensor, it is a view


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


@contextmanager
def after_every_forward(key: int, hook: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """A global forward hook. Under a new ``key`` each time, torch.compile would compile again."""
    _global_forward_hooks[key] = hook
    try:
        yield
    finally:
        del _global_forward_hooks[key]


def attach_cuda_oom_observer(observer: Callable[[int, int, int, int], None]) -> None:
    """Have the allocator report the device and the requested, allowed and free bytes of an OOM."""
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def runs_step_hooks(optimizer: Any) -> bool:
    """False for an optimizer whose constructor never ran torch's."""
    return hasattr(optimizer, '_optimizer_step_pre_hooks')


# Before 2.2, the first use of torch.compile takes the hooks off every optimizer's step.
KEEPS_STEP_HOOKS = torch.__version__ >= '2.2'


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


@contextmanager
def group_registered(group: Any, backend: str) -> Iterator[None]:
    """Have torch's functions accept a group that ``init_process_group`` has not made."""
    world = dist.distributed_c10d._world
    entries: list[tuple[dict, Any]] = [
        (world.pg_map, (backend, None)),
        (world.pg_names, 'mmadapt'),
        (world.pg_backend_config, backend),
        (world.pg_group_ranks, {rank: rank for rank in range(group.size())}),
    ]
    for table, value in entries:
        table[group] = value
    try:
        yield
    finally:
        for table, _ in entries:
            del table[group]
        getattr(world, 'pg_default_device', {}).pop(group, None)


def default_group_property() -> tuple[type, str]:
    """Where every function of ``torch.distributed`` looks for the default group."""
    return type(dist.distributed_c10d._world), 'default_pg'


def collectives_started(group: Any) -> int:
    """The group's count of collectives, or 0 on a backend that keeps none, such as MPI."""
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return 0


@functools.cache
def communicating_methods() -> dict[str, Callable[..., Any]]:
    """Every method of ``ProcessGroup`` that talks to other ranks, whatever torch calls it today."""
    return {
        name: method
        for name, method in vars(dist.ProcessGroup).items()
        if re.search(r'-> .*\bWork\b', method.__doc__ or '') or name == 'monitored_barrier'
    }


@contextmanager
def functional_collectives_refused(refusal: Callable[[str], Exception]) -> Iterator[None]:
    """Stop the collectives of DTensor and its kin, which reach a group without Python."""
    importlib.import_module('torch.distributed._functional_collectives')  # it reads the operators

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise refusal(f'the functional collective {name}')

    spaces = (torch.ops._c10d_functional, torch.ops._c10d_functional_autograd)
    operators = torch._C._dispatch_get_all_op_names()
    replaced = [
        (space, name, getattr(space, name))
        for space in spaces
        for prefix, _, name in (each.partition('::') for each in operators)
        if prefix == space.name and '.' not in name
    ]
    try:
        for space, name, _ in replaced:
            setattr(space, name, functools.partial(refuse, name))
        yield
    finally:
        for space, name, original in replaced:
            setattr(space, name, original)


def default_store() -> Any:
    """The key-value store that the ranks met through."""
    return dist.distributed_c10d._get_default_store()


def broadcast_buffers(ddp: Any) -> None:
    """Give every rank the first one's buffers, as DDP does before a forward pass."""
    ddp._sync_buffers()


def delays_all_reduce(ddp: Any) -> bool:
    return bool(ddp._delay_all_reduce_params)


def has_averaged_gradients(ddp: Any) -> bool:
    """False while DDP still waits for a gradient of the last forward pass."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def move_inputs(inputs: tuple, kwargs: dict, device: torch.device) -> tuple[Any, Any]:
    """Move a forward pass's arguments as DDP does."""
    moved_inputs, moved_kwargs = torch.distributed.utils._to_kwargs(inputs, kwargs, device, False)
    return moved_inputs[0], moved_kwargs[0]


def stop_workers(iterator: Any) -> None:
    """Stop the worker processes of a loader's iterator, if it has any."""
    if hasattr(iterator, '_shutdown_workers'):
        iterator._shutdown_workers()


class LoaderWithOwnIterator(DataLoader):
    """Its workers are run by its ``iterator_class``, if it has that attribute."""

    def _get_iterator(self) -> Any:
        return new_iterator(self)


def new_iterator(loader: DataLoader) -> Any:
    own = vars(loader).get('iterator_class')
    return own(loader) if own and loader.num_workers else DataLoader._get_iterator(loader)


def batches_drawn(iterator: Any) -> int | None:
    """In this pass, those whose indices have gone to the workers. None if it has no workers."""
    return getattr(iterator, 'batches_drawn', getattr(iterator, '_send_idx', None))


class ReindexedLoader(LoaderWithOwnIterator):
    """A copy of ``loader`` over ``dataset``, whose batches of indices come from ``indices``."""

    indices: Any

    def __init__(self, loader: DataLoader, dataset: Any) -> None:
        # Copying the attributes keeps every option, in every version of torch.
        vars(self).update(vars(loader), dataset=dataset, _iterator=None)

    @property
    def _index_sampler(self) -> Any:
        return self.indices


def index_batches(loader: DataLoader) -> Any:
    """What a loader takes its batches of indices from."""
    return loader._index_sampler


def remaining_index_batches(iterator: Any) -> tuple[Iterator[Any], int]:
    """The batches of indices that a loader's iterator has yet to draw, and how many it has drawn.

    Only for an iterator that has yielded nothing, so that all of those went to its workers.
    """
    return iterator._sampler_iter, batches_drawn(iterator) or 0


def forget_persistent_workers(loader: DataLoader) -> None:
    """Make the loader's next pass start workers of its own."""
    loader._iterator = None


def act_as_only_worker(dataset: Any) -> None:
    """Have ``get_worker_info()`` describe this process as a loader's single worker."""
    worker = torch.utils.data._utils.worker
    worker._worker_info = worker.WorkerInfo(
        id=0, num_workers=1, seed=torch.initial_seed(), dataset=dataset
    )
