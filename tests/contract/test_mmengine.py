"""What mmadapt._engine relies on in mmengine. A failure here says why an upgrade broke the rest."""

import inspect
from itertools import islice
from unittest.mock import MagicMock

import mmengine.dist.utils
import pytest
from mmengine.dataset import BaseDataset, ConcatDataset, InfiniteSampler, RepeatDataset
from mmengine.hooks import Hook
from mmengine.registry import build_from_cfg
from mmengine.runner import IterBasedTrainLoop, Runner
from mmengine.runner.runner import _SlicedDataset

from mmadapt._resume.skip import advances_on_resume
from tests.batch.toys import epoch_recipe, iteration_recipe


class Stages(Hook):
    def __init__(self):
        self.seen = []

    def before_run(self, runner):
        self.seen.append('before_run')

    def after_load_checkpoint(self, runner, checkpoint):
        self.seen.append(('after_load_checkpoint', runner.iter))

    def before_train(self, runner):
        self.seen.append(('before_train', runner.iter))

    def before_train_epoch(self, runner):
        self.seen.append('before_train_epoch')


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    runner = Runner.from_cfg(iteration_recipe(work_dir=str(tmp_path_factory.mktemp('run'))))
    runner.train()
    return runner


def test_a_checkpoint_is_seen_before_train_and_the_progress_is_set_in_between(trained, tmp_path):
    checkpoint = f'{trained.work_dir}/iter_32.pth'
    cfg = iteration_recipe(work_dir=str(tmp_path), resume=True, load_from=checkpoint)
    runner, stages = Runner.from_cfg(cfg), Stages()
    runner.register_hook(stages)
    runner.train()
    assert stages.seen == [
        'before_run',
        ('after_load_checkpoint', 0),
        ('before_train', 32),
        'before_train_epoch',
    ]
    assert runner._resume


def test_the_private_attributes_that_are_rewritten(trained):
    loop, wrapper = trained.train_loop, trained.optim_wrapper
    assert loop._max_iters == wrapper._max_counts == wrapper._inner_count == 48
    assert wrapper._accumulative_counts == 1
    assert loop.dataloader_iterator._dataloader is loop.dataloader
    assert (loop.dynamic_milestones, loop.dynamic_intervals) == ([0], [16])
    assert trained._train_dataloader['batch_size'] == 4
    assert trained._randomness_cfg == dict(seed=3)
    assert trained.cfg._format_python_code is True


def test_the_logged_base_lr_is_a_group_that_the_optimizer_does_not_have(trained):
    wrapper = trained.optim_wrapper
    assert wrapper.param_groups[-1] is wrapper.base_param_settings
    assert len(wrapper.param_groups) == len(wrapper.optimizer.param_groups) + 1


def test_a_linear_warmup_of_one_step_never_ends(tmp_path):
    warmup = dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=1)
    runner = Runner.from_cfg(epoch_recipe(work_dir=str(tmp_path), param_scheduler=warmup))
    runner.train()
    assert runner.optim_wrapper.get_lr()['base_lr'] == [pytest.approx(0.003)]


def test_the_loops_keep_their_progress_in_private_attributes(trained):
    assert trained.train_loop._iter == trained.iter == 48
    assert iter(trained.train_loop.dataloader_iterator._iterator)


def test_a_scheduler_counts_the_steps_of_the_whole_run(trained):
    late = trained.param_schedulers[1]
    assert (late._global_step, late.last_step) == (48, 23)
    assert late._last_value == [group['lr'] for group in trained.optim_wrapper.param_groups]


def test_an_infinite_sampler_can_start_its_order_again():
    sampler = InfiniteSampler(range(5), seed=1)
    assert list(islice(sampler, 8)) == list(islice(sampler._indices_of_rank(), 8))


class Numbers(BaseDataset):
    def load_data_list(self):
        return [dict(number=number) for number in range(3)]


def test_the_wrappers_tell_where_a_sample_comes_from():
    numbers = Numbers()
    assert ConcatDataset([numbers, numbers])._get_ori_dataset_idx(4) == (1, 1)
    assert RepeatDataset(numbers, 2)._get_ori_dataset_idx(4) == 1
    assert _SlicedDataset(numbers, 2)._dataset is numbers


def test_the_launcher_looks_its_starter_up_when_it_runs():
    assert '_init_dist_pytorch' in mmengine.dist.utils.init_dist.__code__.co_names


def test_the_iteration_based_loop_passes_over_trained_batches(trained):
    assert advances_on_resume(IterBasedTrainLoop)
    loop = MagicMock(_iter=3, _max_iters=3, fast_forward_on_resume=False)
    inspect.unwrap(IterBasedTrainLoop.run)(loop)
    if hasattr(trained.train_loop.dataloader_iterator, 'skip_iter'):
        loop.dataloader_iterator.skip_iter.assert_called_once_with(3)
    else:
        assert loop.dataloader_iterator.__next__.call_count == 3
    assert trained.train_loop.dataloader_iterator._epoch == 0


def test_a_failed_build_leaves_its_names_in_its_frame():
    assert {'registry', 'args', 'obj_type', 'obj_cls'} <= set(build_from_cfg.__code__.co_varnames)
