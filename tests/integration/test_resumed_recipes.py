"""Upstream models that keep state outside ``state_dict`` resume bit for bit."""

import pytest
import torch

from tests.batch.toys import Run
from tests.integration import recipes
from tests.integration.test_special_recipes import dynamic_rcnn


@pytest.mark.ops
@pytest.mark.parametrize(
    ('recipe', 'iteration', 'state'),
    [(recipes.yolox, 9, '_input_size'), (dynamic_rcnn, 5, 'pos_iou_thr')],
)
def test_a_run_that_resumes_inside_an_epoch(tmp_path, digits, recipe, iteration, state):
    cfg = recipe(digits)
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), dict(type='mmadapt.FaultToleranceHook')]
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=iteration, max_keep_ckpts=-1)
    whole = Run(cfg, tmp_path / 'whole')
    path = whole.folder / f'iter_{iteration}.pth'
    changes = torch.load(path, weights_only=False)['mmadapt_progress']['changes']
    assert any(name.endswith(state) for name in changes['values']) and not changes['lost']
    resumed = Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(path))
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
