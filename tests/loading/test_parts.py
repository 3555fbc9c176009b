"""Workers that make parts of a batch give the batches that stock workers would."""

import resource
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader

from mmadapt._loading.check import fingerprint
from mmadapt._loading.parts import load_in_parts
from mmadapt._step.virtual_ranks.collate import PieceCollate
from mmadapt._torch import stop_workers
from tests.batch import toys


class Views:
    metainfo = {}

    def __init__(self, length=45, bad=None, log=None):
        self.length, self.bad, self.log = length, bad, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.bad:
            raise OSError('unreadable')
        if self.log:
            with open(self.log, 'a') as file:
                file.write(f'{index} {torch.utils.data.get_worker_info().id}\n')
        views = [torch.full((3, 64, 64), float(index + view)) for view in range(2)]
        return dict(inputs=views, data_samples=BaseDataElement(number=index), name=f'{index}.jpg')


def own_collate(samples):
    return dict(total=sum(each['inputs'][0] for each in samples), size=len(samples))


@pytest.mark.parametrize('persistent', [False, True])
@pytest.mark.parametrize('pieces', [1, 4])
@pytest.mark.parametrize('collate', [pseudo_collate, partial(default_collate), own_collate])
def test_the_batches_are_stocks(collate, pieces, persistent):
    collate = PieceCollate(collate, pieces, 2) if pieces > 1 else collate
    stock = [*map(fingerprint, DataLoader(Views(), 16, collate_fn=collate))]
    options = dict(collate_fn=collate, num_workers=2, persistent_workers=persistent)
    load_in_parts(loader := DataLoader(Views(), 16, **options), 4)
    for _ in range(2):
        assert [*map(fingerprint, loader)] == stock
    stop_workers(loader._iterator)


def test_the_workers_share_a_batch_and_hold_little_more_than_one(tmp_path):
    log = tmp_path / 'reads'
    loader = DataLoader(Views(640, log=log), 32, collate_fn=pseudo_collate, num_workers=4)
    load_in_parts(loader, 4)
    iterator, deadline = iter(loader), time.monotonic() + 60
    while not (log.exists() and len(log.read_text().splitlines()) >= 48):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    stop_workers(iterator)
    workers = dict(map(int, line.split()) for line in log.read_text().splitlines())
    assert sorted(workers) == [*range(48)]  # Stock's workers would have read 256.
    assert {workers[index] for index in range(32)} == {0, 1, 2, 3}


def test_a_failed_batch_leaves_nothing_in_the_next():
    loader = DataLoader(Views(bad=21), 16, collate_fn=pseudo_collate, num_workers=2)
    load_in_parts(loader, 4)
    iterator = iter(loader)
    assert len(next(iterator)['name']) == 16
    with pytest.raises(OSError, match='unreadable'):
        next(iterator)
    assert [batch['name'] for batch in iterator] == [[f'{n}.jpg' for n in range(32, 45)]]


def test_a_row_of_a_data_set_in_memory_travels_alone():
    rows = torch.arange(2**20).view(256, -1)
    loader = DataLoader(rows[:16], 16, collate_fn=pseudo_collate, num_workers=1)
    load_in_parts(loader, 4)
    (batch,) = loader
    assert torch.equal(torch.stack(batch), rows[:16])
    assert {row.untyped_storage().nbytes() for row in batch} == {rows[0].nbytes}


@pytest.mark.gpu
@pytest.mark.parametrize('collate', [pseudo_collate, default_collate])
def test_the_batches_are_pinned(collate):
    options = dict(collate_fn=collate, num_workers=2, pin_memory=True)
    load_in_parts(loader := DataLoader(Views(), 16, **options), 4)
    for batch, stock in zip(loader, DataLoader(Views(), 16, collate_fn=collate), strict=True):
        assert fingerprint(batch) == fingerprint(stock)
        assert all(image.is_pinned() for view in batch['inputs'] for image in view)


class ManyTensors(toys.Images):
    def __getitem__(self, index):
        return dict(super().__getitem__(index), extra=[torch.ones(1) for _ in range(6)])


class TakesExtras(toys.Net):
    def forward(self, inputs, labels, extra, mode='tensor'):
        return super().forward(torch.stack(inputs), torch.tensor(labels), mode)


def train_many_tensors(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    data = toys.loader(32, num_workers=1, timeout=60)
    data.update(
        dataset=dict(type=f'{__name__}.ManyTensors', length=1024),
        collate_fn=dict(type='pseudo_collate'),
    )
    cfg = toys.epoch_recipe(model=dict(type=f'{__name__}.TakesExtras'), train_dataloader=data)
    cfg.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    run = toys.Run(toys.with_hook(cfg, mode='exact', base_batch_size=256), folder)
    assert run.trace.sizes == [256] * 12


def test_a_global_batch_needs_no_more_open_files_than_one_device(tmp_path):
    """Stock takes a file for each tensor: about 450 for batches of 32, and 3,600 for 256."""
    code = f'import {__name__} as test, sys; test.train_many_tensors(sys.argv[1])'
    done = subprocess.run([sys.executable, '-c', code, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
