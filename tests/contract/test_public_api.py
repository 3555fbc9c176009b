"""The released names, signatures and flags. A change here breaks users' programs."""

import inspect

import pytest
from mmengine.registry import HOOKS, PARAM_SCHEDULERS

import mmadapt
from mmadapt._cli import build_parser

STEPPING = 'begin=0, end=1000000000, last_step=-1, by_epoch=True, verbose=False'
SIGNATURES = {
    'AutoBatchSizeHook': (
        "(*, mode='full', memory_limit=None, memory_fraction=0.9, min_batch_size=1, "
        "max_batch_size=None, multiple_of=1, max_scale=8, lr_scaling='sqrt', base_batch_size=None, "
        "rules=None, num_workers='auto')"
    ),
    'FastPipelineHook': '()',
    'FaultToleranceHook': (
        "(*, max_time=None, on_nan='stop', max_bad_samples=0, worker_timeout='auto')"
    ),
    'OOMRecoveryHook': "(*, memory_limit=None, remedy='auto')",
    'StepPlanHook': (
        '(*, global_batch_size, piece_size, recipe_batch_size=None, remedies=(), loss_weight=1.0, '
        'loss_counts_ranks=False, shared_normalizers=False, per_device_state=True, lockstep=False)'
    ),
    'FrameCacheHook': "(*, cache_dir, max_size, format='raw', quality=None, match_decord=False)",
    'WarmupExponentialLR': (
        '(optimizer, *, step_size, gamma=0.97, warmup=5, start_factor=0.0, staircase=True, '
        f'{STEPPING})'
    ),
    'WarmupCosineLR': (
        f'(optimizer, *, T_max=None, warmup=5, start_factor=0.0, eta_min_ratio=0.0, {STEPPING})'
    ),
}
FLAGS = {
    'train': '--auto-adapt-batch-size --cfg-options --work-dir --resume --amp --auto-scale-lr '
    '--launcher --local-rank --local_rank --base-batch-size --memory-limit --no-validate '
    '--max-time',
    'test': '--cfg-options --work-dir --out --tta --launcher --local-rank --local_rank',
    'run': '',
    'probe': '--json --work-dir --cfg-options --auto-adapt-batch-size --base-batch-size '
    '--memory-limit --amp --auto-scale-lr --no-validate --launcher --local-rank --local_rank '
    '--verbose',
    'plot-lr': '--out --epoch-length --cfg-options',
    'cache fill': '--cfg-options',
    'cache info': '--json',
    'cache clear': '',
    'doctor': '',
}


def test_the_public_names():
    assert sorted(mmadapt.__all__) == sorted(SIGNATURES)


@pytest.mark.parametrize('name', SIGNATURES)
def test_signatures_and_registration(name):
    cls = getattr(mmadapt, name)
    parameters = inspect.signature(cls).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == SIGNATURES[name]
    registry = HOOKS if name.endswith('Hook') else PARAM_SCHEDULERS
    assert registry.get(name) is registry.get(f'mmadapt.{name}') is cls


@pytest.mark.parametrize('command', FLAGS)
def test_flags(command):
    parser = build_parser()
    for word in command.split():
        parser = parser._subparsers._group_actions[0].choices[word]
    assert set(parser._option_string_actions) == {'-h', '--help', *FLAGS[command].split()}
