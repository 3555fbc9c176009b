"""The private names of the toolboxes that mmadapt._engine relies on."""

import torch
from mmengine.logging import MessageHub


def test_yolox_resizes_a_batch_to_a_size_that_it_keeps():
    from mmdet.models import BatchSyncRandomResize

    resize = BatchSyncRandomResize(random_size_range=(64, 96), interval=10, size_divisor=32)
    assert (resize._random_size_range, resize._size_divisor) == ((2, 3), 32)
    resize._input_size = (96, 96)
    MessageHub.get_current_instance().update_info('iter', 0)
    inputs, _ = resize(torch.zeros(1, 3, 64, 64), [])
    assert inputs.shape[-2:] == (96, 96)
