"""The first pass for reduce_mean leaves the batch as the real pass would have found it."""

import pytest
import torch
from mmengine.model import BaseModel
from torch import nn

from mmadapt._core.errors import AdaptError
from tests.batch.toys import Run, iteration_recipe
from tests.step.odd_parts import iteration


class Pixels:
    """Images of bytes, so large that a backup only watches them."""

    metainfo = {}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return dict(inputs=torch.full((3, 160, 160), index, dtype=torch.uint8))


class Brightens(BaseModel):
    def __init__(self, since):
        super().__init__()
        self.since, self.head = since, nn.Linear(3, 1)

    def forward(self, inputs, mode):
        if iteration() >= self.since:
            inputs += 50
        return dict(loss=self.head(inputs.float().mean((2, 3)) / 255).square().mean())


def train(folder, since, has_first_pass):
    plan = dict(global_batch_size=4, piece_size=2, shared_normalizers=has_first_pass)
    cfg = iteration_recipe(
        model=dict(type=f'{__name__}.Brightens', since=since),
        train_cfg=dict(by_epoch=False, max_iters=4),
        custom_hooks=[dict(type='mmadapt.StepPlanHook', **plan)],
        **dict.fromkeys(['param_scheduler', 'val_cfg', 'val_dataloader', 'val_evaluator']),
    )
    cfg.train_dataloader.dataset = dict(type=f'{__name__}.Pixels')
    return Run(cfg, folder).weights()


def test_a_model_that_writes_into_its_images_does_so_once(tmp_path):
    torch.testing.assert_close(
        train(tmp_path / 'first pass', 0, True), train(tmp_path / 'plain', 0, False), rtol=0, atol=0
    )


def test_a_model_that_begins_to_write_into_them_stops_the_run(tmp_path):
    with pytest.raises(AdaptError, match="has begun to write into the batch's images"):
        train(tmp_path, 2, True)
