"""What earlier releases stored still opens. The fixtures are frozen: never write them again.

Those in tests/*/fixtures are of the first release, commit 8c495af. Those in tests/fixtures/b53afea
were written by that commit on the classic stack: toy.py and write.py were copied to the same place
in a ``git archive`` of it, where ``python -m tests.fixtures.b53afea.write`` ran. Each run's folder
has its config.py, a checkpoint, the files that mmadapt wrote, and in witness.json what the
uninterrupted run did. Nothing was edited afterwards.
"""

import json
import runpy
import uuid
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.runner import Runner

from mmadapt._core.errors import AdaptError
from tests.batch import toys
from tests.recovery import toy

TESTS = Path(__file__).parent
LOOPS = {
    'epochs': dict(),
    'iterations': dict(train_cfg=dict(by_epoch=False, max_iters=12)),
}


@pytest.mark.parametrize('loop', LOOPS)
def test_a_checkpoint_written_at_an_oom_resumes_at_the_batch_that_failed(tmp_path, loop):
    def train(**options):
        sampler = 'DefaultSampler' if loop == 'epochs' else 'InfiniteSampler'
        loader = toy.loader(sampler=sampler)
        return toy.train(tmp_path, toy.Toy(), train_dataloader=loader, **LOOPS[loop], **options)

    whole = train()
    checkpoint = TESTS / f'recovery/fixtures/{loop}_oom_iter_4.pth'
    resumed = train(resume=True, load_from=str(checkpoint))
    assert [step['lr'] for step in resumed.trace.steps] == [
        step['lr'] for step in whole.trace.steps[4:]
    ]
    # The fixture's weights come from one version of torch, and sums differ between versions.
    assert toy.largest_difference(resumed, whole) < 1e-6


def test_the_state_of_the_schedulers_loads(tmp_path):
    schedulers = [
        dict(type='mmadapt.WarmupCosineLR', warmup=24, by_epoch=False),
        dict(type='mmadapt.WarmupExponentialLR', warmup=0, step_size=10, gamma=0.5, by_epoch=False),
    ]
    cfg = toys.iteration_recipe(custom_hooks=[], param_scheduler=schedulers)
    whole = toys.Run(cfg, tmp_path / 'whole')
    checkpoint = torch.load(whole.folder / 'iter_16.pth', weights_only=False)
    stored = (TESTS / 'schedulers/fixtures/scheduler_state_v1.json').read_text()
    torch.save({**checkpoint, 'param_schedulers': json.loads(stored)}, tmp_path / 'old.pth')
    resumed = toys.Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(tmp_path / 'old.pth'))
    assert resumed.trace.lrs == whole.trace.lrs[16:]


@pytest.mark.parametrize('config', ['original', 'adapted', 'adapted with the hook'])
@pytest.mark.parametrize('loop', LOOPS)
def test_a_rescaled_run_resumes_from_either_of_its_configs(tmp_path, loop, config):
    original = toys.epoch_recipe() if loop == 'epochs' else toys.iteration_recipe()
    original = toys.with_hook(original, max_scale=4)
    adapted = Config.fromfile(TESTS / f'batch/fixtures/adapted_config_v1_{loop}.py')
    cfg = {'original': original, 'adapted': adapted}.get(config) or toys.with_hook(adapted)
    whole = toys.Run(original, tmp_path / 'whole')
    checkpoint = TESTS / f'batch/fixtures/record_v1_{loop}.pth'
    resumed = toys.Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(checkpoint))
    assert resumed.trace.sizes == whole.trace.sizes[4:]
    assert resumed.trace.lrs == whole.trace.lrs[4:]
    # Each version of torch draws its own dropout, so the reference resumes the same file: with no
    # hook, from the config that was adapted for it.
    expected = toys.Run(adapted, tmp_path / 'plain', resume=True, load_from=str(checkpoint))
    torch.testing.assert_close(resumed.weights(), expected.weights(), rtol=0, atol=0)
    assert 'Edited' not in resumed.log


def resume_first_release(cfg, tmp_path, checkpoint='batch/fixtures/record_v1_iterations.pth'):
    return toys.Run(cfg, tmp_path / 'resumed', resume=True, load_from=str(TESTS / checkpoint))


def test_an_unmarked_adapted_config_takes_edits_in_its_own_units(tmp_path):
    cfg = Config.fromfile(TESTS / 'batch/fixtures/adapted_config_v1_iterations.py')
    cfg.train_cfg.max_iters = 16
    resumed = resume_first_release(toys.with_hook(cfg), tmp_path)
    assert resumed.trace.sizes == [16] * 12
    assert resumed.trace.lrs == toys.Run(cfg, tmp_path / 'whole').trace.lrs[4:]
    assert resumed.record['version'] == 1


def test_a_config_that_is_half_adapted_is_refused(tmp_path):
    cfg = toys.with_hook(toys.iteration_recipe())
    cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr = 16, 0.06
    with pytest.raises(AdaptError, match='has batch size 16, and had 4'):
        resume_first_release(cfg, tmp_path)


