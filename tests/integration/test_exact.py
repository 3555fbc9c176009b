"""The same-result rule, against stock runs of upstream recipes. See four_ranks.py."""

import itertools
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook

from tests.batch.toys import Run, assert_same_run, with_hook
from tests.integration import four_ranks, recipes


@pytest.fixture(scope='module')
def runs(tmp_path_factory, digits):
    if torch.cuda.is_available():
        pytest.skip('the ranks are CPU processes')
    folder = tmp_path_factory.mktemp('exact')
    command = [sys.executable, '-m', four_ranks.__name__, folder, digits]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return {ranks: torch.load(folder / f'{ranks}.pt', weights_only=False) for ranks in (1, 2, 4)}


CASES = itertools.product(four_ranks.RECIPES, [1, 2])


@pytest.mark.parametrize(('name', 'ranks'), [c for c in CASES if c not in four_ranks.LEFT_OUT])
def test_exact_ends_where_four_real_ranks_do(runs, name, ranks):
    stock, exact = runs[4][name], runs[ranks][name]
    assert exact['lrs'] == stock['lrs'] and len(stock['lrs']) >= 3
    torch.testing.assert_close(exact['weights'], stock['weights'], rtol=0, atol=1e-5)


class OutOfMemory(Hook):
    """Simulated: the head's second call in each iteration fails, and so does its sixth."""

    def before_train(self, runner):
        device = weakref.proxy(self)  # A retry winds back all that the model holds.
        runner.model.bbox_head.register_forward_hook(lambda *_: device.fail())

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.calls = itertools.count(1)

    def fail(self):
        if next(self.calls) in (2, 6):
            raise torch.cuda.OutOfMemoryError('simulated')


def test_an_oom_in_either_pass_over_the_pieces_changes_nothing(digits, tmp_path):
    cfg = with_hook(four_ranks.fcos(digits), mode='exact', base_batch_size=8)
    calm = Run(cfg, tmp_path / 'calm')
    assert calm.record['plan']['shared_normalizers']
    cfg = calm.adapted_config
    cfg.custom_hooks.append(dict(type=f'{__name__}.OutOfMemory'))
    disturbed = Run(cfg, tmp_path / 'disturbed')
    assert 'recovered from 12' in disturbed.log
    assert_same_run(disturbed, calm)


def test_yolox_keeps_its_hooks_and_the_same_run_rule(digits, tmp_path):
    run = Run(with_hook(recipes.yolox(digits), mode='exact', base_batch_size=8), tmp_path / 'hook')
    assert run.trace.sizes == [8] * 6
    assert run.record['plan']['shared_normalizers']
    assert_same_run(run, Run(run.adapted_config, tmp_path / 'adapted'))


class NotesSizes(Hook):
    def before_train(self, runner):
        self.sizes, note = [], weakref.proxy(self)
        resize = runner.model.data_preprocessor.batch_augments[0]
        resize.register_forward_hook(lambda _, __, output: note.add(output[0].shape[-2:]))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.sizes.append(set())

    def add(self, size):
        if self.sizes:
            self.sizes[-1].add(size)


def test_yoloxs_devices_share_the_size_that_the_first_one_draws(digits, tmp_path):
    cfg = with_hook(recipes.yolox(digits), mode='exact', base_batch_size=8)
    cfg.model.data_preprocessor.batch_augments[0].update(random_size_range=(64, 192), interval=1)
    cfg.custom_hooks.append(dict(type=f'{__name__}.NotesSizes'))
    run = Run(cfg, tmp_path)
    (sizes,) = (hook.sizes for hook in run.runner.hooks if isinstance(hook, NotesSizes))
    assert [*map(len, sizes)] == [1] * 6 and len(set.union(*sizes)) > 2


def test_the_frame_cache_serves_the_pieces(digits, tmp_path):
    cfg = with_hook(four_ranks.tsn(digits), mode='exact', base_batch_size=8)
    cfg.train_dataloader.dataset.indices = 14  # The recipe's four devices pad this to 16.
    plain = Run(cfg, tmp_path / 'plain')
    cache = dict(type='mmadapt.FrameCacheHook', cache_dir=str(tmp_path), max_size='10MiB')
    cfg.custom_hooks.append(cache)
    cached = Run(cfg, tmp_path / 'cached')
    assert 'Frame cache, epoch 2: hit rate 87.5%' in cached.log
    assert_same_run(cached, plain)
