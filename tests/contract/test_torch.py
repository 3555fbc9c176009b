"""What mmadapt._torch relies on. A failure here says why an upgrade of torch broke the rest."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from mmadapt import _torch
from mmadapt._engine.patch import Patch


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


def test_versions_and_views():
    tensor = torch.zeros(4)
    before = _torch.version_of(tensor)
    tensor[:2].add_(1)
    assert _torch.version_of(tensor) > before
    assert _torch.is_view(tensor[:2]) and not _torch.is_view(tensor)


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


@pytest.mark.parametrize(
    ('function', 'method'),
    [
        (dist.all_gather_into_tensor, _torch.ALL_GATHER_INTO),
        (dist.reduce_scatter_tensor, _torch.REDUCE_SCATTER_FROM),
    ],
)
def test_the_methods_behind_the_tensor_collectives(group, function, method):
    def reached(*_, **__):
        raise LookupError

    with Patch(dist.ProcessGroup, method, reached), pytest.raises(LookupError):
        function(torch.zeros(1), torch.zeros(1))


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
