"""What the hook relies on in torch's iterators and stores."""

import importlib
import inspect

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from mmadapt._faults.loading import torch_workers
from mmadapt._faults.restarts import avoid_dead_ranks
from mmadapt._resume import mailbox


def test_an_iterator_can_be_read_and_its_workers_killed():
    iterator = iter(DataLoader(range(40), batch_size=2, num_workers=2))
    assert torch_workers.is_stock_iterator(iterator)
    next(iterator)
    assert torch_workers.batches_in_flight(iterator) == range(1, 5)
    assert next(iterator._sampler_iter) == [10, 11]
    workers = torch_workers.workers_of(iterator)
    torch_workers.kill_workers(iterator)
    assert len(workers) == 2 and torch_workers.workers_of(iterator) == []


def test_the_names_that_only_a_pinning_or_persistent_loader_has():
    source = inspect.getsource(_MultiProcessingDataLoaderIter)
    assert 'self._pin_memory_thread_done_event = ' in source
    source = inspect.getsource(DataLoader.__iter__)
    assert 'self._iterator._reset(self)\n            return self._iterator' in source


@pytest.mark.parametrize('kind', ['TCPStore', 'FileStore'])
def test_a_store_can_be_asked_for_a_key_without_waiting(tmp_path, monkeypatch, kind):
    arguments = ('127.0.0.1', 0, 1, True) if kind == 'TCPStore' else (str(tmp_path / 'store'), 1)
    store = getattr(torch.distributed, kind)(*arguments)
    monkeypatch.setattr(mailbox, 'new_store', lambda: store)
    box = mailbox.Mailbox()
    assert box.get('key') is None and box.count('tally') == 0
    box.put('key', b'\xff\0')
    assert box.get('key') == b'\xff\0' and box.count('tally', 2**20) == 2**20


def test_restarted_ranks_do_not_see_the_keys_of_the_dead_ones(monkeypatch):
    """The agent's store is this test's own, and the variables are those that torchrun sets."""
    agent = torch.distributed.TCPStore('127.0.0.1', 0, 1, True)
    module = importlib.import_module('torch.distributed.rendezvous')
    monkeypatch.setattr(module, '_create_c10d_store', module._create_c10d_store)  # to undo it
    variables = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=agent.port, RANK=0, WORLD_SIZE=1)
    variables.update(LOCAL_WORLD_SIZE=1, TORCHELASTIC_USE_AGENT_STORE=True)
    for restarts in range(2):
        for name, value in dict(variables, TORCHELASTIC_RESTART_COUNT=restarts).items():
            monkeypatch.setenv(name, str(value))
        avoid_dead_ranks()
        store, *_ = next(torch.distributed.rendezvous('env://'))
        assert store.add('address', 1) == 1
