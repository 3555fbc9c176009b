import json
import time

import pytest

from mmadapt._cli import main
from mmadapt._cli.quiet import within_lines
from tests.batch import toys


class SlowImages(toys.Images):
    def __getitem__(self, index):
        time.sleep(0.05)
        return super().__getitem__(index)


class SlowNet(toys.Net):
    def forward(self, *arguments, **named):
        time.sleep(0.4)
        return super().forward(*arguments, **named)


class SteadyNet(toys.Net):
    """Without the counter, which would keep auto from merging its batches."""

    def forward(self, *arguments, **named):
        self.calls = 0
        return super().forward(*arguments, **named)


def write_config(tmp_path, **overrides):
    cfg = toys.iteration_recipe(work_dir=str(tmp_path / 'run'), **overrides)
    toys.with_hook(cfg, mode=None, max_scale=2).dump(tmp_path / 'toy.py')
    return str(tmp_path / 'toy.py')


def test_json_is_alone_on_stdout_and_names_a_slow_loader(tmp_path, capsys):
    data = toys.loader(4, sampler='InfiniteSampler')
    data['dataset']['type'] = f'{__name__}.SlowImages'
    assert main(['probe', write_config(tmp_path, train_dataloader=data), '--json']) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result['batch_size'], result['bottleneck']) == (8, 'loader')
    assert result['loader_samples_per_second'] <= 20
    assert 'num_workers' in result['advice']
    record = json.loads((tmp_path / 'run/probe/auto_batch_size.json').read_text())
    assert set(result) - set(record) == {
        'adapted_config',
        'device_samples_per_second',
        'loader_samples_per_second',
        'estimated_seconds',
        'estimated_validation_seconds',
        'bottleneck',
        'advice',
    }


def test_it_names_a_slow_device_and_trains_nothing(tmp_path, capsys):
    data = toys.loader(4, sampler='InfiniteSampler', num_workers=1)
    config = write_config(tmp_path, model=dict(type=f'{__name__}.SlowNet'), train_dataloader=data)
    assert main(['probe', config, '--work-dir', str(tmp_path / 'out')]) == 0
    assert 'The bottleneck is the device' in capsys.readouterr().out
    assert (tmp_path / 'out/adapted_config.py').exists()
    assert not list(tmp_path.rglob('*.pth'))


def test_it_shows_the_recipe_the_plans_and_the_time(tmp_path, capsys):
    flags = ['--auto-adapt-batch-size', 'auto', '--base-batch-size', '16', '--memory-limit', '1 TB']
    config = write_config(tmp_path, model=dict(type=f'{__name__}.SteadyNet'))
    assert main(['probe', config, *flags]) == 0
    summary, progress = capsys.readouterr()
    assert len((progress + summary).splitlines()) <= 40 and 'measuring..' in progress
    assert 'Warning: memory_limit is 931' in summary and ' - mmengine - ' not in summary
    for words in (
        '4 x 4 = 16, according to base_batch_size',
        'samples/s',
        '2 x 8',
        'will take about 0:00:',
    ):
        assert words in summary
    assert 'memory_limit=1000000000000' in (tmp_path / 'run/probe/adapted_config.py').read_text()


def test_verbose_adds_the_log_and_a_config_with_no_mode_is_told_of_the_others(tmp_path, capsys):
    toys.iteration_recipe(work_dir=str(tmp_path)).dump(tmp_path / 'toy.py')
    assert main(['probe', str(tmp_path / 'toy.py'), '--verbose']) == 0
    output = capsys.readouterr().out
    assert 'Hooks will be executed' in output and "No mode is set, so mode='full'" in output
    assert main(['probe', str(tmp_path / 'toy.py'), '--auto-adapt-batch-size', 'Full']) == 0
    assert 'No mode is set' not in capsys.readouterr().out


def test_a_terminal_shows_the_latest_message_on_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr('sys.stderr.isatty', lambda: True)
    monkeypatch.setenv('COLUMNS', '50')
    assert main(['probe', write_config(tmp_path)]) == 0
    progress = capsys.readouterr().err
    shown = progress.rstrip('\n').replace('\x1b[K', '').split('\r')
    assert progress.count('\n') == 1 and max(map(len, shown)) == 49
    assert any(line.startswith('Measuring: ') and 'fits' in line for line in shown)


def test_a_probe_that_fails_still_shows_its_warnings(tmp_path, capsys):
    cfg = toys.iteration_recipe(work_dir=str(tmp_path))
    toys.with_hook(cfg, memory_limit='1 TB', memory_fraction=0.0001).dump(tmp_path / 'toy.py')
    assert main(['probe', str(tmp_path / 'toy.py')]) == 1
    errors = capsys.readouterr().err
    assert 0 < errors.index('\nWarning: memory_limit is 931') < errors.index('\nmmadapt: error: ')


def test_a_long_answer_loses_the_ends_of_its_longest_sections():
    lines = within_lines([['a'], [*'bcdefgh'], ['i', 'j']], 6)
    assert lines == ['a', 'b', 'c', '  ... and 5 more lines, which --verbose shows', 'i', 'j']


def test_the_hooks_flags_need_the_hook(tmp_path, capsys):
    assert main(['train', write_config(tmp_path), '--memory-limit', '8GiB']) == 1
    assert '--auto-adapt-batch-size Auto' in capsys.readouterr().err


def test_it_takes_the_flags_of_train_that_change_the_run(tmp_path):
    config = write_config(tmp_path, auto_scale_lr=dict(base_batch_size=16))
    flags = ['--auto-adapt-batch-size', 'auto', '--auto-scale-lr', '--no-validate']
    assert main(['probe', config, *flags, '--launcher', 'none']) == 0
    record = json.loads((tmp_path / 'run/probe/auto_batch_size.json').read_text())
    assert record['plan']['global_batch_size'] == 16 and record['validation'] is None


@pytest.mark.gpu
@pytest.mark.usefixtures('without_values')
def test_with_amp_it_measures_the_smaller_activations(tmp_path):
    def peak(*flags):
        data = toys.loader(4, sampler='InfiniteSampler')
        data['dataset']['side'] = 128
        model = dict(type=f'{toys.HERE}.Net', width=64, depth=8)
        config = write_config(tmp_path, model=model, train_dataloader=data)
        assert main(['probe', config, *flags]) == 0
        record = json.loads((tmp_path / 'run/probe/auto_batch_size.json').read_text())
        return record['trials'][-1]['peak_bytes']

    assert peak('--amp') < 0.8 * peak()
