"""The private parts of torch's loader iterators. ``tests/faults/test_contract.py`` pins them."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mmadapt import _torch


def install_child_handler() -> None:
    """torch does this once, with its first workers, and would then replace a handler of ours."""
    signal_handling._set_SIGCHLD_handler()


def makes_stock_iterators(loader: DataLoader) -> bool:
    known = (DataLoader._get_iterator, _torch.LoaderWithOwnIterator._get_iterator)
    return type(loader)._get_iterator in known and getattr(loader, 'in_order', True)


def workers_of(iterator: Any) -> list[Any]:
    """The processes that should be alive."""
    return [] if getattr(iterator, '_shutdown', True) else iterator._workers


def begin_next_pass(iterator: Any, loader: DataLoader) -> None:
    iterator._reset(loader)


def batches_in_flight(iterator: Any) -> range:
    """The numbers of the batches whose indices are drawn, and which it has yet to yield."""
    done = iterator._num_yielded
    return range(done, _torch.batches_drawn(iterator) or done)


def reroute_indices(iterator: Any, indices: Any) -> None:
    """Have it draw the rest of this pass, and later passes, through ``indices``."""
    iterator._sampler_iter = indices.take_over(iterator._sampler_iter)
    iterator._index_sampler = indices


def is_stock_iterator(iterator: Any) -> bool:
    return isinstance(iterator, _BaseDataLoaderIter)


def replace_persistent(loader: DataLoader, old: Any, new: Any) -> None:
    if loader._iterator is old:
        loader._iterator = new


def kill_workers(iterator: Any) -> None:
    """torch's own shutdown would wait for locks that a dead worker may hold."""
    if not hasattr(iterator, '_workers'):
        return
    iterator._shutdown = True
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        signal_handling._remove_worker_pids(id(iterator))
    if hasattr(iterator, '_pin_memory_thread_done_event'):
        iterator._pin_memory_thread_done_event.set()
    for worker in iterator._workers:
        worker.kill()
    for worker in iterator._workers:
        worker.join(1)  # One that waits for a dead disk cannot even be killed.
    for queue in iterator._index_queues:
        queue.cancel_join_thread()
        queue.close()
