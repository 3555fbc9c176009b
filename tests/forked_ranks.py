"""Real gloo ranks that are forked, so that torch and the toolboxes are imported once."""

import multiprocessing
import os
from multiprocessing.connection import wait

import torch


def fork_ranks(work, world_size, folder):
    """Call ``work(rank, world_size)`` on each rank. If one fails, the others are ended."""
    context, store = multiprocessing.get_context('fork'), str(folder / f'store{world_size}')
    running = {}
    for rank in range(world_size):
        process = context.Process(target=_join, args=(work, rank, world_size, store))
        process.start()
        running[process.sentinel] = process
    while running:
        ended = running.pop(wait(list(running))[0])
        ended.join()
        if ended.exitcode:
            for other in running.values():
                other.kill()
            raise SystemExit(f'One of {world_size} ranks has failed.')


def _join(work, rank, world_size, store):
    torch.set_num_threads(1)
    if world_size > 1:
        os.environ['LOCAL_RANK'] = str(rank)
        store = torch.distributed.FileStore(store, world_size)
        torch.distributed.init_process_group('gloo', store=store, rank=rank, world_size=world_size)
    work(rank, world_size)
