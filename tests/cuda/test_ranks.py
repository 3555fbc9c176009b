"""Two ranks with a card each, and torch's own SyncBatchNorm. See two_ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.batch.toys import Run
from tests.cuda import examples, two_ranks
from tests.softgpu import card
from tests.stack import needs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.ops,
    needs(*examples.EXAMPLES, 'mlxtend'),
    pytest.mark.skipif(not card.IS_SOFTWARE and torch.cuda.device_count() < 2, reason='one card'),
]
TOLERANCE = 0 if card.IS_SOFTWARE else 1e-2


@pytest.fixture(scope='module')
def ranks(tmp_path_factory, demo_root):
    folder = tmp_path_factory.mktemp('ranks')
    launcher = [sys.executable, '-m', 'torch.distributed.run', '--nproc_per_node=2']
    rendezvous = ['--rdzv_backend=c10d', '--rdzv_endpoint=127.0.0.1:0', '--local_addr=127.0.0.1']
    paths = filter(None, [os.environ.get('PYTHONPATH'), str(Path(__file__).parents[2])])
    done = subprocess.run(
        [*launcher, *rendezvous, '-m', two_ranks.__name__, folder],
        cwd=demo_root,
        env=dict(os.environ, PYTHONPATH=os.pathsep.join(paths), **card.other_cards(2, folder)),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return [torch.load(folder / f'rank{rank}.pt') for rank in (0, 1)]


def assert_same_weights(*runs):
    for run in runs[1:]:
        torch.testing.assert_close(run['weights'], runs[0]['weights'], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(('toolbox', 'mode', 'precision'), two_ranks.MODE_CASES)
def test_a_mode_keeps_the_ranks_together_and_resumes(ranks, toolbox, mode, precision):
    assert_same_weights(*ranks[0][mode], *ranks[1][mode])


@pytest.mark.parametrize(('toolbox', 'precision'), two_ranks.SQUEEZED)
def test_a_neighbour_on_one_ranks_card_changes_no_weight(ranks, toolbox, precision):
    plain, squeezed = ranks[0][toolbox]
    assert (
        'Steps that recomputed or offloaded activations: 1. The result is not affected.'
        in squeezed['lines']
    )
    assert_same_weights(plain, squeezed, *ranks[1][toolbox])


@pytest.mark.usefixtures('in_data_folder')
def test_exact_on_one_card_has_the_weights_of_two_cards_with_sync_batch_norm(ranks, tmp_path):
    run = Run(examples.with_mode('mmseg', 'exact', 'float32'), tmp_path)
    assert run.record['plan']['lockstep']
    ours, theirs = examples.weights_of(run).values(), ranks[0]['stock']['weights'].values()
    torch.testing.assert_close([*ours], [*theirs], rtol=0, atol=max(TOLERANCE, 1e-5))
