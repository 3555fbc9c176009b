"""Upstream models train in half of their step's memory, and end with the same bits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recovery.half_memory import MODELS


@pytest.fixture(scope='module')
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp('half')
    subprocess.run(
        [sys.executable, '-m', 'tests.recovery.half_memory', str(folder)],
        cwd=Path(__file__).parents[2],
        env=dict(os.environ, CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1'),
        check=True,
        timeout=900,
    )
    return json.loads((folder / 'results.json').read_text())


@pytest.mark.parametrize('model', MODELS)
def test_weights_and_buffers_are_those_of_a_run_with_no_limit(results, model):
    free, limited = results[model]
    assert free['is_finite']
    assert limited['lines']
    assert all(line.endswith('The result is not affected.') for line in limited['lines'])
    assert limited['state'] == free['state']
