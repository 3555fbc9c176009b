import mmengine
import pytest
import torch
from mmengine.config import Config

from mmadapt._cli import main
from tests.batch import toys
from tests.cli import toy


class Ramp(toys.Images):
    def __getitem__(self, index):
        return dict(inputs=torch.full((3, 4, 4), index / 10), labels=0)


class Net(toys.Net):
    """Runs out of memory, in simulation, on more than ``room`` samples."""

    def __init__(self, room=100):
        super().__init__()
        self.room = room

    def forward(self, inputs, labels, mode='tensor'):
        if len(inputs) > self.room:
            raise torch.cuda.OutOfMemoryError('CUDA out of memory (simulated)')
        return [dict(score=float(row[0])) for row in self.head(self.body(inputs))]


@pytest.fixture
def expected(project):
    """Writes net.py and net.pth, and gives the checkpoint's scores."""
    loader = toys.loader(8)
    loader.update(dataset=dict(type=f'{__name__}.Ramp', length=11))
    loader['sampler']['shuffle'] = False
    cfg = dict(
        model=dict(type=f'{__name__}.Net'),
        test_dataloader=loader,
        test_cfg={},
        test_evaluator=dict(type=f'{toys.HERE}.Score'),
    )
    Config(cfg, format_python_code=False).dump(project / 'net.py')
    net = Net().eval()
    torch.save(dict(state_dict=net.state_dict()), 'net.pth')
    with torch.no_grad():
        rows = net(torch.stack([Ramp()[index]['inputs'] for index in range(11)]), None)
    return pytest.approx([row['score'] for row in rows], abs=1e-6)


def saved():
    return [row['score'] for row in mmengine.load('out.pkl')]


@pytest.mark.parametrize(
    'options',
    [
        ['model.room=100'],
        ['model.room=3'],
        ['resume=True'],
        ['model.room=3', 'default_hooks.oom.type=mmadapt.OOMRecoveryHook'],
    ],
    ids=['plain', 'an OOM', 'a resumed run', 'its own recovery hook'],
)
def test_each_sample_gets_the_prediction_of_the_checkpoint(expected, options):
    assert main(['test', 'net.py', 'net.pth', '--out', 'out.pkl', '--cfg-options', *options]) == 0
    assert saved() == expected


def test_two_ranks_give_each_prediction_once_and_in_order(expected):
    toy.python(
        *['-m', 'torch.distributed.run', '--nproc-per-node=2', '--master-addr=127.0.0.1'],
        *[f'--master-port={toy.free_port()}', '-m', 'mmadapt', 'test', 'net.py', 'net.pth'],
        *['--launcher', 'pytorch', '--out', 'out.pkl', '--cfg-options', 'model.room=2'],
        CUDA_VISIBLE_DEVICES='',
        GLOO_SOCKET_IFNAME='lo',
    )
    assert saved() == expected


@pytest.mark.parametrize('flags', [['--work-dir', '.'], ['--cfg-options', 'work_dir=.']])
def test_a_config_in_the_work_directory_is_not_overwritten(project, expected, flags):
    before = (project / 'net.py').read_text()
    assert main(['test', 'net.py', 'net.pth', *flags]) == 0
    assert (project / 'net.py').read_text() == before
    assert (project / 'test/net.py').exists()


@pytest.mark.parametrize(
    ('command', 'cause'),
    [
        ('net.py nett.pth', 'no checkpoint nett.pth. Did you mean net.pth?'),
        ('toy.py net.pth', 'is not a test config: it has no test_dataloader'),
        ('net.py net.pth --out out.json', 'must end in .pkl'),
        ('net.py net.pth --tta', '--tta needs tta_model and tta_pipeline'),
    ],
)
def test_a_mistake_gets_one_line(expected, refusal, command, cause):
    assert cause in refusal('test', *command.split())
