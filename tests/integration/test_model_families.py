"""A fixed dozen of the model audit's families. docs/models.md has the method, and all families."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.ops

FAMILIES = {
    'mmdet/yolo': 'a summed loss',
    'mmpretrain/resnet': 'BatchNorm',
    'mmpretrain/deit': 'Mixup, stochastic depth and AdamW',
    'mmpretrain/mae': 'random masks',
    'mmpretrain/mocov2': 'a queue of gathered keys, and a momentum teacher',
    'mmdet/fcos': 'reduce_mean',
    'mmdet/dynamic_rcnn': 'thresholds that each device adapts',
    'mmdet/grid_rcnn': "a cap on each batch's boxes",
    'mmseg/segformer': 'SyncBatchNorm',
    'mmseg/stdc': 'OHEM beside SyncBatchNorm',
    'mmaction/recognition/tsn': 'video',
    'mmaction/skeleton/stgcn': 'graph convolutions',
}
# What a user might do without the hook, on families where that changes the result.
CONTROLS = [
    ('mmdet/fcos', 'accumulation'),
    ('mmpretrain/mocov2', 'accumulation'),
    ('mmdet/grid_rcnn', 'merging'),
    ('mmseg/stdc', 'merging'),
]


def audit(folder, *arguments):
    command = [sys.executable, '-m', 'tools.audit_models', '--out', folder, *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=1800)


@pytest.fixture(scope='module')
def results(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip('the ranks are CPU processes')
    folder = tmp_path_factory.mktemp('audit')
    controls = [
        f'{family}:{check}' for family, check in [*CONTROLS, ('mmpretrain/deit', 'accumulation')]
    ]
    done = audit(folder, *FAMILIES, *controls)
    assert 'Traceback' not in done.stdout + done.stderr, done.stdout + done.stderr
    return {name: json.loads((folder / name / 'result.json').read_text()) for name in FAMILIES}


@pytest.mark.parametrize('family', FAMILIES)
@pytest.mark.parametrize('check', ['exact', 'auto'])
def test_the_run_agrees_with_real_ranks(results, family, check):
    result = results[family][check]
    assert result['verdict'] == 'agrees', result
    assert result['error'] <= 1e-5


def test_auto_merges_pieces_where_that_is_harmless_and_not_under_a_cap(results):
    assert results['mmpretrain/resnet']['auto']['merged_steps'] == 2
    assert results['mmdet/grid_rcnn']['auto']['merged_steps'] == 0


@pytest.mark.parametrize('family', FAMILIES)
def test_recomputing_and_offloading_give_the_plain_steps_bits(results, family):
    result = results[family]['remedies']
    assert result['verdict'] == 'same bits', result
    assert result['recompute'] > 0 and result['offload'] > 0


@pytest.mark.parametrize('family', FAMILIES)
def test_full_scales_the_lr_unless_the_loss_is_a_sum(results, family):
    result = results[family]['full']
    assert result['verdict'] == ('sum' if family == 'mmdet/yolo' else 'sqrt(k)'), result


@pytest.mark.parametrize(('family', 'control'), CONTROLS)
def test_the_audit_tells_a_run_without_the_hook_from_the_ranks(results, family, control):
    result = results[family][control]
    assert result['verdict'] == 'differs' and result['error'] > 1e-3, result


def test_plain_accumulation_agrees_where_nothing_ties_the_devices(results):
    assert results['mmpretrain/deit']['accumulation']['verdict'] == 'agrees'
