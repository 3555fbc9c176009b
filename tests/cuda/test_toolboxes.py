"""Each mode, remedy and hook on one model of each toolbox, in three precisions.

Some of these models' CUDA kernels sum in any order, so only the software device gives equal bits.
"""

import signal

import pytest
import torch

from tests.batch.toys import Run
from tests.cuda import examples
from tests.cuda.examples import MODES, RECOVERY, in_turn, recipe, weights_of
from tests.cuda.watch import Neighbour, Watcher
from tests.recovery.examples import EXAMPLES
from tests.softgpu import card
from tests.stack import needs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.ops,
    needs(*EXAMPLES, 'mlxtend'),
    pytest.mark.usefixtures('in_data_folder'),
]
REMEDIES = ('recompute', 'recompute and offload', 'offload')
TOLERANCE = 0 if card.IS_SOFTWARE else 1e-2


def assert_same_weights(run, other):
    ours = weights_of(run)
    assert all(each.isfinite().all() for each in ours.values())
    torch.testing.assert_close(ours, weights_of(other), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(('toolbox', 'mode', 'precision'), in_turn(MODES))
def test_a_mode_trains_as_its_adapted_config_and_resumes(tmp_path, toolbox, mode, precision):
    cfg = examples.with_mode(toolbox, mode, precision)
    run = Run(cfg, tmp_path / 'whole')
    assert run.runner.iter == 4 and next(run.runner.model.parameters()).is_cuda
    assert run.record['batch_size'] == (2 if mode == 'safe' else 4)
    assert_same_weights(run, Run(run.adapted_config, tmp_path / 'adapted'))
    assert_same_weights(run, examples.resumed(cfg, run, tmp_path / 'resumed'))


@pytest.mark.parametrize(('toolbox', 'precision'), examples.PAIRS)
def test_each_remedy_gives_the_plain_steps_weights(tmp_path, toolbox, precision):
    def train(*hooks):
        cfg = recipe(toolbox, precision, *hooks, batch_size=6)
        cfg.train_cfg.max_iters, cfg.default_hooks.checkpoint = 2, None
        return Run(cfg, tmp_path)

    plain = train()
    for remedy in REMEDIES:
        plan = dict(global_batch_size=6, piece_size=6, remedies=remedy)
        assert_same_weights(plain, train(dict(type='mmadapt.StepPlanHook', **plan)))


@pytest.mark.parametrize(('toolbox', 'share', 'precision'), in_turn([0.9]))
def test_a_neighbour_on_the_card_changes_no_weight(tmp_path, toolbox, share, precision):
    def train(*hooks):
        cfg = recipe(toolbox, precision, *hooks, batch_size=8, is_large=True)
        cfg.train_cfg.max_iters, cfg.default_hooks.checkpoint = 3, None
        return Run(cfg, tmp_path)

    run = train(RECOVERY, dict(type=Neighbour, share=share))
    assert (
        'Steps that recomputed or offloaded activations: 1. The result is not affected.' in run.log
    )
    assert_same_weights(run, train())


class Preempt(Watcher):
    def before_train_iter(self, runner, **_):
        if runner.iter == 0:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(('toolbox', 'accumulation', 'precision'), in_turn([2]))
def test_a_preempted_run_ends_as_the_whole_one(tmp_path, toolbox, accumulation, precision):
    def train(folder, *hooks, **settings):
        cfg = recipe(toolbox, precision, dict(type='mmadapt.FaultToleranceHook'), *hooks)
        cfg.optim_wrapper.accumulative_counts = accumulation
        return Run(cfg, tmp_path / folder, **settings)

    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train('stopped', dict(type=Preempt))
    run = train('stopped', resume=True)
    assert len(run.trace.sizes) == 3
    assert_same_weights(run, train('whole'))


@pytest.mark.parametrize('precision', ['float32', 'float16'])
def test_cached_frames_reach_the_device_through_pinning_workers(tmp_path, precision):
    def train(folder, **loader):
        cache = dict(type='mmadapt.FrameCacheHook', cache_dir=str(tmp_path / 'cache'))
        cfg = recipe('mmaction', precision, dict(cache, max_size='50MiB'))
        cfg.train_dataloader.update(loader)
        return Run(cfg, tmp_path / folder)

    assert_same_weights(train('alone'), train('pinned', num_workers=1, pin_memory=True))
