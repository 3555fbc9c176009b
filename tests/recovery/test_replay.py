"""A rank recovers by itself, bit for bit, though its model talks to the other within the step."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recovery.replay_ranks import CASES


@pytest.fixture(scope='module')
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp('replay')
    subprocess.run(
        [sys.executable, '-m', 'tests.recovery.replay_ranks', str(folder)],
        cwd=Path(__file__).parents[2],
        env=dict(os.environ, CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1'),
        check=True,
    )
    return [json.loads((folder / f'{rank}.json').read_text()) for rank in range(2)]


@pytest.mark.parametrize('case', CASES)
def test_each_rank_ends_as_in_an_undisturbed_run(ranks, case):
    for results in ranks:
        reference, *runs = results[case]
        assert reference['is_finite']
        assert {run['state'] for run in runs} == {reference['state']}
        assert any(run['raised'] for run in runs)
    raised = {kind for results in ranks for run in results[case][1:] for kind in run['raised']}
    assert raised == {'forward', 'backward', 'under a remedy'}


def test_an_unknown_collective_stops_the_probe_on_all_ranks_and_reaches_none(ranks):
    for results in ranks:
        error, later_sum = results['probe']
        assert 'ProcessGroup.allreduce, which AutoBatchSizeHook cannot emulate' in error
        assert later_sum == 11
