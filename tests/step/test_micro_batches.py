"""A piece of a batch equals the collation of its samples."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.structures import BaseDataElement

from mmadapt._core.plan import even_ranges
from mmadapt._state.backup import BatchBackup
from mmadapt._step.errors import CannotRecoverError
from mmadapt._step.micro_batches import count_samples, join_predictions, merge_logs, take

Pair = namedtuple('Pair', 'image label')


def image(index):
    return torch.full((3, 3, 3), float(index))


def element(index):
    return BaseDataElement(index=index)


# Three channels, views or augmentations, so that a batch of three is as confusing as can be.
SAMPLES = {
    'one image': lambda i: dict(inputs=image(i), data_samples=element(i)),
    'views': lambda i: dict(inputs=[image(i + v) for v in range(3)], data_samples=element(i)),
    'augmented': lambda i: dict(
        inputs=[image(i + v) for v in range(3)], data_samples=[element(i + v) for v in range(3)]
    ),
    'modalities': lambda i: dict(
        inputs=dict(imgs=image(i), text=f'word {i}'), data_samples=element(i)
    ),
    'tuple': lambda i: (image(i), i, f'{i}.jpg'),
    'named tuple': lambda i: Pair(np.full((3, 2), i), i),
}


def plain(node):
    if isinstance(node, dict):
        return {key: plain(value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return type(node), [plain(item) for item in node]
    return node.index if isinstance(node, BaseDataElement) else np.asarray(node).tolist()


@pytest.mark.parametrize('collate', [pseudo_collate, default_collate])
@pytest.mark.parametrize('kind', SAMPLES)
@pytest.mark.parametrize('count', [2, 3, 5])
def test_a_piece_is_what_collation_would_have_made(collate, kind, count):
    samples = [SAMPLES[kind](index) for index in range(count)]
    batch, stacked = collate(samples), collate is default_collate
    assert count_samples(batch, stacked) == count
    for piece in even_ranges(count, 1) + even_ranges(count, 2):
        expected = collate(samples[piece.start : piece.stop])
        assert plain(take(batch, piece, count, stacked)) == plain(expected)


def test_pieces_cover_the_batch_evenly():
    for count in range(1, 40):
        for size in range(1, count + 2):
            pieces = even_ranges(count, size)
            assert [index for piece in pieces for index in piece] == list(range(count))
            assert len(pieces[-1]) + 1 >= len(pieces[0]) <= size


@pytest.mark.parametrize(
    ('extra', 'problem'),
    [
        (torch.zeros(11, 6), 'has 11 rows for 3 samples'),
        ([image(0)] * 3, 'could be 3 samples or 3 views'),
        ([element(0), None, None], 'covers only some of the samples'),
        (element(0), 'is a single BaseDataElement'),
    ],
)
def test_a_custom_collation_is_never_guessed_at(extra, problem):
    batch = dict(data_samples=[element(i) for i in range(3)], extra=extra)
    with pytest.raises(CannotRecoverError, match=rf"batch\['extra'\] {problem}"):
        take(batch, range(2), 3, None)


def test_a_loss_that_one_piece_lacks_counts_as_zero_but_a_metric_does_not():
    merged = merge_logs([dict(loss_mask=4.0, acc=80.0), {}], [1, 3])
    assert merged == dict(loss_mask=1.0, acc=80.0)


def test_predictions_that_are_not_one_per_sample_are_refused():
    with pytest.raises(CannotRecoverError, match='one prediction per sample'):
        join_predictions([[0.5], [0.7]], [2, 2])


def test_every_change_to_a_batch_is_undone():
    sample = BaseDataElement(
        metainfo=dict(shape=(4, 4)), boxes=torch.ones(2, 4), masks=np.ones((2, 200, 200))
    )
    batch = dict(inputs=[torch.ones(3, 200, 200), torch.ones(1).expand(3)], data_samples=[sample])
    record = BatchBackup(batch, copy_large=True)
    batch['inputs'].pop(0).zero_()
    sample.boxes.mul_(2).unsqueeze_(0)
    sample.masks[:] = 0
    sample.set_metainfo(dict(shape=(8, 8), padded=True))
    del batch['data_samples']
    record.restore()
    assert [float(tensor.min()) for tensor in batch['inputs']] == [1, 1]
    assert batch['data_samples'] == [sample]
    assert sample.metainfo == dict(shape=(4, 4))
    assert torch.equal(sample.boxes, torch.ones(2, 4))
    assert sample.masks.all()


def test_a_write_to_a_tensor_that_was_not_copied_is_noticed():
    batch = dict(inputs=torch.ones(2, 3, 200, 200))
    record = BatchBackup(batch, copy_large=False)
    assert not record.lost_a_tensor()
    batch['inputs'][0].zero_()
    assert record.lost_a_tensor()
