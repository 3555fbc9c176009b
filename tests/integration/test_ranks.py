"""AutoBatchSizeHook on two real gloo ranks, with simulated memory. See two_ranks.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mmadapt import AutoBatchSizeHook
from tests.batch.test_scripted import loader_of, script
from tests.batch.toys import Run, iteration_recipe, with_hook

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='the ranks are CPU processes')


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp('ranks')


@pytest.fixture(scope='module')
def one_rank(folder):
    runs = {}
    for name, size in (('even', 16), ('odd', 15)):
        runs[name] = Run(with_hook(iteration_recipe(), max_batch_size=size), folder / f'one_{name}')
        first = runs[name].trace.saves[0]
        shutil.copy(runs[name].folder / f'iter_{first}.pth', folder / f'{name}.pth')
    return runs


@pytest.fixture(scope='module')
def ranks(folder, digits, one_rank):
    launcher = [sys.executable, '-m', 'torch.distributed.run', '--nproc_per_node=2']
    rendezvous = ['--rdzv_backend=c10d', '--rdzv_endpoint=127.0.0.1:0', '--local_addr=127.0.0.1']
    command = [*launcher, *rendezvous, '-m', 'tests.integration.two_ranks', folder, digits]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [torch.load(folder / f'rank{rank}.pt') for rank in (0, 1)]


def assert_same(first, second):
    assert (first['sizes'], first['lrs']) == (second['sizes'], second['lrs'])
    torch.testing.assert_close(first['parameters'], second['parameters'], rtol=0, atol=0)


def test_the_tightest_rank_decides_and_the_weights_stay_equal(ranks, folder):
    assert ranks[0]['unequal']['sizes'] == [6] * 4
    assert_same(ranks[0]['unequal'], ranks[1]['unequal'])
    record = json.loads((folder / 'unequal/auto_batch_size.json').read_text())
    assert (record['memory_limit_bytes'], record['world_size']) == (80 * 2**20, 2)


@pytest.mark.parametrize(
    ('hook', 'adapted'), [('unequal', 'adapted'), ('static', 'static_adapted')]
)
def test_the_run_equals_that_of_its_adapted_config(ranks, hook, adapted):
    for rank in ranks:
        assert_same(rank[hook], rank[adapted])


@pytest.mark.parametrize('where', ['forward', 'backward'])
def test_one_rank_running_out_of_memory_in_a_trial_hangs_nobody(ranks, where):
    assert ranks[0][where]['sizes'] == [4] * 6
    assert_same(ranks[0][where], ranks[1][where])


def test_a_bug_on_one_rank_stops_both(ranks):
    assert ranks[0]['bug'] == "KeyError('a bug')"
    assert "rank 0 failed with KeyError('a bug')" in ranks[1]['bug']


def test_resuming_on_more_ranks_keeps_the_global_batch(ranks, one_rank):
    assert ranks[0]['even']['sizes'] == [8] * 8
    assert ranks[0]['even']['lrs'] == one_rank['even'].trace.lrs[4:]


def test_a_global_batch_that_does_not_divide_stops_with_the_reason(ranks):
    for rank in ranks:
        assert 'global batch of 15' in rank['odd_error']


def test_a_script_trains_and_resumes_on_two_ranks_as_on_one(ranks, tmp_path):
    hook = AutoBatchSizeHook(mode='exact', base_batch_size=16)
    alone = list(script(tmp_path, hook, loader=loader_of('object')).train().parameters())
    for rank in ranks:
        torch.testing.assert_close(rank['script'], alone, rtol=0, atol=1e-5)
        torch.testing.assert_close(rank['resumed_script'], rank['script'], rtol=0, atol=0)
