"""Batches that travel through shared memory, which their worker then uses again."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from mmadapt._loading.transfer import SharedMemoryCollate


def send(value, **options):
    collate = SharedMemoryCollate(lambda batch: batch[0], **options)
    (batch,) = DataLoader([value], num_workers=1, collate_fn=collate)
    return batch


def test_a_batch_arrives_as_it_was_sent():
    large = torch.arange(200 * 301, dtype=torch.float32).view(200, 301)
    sent = [
        *(large, large.t()[3:], large.to(torch.uint8), large.bfloat16(), large > 7),
        *(torch.tensor(5), torch.empty(0, 4), torch.ones(3).share_memory_()),
    ]
    (batch,) = DataLoader(
        [sent], num_workers=1, collate_fn=SharedMemoryCollate(lambda batch: batch[0])
    )
    for ours, theirs in zip(batch, sent):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert torch.equal(ours, theirs)
    batch[0].zero_()
    assert torch.equal(batch[2], sent[2])


def mapped_inode(tensor):
    for line in Path('/proc/self/maps').read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split('-'))
        if start <= tensor.data_ptr() < end:
            return line.split()[4]
    return None


@pytest.mark.parametrize(('kept_bytes', 'is_reused'), [(2**30, True), (0, False)])
def test_a_workers_file_is_used_again_only_once_nothing_holds_its_batch(kept_bytes, is_reused):
    def batch_of(numbers):
        return dict(inputs=torch.full((10_000 + 1000 * (numbers[0] % 5),), float(numbers[0])))

    collate = SharedMemoryCollate(batch_of, kept_bytes)
    held, files = {}, set()
    for number, batch in enumerate(DataLoader(range(60), num_workers=1, collate_fn=collate)):
        assert batch['inputs'].unique().tolist() == [number]
        files.add(mapped_inode(batch['inputs']))
        if number % 10 == 0:
            held[number] = batch['inputs'][5:].numpy() if number % 20 else batch['inputs'].detach()
        if number == 15:
            if not (child := os.fork()):
                held.clear()
                os._exit(0)
            os.waitpid(child, 0)
    assert all((values == number).all() for number, values in held.items())
    assert (len(files) < 20) == is_reused


def test_arrays_arrive_as_they_would_through_the_pipe():
    large = np.arange(200 * 301).reshape(200, 301)
    frozen = large.copy()
    frozen.flags.writeable = False
    sent = [large, large.T, large[::2], frozen, large.astype(object), large[:0], large[0, :3]]
    (expected,) = DataLoader([sent], num_workers=1, collate_fn=lambda batch: batch[0])
    for ours, theirs in zip(send(sent), expected):
        assert (ours.dtype, ours.strides) == (theirs.dtype, theirs.strides)
        assert ours.flags.writeable and np.array_equal(ours, theirs)


@pytest.mark.parametrize('size', [10, 100_000])
def test_views_of_one_tensor_stay_views(size):
    tensor = torch.zeros(size)
    whole, tail = send([tensor, tensor[5:]])
    tail += 1
    assert whole.sum() == size - 5


def masks_of(numbers):
    return dict(masks=np.full((2, 200, 200), numbers[0], np.uint8), image=torch.ones(10_000))


@pytest.mark.parametrize('reserve', [0, math.inf])
def test_kept_arrays_never_change_and_a_short_dev_shm_is_spared(reserve):
    collate = SharedMemoryCollate(masks_of, math.inf, reserve)
    held, files = {}, set()
    for number, batch in enumerate(DataLoader(range(40), num_workers=1, collate_fn=collate)):
        file = mapped_inode(batch['image'])
        assert (mapped_inode(torch.from_numpy(batch['masks'])) == file) == (reserve == 0)
        files.add(file)
        if number % 10 == 0:
            held[number] = batch['masks'][1, 3:]
    assert all((masks == number).all() for number, masks in held.items())
    assert (len(files) < 20) == (reserve == 0)


def test_pinning_frees_the_file_under_an_emulation_of_pinned_memory(monkeypatch):
    """torch's own walk over the batch, with a plain copy in the place of a pinned one."""
    monkeypatch.setattr(torch.Tensor, 'pin_memory', lambda tensor, *_: tensor.clone())
    collate = SharedMemoryCollate(lambda numbers: [torch.full((10_000,), numbers[0])], math.inf)
    pinned, files = [], set()
    for batch in DataLoader(range(40), num_workers=1, collate_fn=collate):
        files.add(mapped_inode(batch[0]))
        pinned.append(pin_memory(batch))
    assert [batch[0].unique().item() for batch in pinned] == list(range(40))
    assert len(files) < 10


def test_a_wrapper_around_it_sees_the_batch():
    inner = SharedMemoryCollate(masks_of)
    (shape,) = DataLoader([1], num_workers=1, collate_fn=lambda batch: inner(batch)['masks'].shape)
    assert shape == (2, 200, 200)
