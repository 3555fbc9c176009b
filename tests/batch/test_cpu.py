"""AutoBatchSizeHook with the CPU's real meter."""

import pytest
from mmengine.dataset import default_collate

from tests.batch import toys
from tests.batch.toys import Run, epoch_recipe, with_hook

TIB = 2**40


class RaggedImages(toys.Images):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return dict(sample, inputs=sample['inputs'][:, :, : 2 + index % 2])


def crop_and_collate(samples):
    return default_collate([dict(each, inputs=each['inputs'][:, :, :2]) for each in samples])


@pytest.mark.parametrize(
    ('dataset', 'share_of_ceiling', 'trims'),
    [
        (RaggedImages, 0.7, 0),
        (RaggedImages, 0.9, 48),
        (toys.Images, 0.9, 0),
        (toys.Images, 1.1, 48),
    ],
)
def test_the_heap_is_trimmed_only_near_the_ceiling(
    tmp_path, monkeypatch, dataset, share_of_ceiling, trims
):
    calls = []
    monkeypatch.setattr('mmadapt._memory.host.free_bytes', lambda: 2 * TIB)
    monkeypatch.setattr('mmadapt._memory.host.resident_bytes', lambda: share_of_ceiling * 0.9 * TIB)
    monkeypatch.setattr('mmadapt._batch.hook.trim_heap', lambda: calls.append(True))
    cfg = epoch_recipe()
    cfg.train_dataloader.dataset.type = f'{dataset.__module__}.{dataset.__name__}'
    cfg.train_dataloader.collate_fn.type = f'{__name__}.crop_and_collate'
    Run(with_hook(cfg, mode='safe', memory_limit=TIB), tmp_path)
    assert len(calls) == trims
