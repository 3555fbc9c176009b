"""Two gloo ranks finish together or stop together. A rank that hangs has no exit code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp('ranks')
    subprocess.run(
        [sys.executable, '-m', 'tests.recovery.two_ranks', str(folder)],
        cwd=Path(__file__).parents[2],
        env=dict(os.environ, CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1'),
        check=True,
    )
    return folder


def ending(root, scenario, exit_codes):
    outputs = [(root / scenario / f'{rank}.out').read_text() for rank in range(2)]
    endings = json.loads((root / 'endings.json').read_text())
    assert endings[scenario]['exit_codes'] == exit_codes, '\n'.join(outputs)
    return outputs


def results(root, scenario):
    ending(root, scenario, [0, 0])
    return [json.loads((root / scenario / f'{rank}.json').read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ('scenario', 'reference', 'phases'),
    [
        ('forward then backward', 'undisturbed', {'forward', 'backward'}),
        ('both ranks', 'undisturbed', {'forward', 'backward'}),
        ('broadcast buffers', 'undisturbed', {'forward', 'backward'}),
        ('unused parameters', 'undisturbed', {'forward', 'backward'}),
        ('bucket views', 'undisturbed', {'forward', 'backward'}),
        ('accumulation', 'undisturbed accumulation', {'backward'}),
        ('auto splits', 'undisturbed', {'forward', 'backward'}),
        ('resumed', 'undisturbed', set()),
    ],
)
def test_a_rank_recovers_alone_and_the_ranks_stay_equal(root, scenario, reference, phases):
    first, second = results(root, scenario)
    assert set(second['failed_in']) == phases
    assert first['weights'] == second['weights']
    assert first['weights'] == pytest.approx(results(root, reference)[0]['weights'], abs=1e-5)


def test_a_split_on_another_rank_is_logged(root):
    output = ending(root, 'forward then backward', [0, 0])[1]
    assert 'on rank 1: going on in micro-batches of 4' in output


@pytest.mark.parametrize(
    ('scenario', 'reason'),
    [
        ('lone sample', 'on rank 1, and one sample alone does not fit. The sample is images/'),
        ('lone samples on both', 'one sample alone does not fit'),
        ('failed rank lingers', 'on rank 0, and one sample alone does not fit'),
        ('collective first', 'the model talks to the other ranks'),
        ('collective last', 'the model talks to the other ranks'),
        ('unused parameters in backward', 'failed backward pass with find_unused_parameters'),
        (
            'no remedy fits',
            'recomputing and offloading are not enough, and one rank cannot split its batch alone',
        ),
        ('another collective', 'did not make the calls to the other ranks'),
        ('future', 'the future of a collective'),
    ],
)
def test_otherwise_every_rank_stops_with_the_reason(root, scenario, reason):
    for output in ending(root, scenario, [1, 1]):
        assert 'Out of memory at iteration 5' in output
        assert reason in output
    assert (root / scenario / 'oom_iter_4.pth').exists()