def test_a_stock_run_of_an_unmarked_adapted_config_resumes_from_the_original(tmp_path):
    adapted = Config.fromfile(TESTS / 'batch/fixtures/adapted_config_v1_iterations.py')
    whole = toys.Run(adapted, tmp_path / 'whole')
    cfg = toys.with_hook(toys.iteration_recipe())
    resumed = resume_first_release(cfg, tmp_path, whole.folder / 'iter_4.pth')
    assert (resumed.trace.sizes, resumed.trace.lrs) == ([16] * 8, whole.trace.lrs[4:])
    cfg.train_cfg.max_iters = 64
    with pytest.raises(AdaptError, match='not clear which size that schedule'):
        resume_first_release(cfg, tmp_path, whole.folder / 'iter_4.pth')


@pytest.mark.parametrize(('name', 'validations'), [('window', 3), ('validation', 4)])
def test_an_oom_checkpoint_of_the_first_release_keeps_its_ema_and_validation(
    tmp_path, name, validations
):
    """Both stopped with no seed in the config: at iteration 6, and in the first validation."""

    def train(**options):
        return toy.train(
            tmp_path,
            toy.Toy(),
            hooks=[dict(type='EMAHook', momentum=0.1), trace := toys.Trace()],
            train_dataloader=toy.loader(28),
            optim_wrapper=toy.wrapper(accumulative_counts=2),
            **toy.evaluation('val'),
            **options,
        ), trace.validations

    checkpoint = next((TESTS / f'recovery/fixtures/v1_{name}').glob('oom_iter_*.pth'))
    whole, expected = train(randomness=dict(seed=torch.load(checkpoint)['meta']['seed']))
    resumed, found = train(randomness=dict(seed=None), resume=True, load_from=str(checkpoint))
    assert toy.largest_difference(resumed, whole) < 1e-6
    assert [metrics['toy/error'] for _, metrics in found] == pytest.approx(
        [metrics['toy/error'] for _, metrics in expected[-validations:]], abs=1e-5
    )


STORED = TESTS / 'fixtures/b53afea'
# The iterations that each checkpoint has trained.
DONE = {
    'full': 3,  # by epoch, with the LR scaled linearly
    'safe': 8,  # by iteration, inside an accumulation window
    'auto': 4,  # by iteration, with limits on memory
    'exact': 4,  # inside an epoch, in four pieces
    'plan': 4,  # StepPlanHook alone, with a remedy
    'oom': 9,  # OOMRecoveryHook gave up, inside an epoch and an accumulation window
    'command': 4,  # mmadapt train, with HOOK_OPTIONS and OVERRIDES
    'schedulers': 4,  # both schedulers, and no hook of mmadapt
}
ADAPTED = ['full', 'safe', 'auto', 'exact', 'command']
HOOK_OPTIONS = ['--auto-adapt-batch-size=Exact', '--base-batch-size=12', '--memory-limit=1TiB']
OVERRIDES = [
    '--no-validate',
    '--cfg-options',
    'optim_wrapper.optimizer.lr=0.02',
    'train_cfg.max_epochs=4',
]
MEASURED = ('memory_limit_bytes', 'ceiling_bytes', 'trials', 'plans', 'validation')


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs ``mmadapt train`` into tmp_path, and returns its exit status."""
    monkeypatch.setenv('LOCAL_RANK', '0')
    monkeypatch.delenv('MMADAPT_TRACEBACK', raising=False)
    monkeypatch.syspath_prepend(TESTS.parent)  # The command adds to sys.path; this undoes it.

    def train(config, *options):
        argv = ['mmadapt', 'train', config, '--work-dir', tmp_path, *options]
        monkeypatch.setattr('sys.argv', list(map(str, argv)))
        with pytest.raises(SystemExit) as stop:
            runpy.run_module('mmadapt', run_name='__main__')
        return stop.value.code

    return train


def checkpoint_of(name):
    (checkpoint,) = (STORED / name).glob('*.pth')
    return str(checkpoint)


def read(folder, name):
    return json.loads((folder / f'{name}.json').read_text())


def decision_of(name, *without):
    stored = read(STORED / name, 'auto_batch_size')
    return {key: value for key, value in stored.items() if key not in without}


def assert_goes_as_stored(folder, name, done):
    """After ``done`` iterations, the run in ``folder`` did what b53afea's uninterrupted one did."""
    found, stored = read(folder, 'witness'), read(STORED / name, 'witness')
    assert found['pieces'] == stored['pieces'][done:]
    # The stored floats come from one CPU and version of torch, and others round differently.
    assert found['lrs'] == pytest.approx(stored['lrs'][done:], rel=1e-12, abs=0)
    assert found['weights'] == pytest.approx(stored['weights'], abs=2e-6)
    # A checkpoint is saved before the validation that is due with it. mmengine's own do not say so.
    first = done + 1 if name == 'schedulers' else done
    validations = [each for each in stored['validations'] if each[0] >= first]
    assert found['validations'] == [pytest.approx(each, abs=1e-5) for each in validations]


