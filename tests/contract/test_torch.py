"""What mmadapt._torch relies on. A failure here says why an upgrade of torch broke the rest."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._step.collectives import Done, Kind, intercept_collectives


@pytest.fixture
def group():
    dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_every_batch_norm_has_one_base():
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    assert all(issubclass(kind, _torch.BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm2d, _torch.BatchNorm)


def test_the_compiler_switches():
    assert _torch.is_compiling() is False
    assert _torch.disable_dynamo(lambda value: value + 1)(1) == 2


def test_where_a_module_keeps_its_parts():
    norm = nn.BatchNorm1d(2)
    assert list(vars(nn.Sequential(norm))[_torch.MODULES].values()) == [norm]
    assert vars(norm)[_torch.PARAMETERS]['weight'] is norm.weight
    assert vars(norm)[_torch.BUFFERS]['running_mean'] is norm.running_mean
    assert list(vars(norm)[_torch.BUFFERS])[2] == 'num_batches_tracked'
    norm.register_forward_pre_hook(print), norm.register_forward_hook(print)
    assert all(vars(norm)[hooks] for hooks in _torch.FORWARD_HOOKS)
    norm.register_full_backward_pre_hook(print), norm.register_full_backward_hook(print)
    assert all(vars(norm)[hooks] for hooks in _torch.MODULE_HOOKS)


def test_versions_and_views():
    tensor = torch.zeros(4)
    before = _torch.version_of(tensor)
    tensor[:2].add_(1)
    assert _torch.version_of(tensor) > before
    assert _torch.is_view(tensor[:2]) and not _torch.is_view(tensor)


def test_a_write_can_be_hidden_from_autograd():
    tensor = torch.zeros(4)
    before = _torch.version_of(tensor)
    with _torch.version_preserved(tensor):
        _torch.copy_each([tensor], [torch.ones(4)])
    assert _torch.version_of(tensor) == before
    assert tensor.tolist() == [1] * 4


def test_a_storage_knows_its_owners():
    tensor = torch.zeros(4)
    view, alias, storage = tensor[2:], tensor.detach(), tensor.untyped_storage()
    assert _torch.storage_id(view.untyped_storage()) == _torch.storage_id(storage)
    assert _torch.storage_owners(storage) == 4
    alias.data = torch.empty(0)
    view.add_(1)
    assert _torch.version_of(alias) == 1
    del tensor, view
    assert _torch.storage_owners(storage) == 1


def test_adding_to_a_gradient_advances_its_version_by_one():
    weight = nn.Parameter(torch.ones(2, 2))
    gradient = weight.grad = torch.zeros(2, 2)
    weight.sum().backward()
    assert weight.grad is gradient and _torch.version_of(gradient) == 1
    assert _torch.is_parameter_or_its_view(weight.t())
    assert not _torch.is_parameter_or_its_view(weight * 2)


def test_autocast_can_be_read():
    with torch.autocast('cpu', torch.bfloat16):
        assert [_torch.autocast_dtype(each) for each in ('cpu', 'cuda')] == [torch.bfloat16, None]
    assert _torch.autocast_dtype('cpu') is None


@pytest.mark.parametrize('count', [1, 2])
def test_a_flat_concatenation_is_a_copy(count):
    tensors = [torch.ones(2, 2) for _ in range(count)]
    flat = _torch.concatenate_flat(tensors)
    tensors[0].zero_()
    assert flat.tolist() == [1] * 4 * count


def test_a_global_forward_hook_fires_only_inside_its_context():
    seen, layer = [], nn.ReLU()
    with _torch.after_every_forward(-1, lambda module, *_: seen.append(module)):
        layer(torch.zeros(1))
    layer(torch.zeros(1))
    assert seen == [layer]


@pytest.mark.gpu
def test_the_allocator_reports_an_oom_to_an_observer():
    seen = []
    total = torch.cuda.mem_get_info()[1]
    _torch.attach_cuda_oom_observer(lambda *arguments: seen.append(arguments))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(2 * total, dtype=torch.uint8, device='cuda')
    assert seen[0][1] >= 2 * total


def test_an_optimizer_has_step_hooks():
    assert _torch.runs_step_hooks(torch.optim.SGD([torch.zeros(1)], lr=1))


def test_groups_count_their_collectives_and_share_a_store(group):
    assert _torch.process_groups() == [group]
    before = _torch.collectives_started(group)
    dist.all_reduce(torch.zeros(1))
    assert _torch.collectives_started(group) == before + 1
    assert _torch.default_store().add('count', 2) == 2


def one():
    return torch.ones(1)


# Each public function, with what it writes to first. Some exist only in a recent torch.
COLLECTIVES = {
    'all_reduce': (Kind.ALL_REDUCE, lambda out: (out,)),
    'all_reduce_coalesced': (Kind.ALL_REDUCE, lambda out: ([out],)),
    'all_gather': (Kind.GATHER, lambda out: ([out], one())),
    'gather': (Kind.GATHER, lambda out: (one(), [out])),
    'all_gather_into_tensor': (Kind.GATHER_INTO, lambda out: (out, one())),
    'all_gather_single': (Kind.GATHER_INTO, lambda out: (out, one())),
    'reduce_scatter': (Kind.REDUCE_SCATTER, lambda out: (out, [one()])),
    'reduce_scatter_tensor': (Kind.REDUCE_SCATTER_FROM, lambda out: (out, one())),
    'reduce_scatter_single': (Kind.REDUCE_SCATTER_FROM, lambda out: (out, one())),
    'all_to_all': (Kind.ALL_TO_ALL, lambda out: ([out], [one()])),
    'all_to_all_single': (Kind.ALL_TO_ALL, lambda out: (out, one())),
    'broadcast': (Kind.FROM_OR_TO_ROOT, lambda out: (out, 0)),
    'reduce': (Kind.FROM_OR_TO_ROOT, lambda out: (out, 0)),
    'scatter': (Kind.FROM_OR_TO_ROOT, lambda out: (out, [one()])),
    'barrier': (Kind.BARRIER, lambda out: ()),
    'monitored_barrier': (Kind.BARRIER, lambda out: ()),
    'isend': (Kind.SEND, lambda out: (out, 1)),
    'irecv': (Kind.RECEIVE, lambda out: (out, 1)),
}


@pytest.mark.parametrize('name', [name for name in COLLECTIVES if hasattr(dist, name)])
def test_each_public_collective_is_intercepted_and_understood(group, name):
    def handler(call):
        calls.append(call)
        return Done()

    (kind, arguments), calls, output = COLLECTIVES[name], [], one()
    before = _torch.collectives_started(group)
    with intercept_collectives(handler):
        getattr(dist, name)(*arguments(output))
    assert _torch.collectives_started(group) == before
    assert [call.kind for call in calls] == [kind]
    written = [] if kind in (Kind.BARRIER, Kind.SEND) else [id(output)]
    assert list(map(id, calls[0].outputs)) == written


def test_functional_collectives_reach_no_group_while_refused(group):
    def handler(call):  # an early torch sends them through the public functions
        raise LookupError(call.name)

    before = _torch.collectives_started(group)
    with _torch.functional_collectives_refused(LookupError), intercept_collectives(handler):
        from torch.distributed._functional_collectives import all_reduce

        with pytest.raises(LookupError, match=r'all_?reduce'):
            all_reduce(one(), 'sum', group)
    assert _torch.collectives_started(group) == before
    assert all_reduce(one(), 'sum', group) + 1 == 2


def test_a_backend_without_a_count_is_no_error():
    dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert _torch.collectives_started(dist.group.WORLD) >= 0
    finally:
        dist.destroy_process_group()


def test_the_hooks_on_a_gradient_can_be_read():
    weight = nn.Parameter(torch.zeros(1))
    assert not _torch.gradient_hooks_of(weight)
    weight.register_hook(abs)
    assert [*_torch.gradient_hooks_of(weight).values()] == [abs]


def test_a_function_knows_that_it_runs_under_vmap():
    seen = []
    torch.vmap(lambda row: seen.append(_torch.is_inside_transform()) or row)(torch.zeros(2))
    assert seen == [True] and not _torch.is_inside_transform()


def test_ddp_can_be_asked_to_broadcast_its_buffers(group):
    ddp = DistributedDataParallel(nn.BatchNorm1d(1))
    before = _torch.collectives_started(group)
    _torch.broadcast_buffers(ddp)
    assert _torch.collectives_started(group) > before


def test_ddp_says_whether_it_waits_for_a_gradient(group):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    ddp(one())
    ddp.module.bias.sum().backward()
    assert not _torch.has_averaged_gradients(ddp)
    ddp.module.weight.sum().backward()
    assert _torch.has_averaged_gradients(ddp)


def test_ddp_calls_two_methods_around_the_module(group):
    ddp, calls = DistributedDataParallel(nn.Linear(1, 1)), []
    for name in (_torch.DDP_PRE_FORWARD, _torch.DDP_POST_FORWARD):

        def noted(*args, name=name, **kwargs):
            calls.append(name)
            return getattr(DistributedDataParallel, name)(ddp, *args, **kwargs)

        setattr(ddp, name, noted)
    ddp.module.register_forward_hook(lambda *_: calls.append('module'))
    ddp(torch.zeros(1)).backward()
    assert calls == [_torch.DDP_PRE_FORWARD, 'module', _torch.DDP_POST_FORWARD]
    assert not _torch.delays_all_reduce(ddp)


def test_inputs_move_as_in_ddp():
    inputs, kwargs = _torch.move_inputs((torch.ones(1),), dict(mode='loss'), torch.device('meta'))
    assert inputs[0].is_meta and kwargs == dict(mode='loss')


def test_workers_can_be_stopped():
    iterator = iter(DataLoader(range(8), num_workers=1))
    (worker,) = iterator._workers
    _torch.stop_workers(iterator)
    assert not worker.is_alive()


@pytest.mark.parametrize('workers', [0, 1])
def test_a_loader_takes_its_indices_from_one_property(workers):
    loader = _torch.ReindexedLoader(DataLoader(range(4), 2, num_workers=workers), range(10, 14))
    loader.indices = [[3, 0]]
    assert [batch.tolist() for batch in loader] == [[13, 10]]


def test_a_version_can_be_set():
    tensor = torch.zeros(1)
    _torch.set_version(tensor, 7)
    assert _torch.version_of(tensor) == 7


def test_what_was_compiled_can_be_found_again():
    def function():
        pass

    assert _torch.uncompiled(torch.compile(function, backend='eager')) is function
    assert _torch.uncompiled(function) is function


def test_function_modes_can_be_carried_over():
    with torch.device('meta'):
        modes = _torch.function_modes()
    with _torch.under_function_modes(modes):
        assert torch.empty(1).is_meta
    assert not torch.empty(1).is_meta


def test_a_group_of_our_own_can_be_the_default(monkeypatch):
    class Third(dist.ProcessGroup):
        def rank(self):
            return 2

    own = Third(0, 4)
    monkeypatch.setattr(*_torch.default_group_property(), property(lambda _: own))
    with _torch.group_registered(own, 'gloo'):
        assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (2, 4, 'gloo')
    assert dist.is_initialized() and not _torch.process_groups()
