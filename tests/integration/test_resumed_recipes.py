"""Upstream models that keep state outside ``state_dict`` resume bit for bit."""

import pytest
import torch

from tests.batch.toys import Run
from tests.integration import recipes
from tests.integration.test_special_recipes import dynamic_rcnn


@pytest.mark.ops
@pytest.mark.parametrize(
    ('recipe', 'iteration', 'names'),
    [
        (recipes.yolox, 9, ('_input_size', '_skip_type_keys')),
        (dynamic_rcnn, 5, ('pos_iou_thr', 'iou_history')),
    ],
)
def test_a_run_that_resumes_inside_an_epoch(tmp_path, digits, recipe, iteration, names):
    cfg = recipe(digits)
    # This one of our hooks changes the data set's class, which must not hide what that holds.
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), dict(type='mmadapt.FastPipelineHook')]
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=iteration, max_keep_ckpts=-1)
    whole = Run(cfg, tmp_path / 'whole')
    path = whole.folder / f'iter_{iteration}.pth'
    changes = torch.load(path, weights_only=False)['mmadapt_progress']['changes']
    assert {path.rpartition('.')[2] for path in changes['values']} >= set(names)
    assert not changes['lost']
    resumed = Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(path))
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