def assert_holds(found, stored):
    """A later release may add keys."""
    for key, value in stored.items():
        if isinstance(value, dict):
            assert_holds(found[key], value)
        else:
            assert found[key] == value, key


def assert_resumed_whole(folder, name):
    assert_goes_as_stored(folder, name, DONE[name])
    assert 'Edited' not in next(folder.glob('*/*.log')).read_text()


@pytest.mark.parametrize('name', DONE)
def test_an_uninterrupted_run_goes_as_it_did_in_b53afea(command, tmp_path, name):
    """So a resumed run that ends at the stored weights also ends at those of the present code."""
    options = [*HOOK_OPTIONS, *OVERRIDES] if name == 'command' else []
    assert command(STORED / name / 'config.py', *options) == 0
    assert_goes_as_stored(tmp_path, name, 0)
    if name in ADAPTED:
        assert_holds(read(tmp_path, 'auto_batch_size'), decision_of(name, *MEASURED, 'version'))


@pytest.mark.parametrize('name', ADAPTED)
def test_an_adapted_config_of_b53afea_repeats_its_run(command, tmp_path, name):
    assert command(STORED / name / 'adapted_config.py') == 0
    assert_goes_as_stored(tmp_path, name, 0)


@pytest.mark.parametrize(
    ('name', 'config'),
    [*((name, 'config.py') for name in DONE), *((name, 'adapted_config.py') for name in ADAPTED)],
)
def test_the_command_resumes_a_run_of_b53afea(command, tmp_path, name, config):
    options = OVERRIDES if (name, config) == ('command', 'config.py') else []
    assert command(STORED / name / config, '--resume', checkpoint_of(name), *options) == 0
    assert_resumed_whole(tmp_path, name)
    if name in ADAPTED:
        # From the original config, auto and exact measure the device again.
        probes = config == 'config.py' and name not in ('full', 'safe')
        stored = decision_of(name, *(MEASURED if probes else ()))
        assert_holds(read(tmp_path, 'auto_batch_size'), stored)
        last = torch.load((tmp_path / 'last_checkpoint').read_text(), weights_only=False)
        assert_holds(last['meta']['mmadapt'], stored)


@pytest.mark.parametrize(
    ('name', 'config'),
    [
        *((name, 'config.py') for name in ('full', 'safe', 'auto', 'exact', 'plan', 'oom')),
        *((name, 'adapted_config.py') for name in ('auto', 'exact', 'command')),
    ],
)
def test_a_plain_runner_resumes_a_run_of_b53afea(tmp_path, name, config):
    """As a toolbox's own train.py does, for each config that has a hook of mmadapt."""
    cfg = Config.fromfile(STORED / name / config)
    cfg.update(work_dir=str(tmp_path), experiment_name=uuid.uuid4().hex)
    cfg.update(resume=True, load_from=checkpoint_of(name))
    Runner.from_cfg(cfg).train()
    assert_resumed_whole(tmp_path, name)


@pytest.mark.parametrize(
    ('name', 'config', 'edit', 'reason'),
    [
        ('full', 'config.py', 'train_dataloader.batch_size=2', 'batch size 2, and had 4'),
        ('full', 'adapted_config.py', 'train_dataloader.batch_size=8', 'batch size 8, and had 16'),
        ('full', 'config.py', 'optim_wrapper.optimizer.lr=0.12', 'would be rescaled again'),
        ('safe', 'config.py', 'train_dataloader.batch_size=2', 'batch size 2, and had 8'),
        ('safe', 'adapted_config.py', 'train_dataloader.batch_size=8', 'batch size 8, and had 4'),
        ('auto', 'adapted_config.py', 'custom_hooks.2.global_batch_size=32', 'global batch'),
        ('exact', 'adapted_config.py', 'custom_hooks.2.global_batch_size=8', 'global batch'),
        ('plan', 'config.py', 'custom_hooks.0.global_batch_size=8', 'global batch'),
        ('oom', 'config.py', 'optim_wrapper.optimizer.type=RMSprop', 'the state of SGD'),
        ('command', 'config.py', 'train_cfg.max_epochs=4', 'had --cfg-options optim_wrapper'),
    ],
)
def test_an_edit_that_b53afea_refused_is_still_refused(command, capsys, name, config, edit, reason):
    options = ['--resume', checkpoint_of(name), '--cfg-options', edit]
    assert command(STORED / name / config, *options) == 1
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize('name', ['auto', 'exact'])
def test_other_options_leave_the_global_batch_of_b53afea(command, tmp_path, name):
    options = ['--resume', checkpoint_of(name), '--base-batch-size', 32]
    assert command(STORED / name / 'config.py', *options) == 0
    assert_goes_as_stored(tmp_path, name, DONE[name])
