import pytest
from mmengine.hooks import Hook, ParamSchedulerHook
from PIL import Image

from mmadapt._cli import main

from .harness import COSINE, config


@pytest.fixture
def plot(tmp_path, capsys):
    def run(cfg, *flags, out='plots/lr.png'):
        if not isinstance(cfg, str):
            cfg.dump(str(tmp_path / 'config.py'))
            cfg = str(tmp_path / 'config.py')
        status = main(['plot-lr', cfg, '--out', str(tmp_path / out), *flags])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture
def cfg(tmp_path):
    return config(tmp_path, dict(type=COSINE, warmup=4), model=dict(type='NeverBuilt'))


def test_counts_the_data_and_builds_no_model(plot, cfg, tmp_path):
    status, text = plot(cfg)
    assert status == 0
    assert 'lr: first 0, highest 0.1, last 0.01464, over 40 iterations' in text
    colours = Image.open(tmp_path / 'plots/lr.png').convert('RGB').getcolors(1 << 16)
    assert (31, 119, 180) in [colour for count, colour in colours if count > 100]


def test_an_upstream_config_with_a_toolbox_scheduler_needs_no_data(plot, tmp_path):
    status, text = plot(
        'mmdet::yolox/yolox_s_8xb8-300e_coco.py', '--epoch-length', '10', out='lr.SVG'
    )
    assert status == 0
    assert 'first 4e-06, highest 0.01, last 0.0005075, over 3,000 iterations' in text
    assert '<svg' in (tmp_path / 'lr.SVG').read_text()


def test_an_iteration_based_config_needs_neither_data_nor_epoch_length(plot, cfg):
    cfg.train_dataloader.dataset.type = 'NeverBuilt'
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=50)
    cfg.custom_hooks = [dict(type='mmadapt.AutoBatchSizeHook')]
    status, text = plot(cfg, '--cfg-options', 'param_scheduler.by_epoch=False')
    assert status == 0
    assert 'over 50 iterations' in text
    assert 'adapted_config.py' in text


@pytest.mark.parametrize(
    ('option', 'out', 'message'),
    [
        ('train_dataloader.dataset.type=Missing', 'lr.png', 'Give --epoch-length'),
        ('param_scheduler.warmup=8', 'lr.png', 'warmup=8 must be shorter'),
        ('param_scheduler.type=LinearLR', 'lr.png', "argument 'warmup'"),
        ('param_scheduler.type=Missing', 'lr.png', 'Missing is not in'),
        ('train_cfg=None', 'lr.png', 'does not train'),
        ('optim_wrapper=None', 'lr.png', 'no optimizer'),
        ('seed=0', 'lr.txt', 'not a picture'),
    ],
)
def test_a_mistake_gets_one_line(plot, cfg, tmp_path, option, out, message):
    status, text = plot(cfg, '--cfg-options', option, out=out)
    assert status == 1
    assert message in text
    assert len(text.splitlines()) == 1
    assert not (tmp_path / out).exists()


class SetsTheLr(ParamSchedulerHook):
    """Takes the schedulers' place, as mmyolo's hooks do."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group in runner.optim_wrapper.optimizer.param_groups:
            group['lr'] = (runner.iter + 1) / len(runner.train_dataloader)


class HalvesLate(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == runner.max_epochs - 1:
            runner.optim_wrapper.param_groups[0]['lr'] /= 2


class FollowsTheLoss(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.optim_wrapper.param_groups[0]['lr'] = outputs['loss']


def test_a_hook_in_the_place_of_the_schedulers_is_drawn(plot, cfg):
    cfg.default_hooks = dict(param_scheduler=dict(type=f'{__name__}.SetsTheLr'))
    _, text = plot(cfg)
    assert 'first 0.2, highest 8, last 8, over 40 iterations' in text
    assert 'Drawn with SetsTheLr' in text


def test_a_hook_beside_the_schedulers_is_drawn(plot, cfg):
    cfg.param_scheduler = dict(type='MultiStepLR', milestones=[2], gamma=0.1)
    cfg.custom_hooks = [dict(type=f'{__name__}.HalvesLate'), dict(type='EMAHook')]
    assert 'first 0.1, highest 0.1, last 0.005,' in plot(cfg)[1]


@pytest.mark.parametrize('hook', [f'{__name__}.FollowsTheLoss', 'NotInstalledHook'])
def test_a_hook_that_cannot_be_drawn_is_named_and_the_picture_says_so(plot, cfg, tmp_path, hook):
    cfg.custom_hooks = [dict(type=hook)]
    status, text = plot(cfg, out='lr.svg')
    assert status == 0
    assert f'may differ from the drawn one: {hook.rpartition(".")[2]} may set the LR' in text
    assert 'without the hooks' in (tmp_path / 'lr.svg').read_text()


def test_schedulers_that_no_hook_steps_stand_still(plot, cfg):
    cfg.default_hooks = dict(param_scheduler=None)
    _, text = plot(cfg)
    assert 'first 0, highest 0, last 0,' in text
    assert 'never step' in text
