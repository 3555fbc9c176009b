import pytest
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
