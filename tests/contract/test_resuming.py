"""What resuming relies on in mmengine beyond its public names."""

import inspect
import re

from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop

from tests.recovery import toy


def test_the_private_names_exist(tmp_path):
    runner = toy.make_runner(tmp_path, toy.Toy(), load_from='a.pth', randomness=dict(seed=7))
    assert (runner._load_from, runner._seed, runner._randomness_cfg['seed']) == ('a.pth', 7, 7)
    loop = runner.train_loop
    assert runner._train_loop is loop
    loop._epoch = 2
    assert runner.epoch == 2
    for kind in (EpochBasedTrainLoop, IterBasedTrainLoop):
        assert callable(kind._decide_current_val_interval)


def test_the_iteration_loop_calls_train_just_before_it_loads_a_batch():
    source = inspect.getsource(inspect.unwrap(IterBasedTrainLoop.run))
    assert re.search(r'model\.train\(\)\s+data_batch = next\(', source)
