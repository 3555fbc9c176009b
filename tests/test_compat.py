import importlib
import multiprocessing
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleLR
from mmengine.runner import Runner
from mmengine.runner.checkpoint import CheckpointLoader

from mmadapt import compat
from mmadapt.compat import _mmengine as repairs
from mmadapt.compat import _toolboxes as import_repairs
from tests.cli import toy
from tests.stack import IS_ONEDL, needs

safe_loading = pytest.mark.skipif(torch.__version__ < '2.6', reason='torch.load allows anything')
openmmlab = pytest.mark.skipif(IS_ONEDL, reason='the forks have bounds of their own')


def reload_checkpoint(content, path):
    torch.save(content, path)
    return CheckpointLoader.load_checkpoint(str(path))


@pytest.mark.parametrize(
    'name',
    [
        *(pytest.param(name, marks=[needs(name), openmmlab]) for name in ('mmdet', 'mmseg')),
        pytest.param('mmaction', marks=needs('mmaction')),
    ],
)
def test_a_toolbox_imports_and_mmcv_keeps_its_version(name):
    toolbox = importlib.import_module(name)
    importlib.import_module(f'{name}.models')
    version = importlib.import_module('mmcv.version').__version__
    assert sys.modules['mmcv'].__version__ == version
    assert toolbox.mmcv_version == toolbox.digit_version(version)


@openmmlab
@needs('mmdet')
@pytest.mark.parametrize('version', ['1.7.2', '2.3.0'])
def test_an_mmcv_that_nobody_has_tried_is_still_refused(monkeypatch, version):
    monkeypatch.setattr('mmcv.__version__', version)
    monkeypatch.delitem(sys.modules, 'mmdet', raising=False)
    with pytest.raises(AssertionError, match=f'MMCV=={version} is used but incompatible'):
        importlib.import_module('mmdet')


@pytest.fixture
def stand_in_mmyolo(tmp_path, monkeypatch):
    """Imports a stand-in for mmyolo, which has nothing but a check of mmcv's version."""
    monkeypatch.setattr(import_repairs._FINDER, 'loaders', {})
    monkeypatch.setattr(sys, 'meta_path', list(sys.meta_path))
    imported = sys.modules.pop('mmyolo', None)
    (tmp_path / 'mmyolo').mkdir()

    def load(bound):
        (tmp_path / 'mmyolo/__init__.py').write_text(
            'import mmcv\n'
            'from mmengine.utils import digit_version\n'
            f'mmcv_maximum_version, mmcv_version = {bound!r}, digit_version(mmcv.__version__)\n'
            "assert mmcv_version < digit_version(mmcv_maximum_version), f'MMCV=={mmcv.__version__}'"
        )
        monkeypatch.syspath_prepend(tmp_path)
        assert import_repairs.accept_mmcv()
        return importlib.import_module('mmyolo')

    yield load
    sys.modules.pop('mmyolo', None)
    if imported:
        sys.modules['mmyolo'] = imported


@openmmlab
@needs('mmcv')
def test_the_bound_of_mmyolo_is_lifted(stand_in_mmyolo):
    toolbox = stand_in_mmyolo('2.1.0')
    version = importlib.import_module('mmcv.version').__version__
    assert toolbox.mmcv.__version__ == version
    assert toolbox.mmcv_version == toolbox.digit_version(version)


@openmmlab
@needs('mmcv')
def test_a_release_with_another_bound_is_still_refused(stand_in_mmyolo):
    with pytest.raises(AssertionError, match=r'MMCV==2\.\d\.0$'):
        stand_in_mmyolo('1.8.0')


@needs('mmaction')
@pytest.mark.parametrize(
    ('factor', 'hues'), [(-0.1, [155, 35, 125]), (0.1, [25, 85, 175]), (0.5, [127, 7, 21])]
)
def test_color_jitter_shifts_hues_as_on_numpy_1(factor, hues):
    import cv2
    from mmaction.datasets.transforms import ColorJitter

    def picture(hues):
        hsv = np.array([[(hue, 255, 255) for hue in hues]], np.uint8)
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)

    jitter = ColorJitter(brightness=0, contrast=0, saturation=0, hue=(factor, factor))
    assert np.array_equal(jitter(dict(imgs=[picture([0, 60, 150])]))['imgs'][0], picture(hues))


@needs('mmaction')
def test_only_building_drn_fails_and_it_says_why():
    from mmaction.registry import MODELS

    if not any('DRN' in repair for repair in compat.APPLIED):
        pytest.skip('this mmaction2 has DRN')
    assert MODELS.get('BMN').__module__ == 'mmaction.models.localizers.bmn'
    with pytest.raises(RuntimeError, match="mmaction2's wheel lacks"):
        MODELS.build(dict(type='DRN', hidden_dim=8))


@needs('mmseg')
def test_a_base_resolves_in_a_toolbox_whose_distribution_has_another_name(tmp_path):
    (tmp_path / 'child.py').write_text("_base_ = 'mmseg::_base_/default_runtime.py'")
    assert Config.fromfile(tmp_path / 'child.py').default_scope == 'mmseg'


def test_a_base_in_a_missing_toolbox_says_so(tmp_path):
    (tmp_path / 'child.py').write_text("_base_ = 'mmflow::_base_/default_runtime.py'")
    with pytest.raises(ModuleNotFoundError, match='mmflow is not installed'):
        Config.fromfile(tmp_path / 'child.py')


def test_what_mmengine_puts_in_a_checkpoint_loads(tmp_path):
    content = dict(
        history=HistoryBuffer([1.0, 3.0], [1, 1]),
        best=np.float64(0.5),
        meta=ConfigDict(palette=np.eye(2, dtype=np.uint8), classes=np.array(['cat'])),
    )
    loaded = reload_checkpoint(content, tmp_path / 'a.pth')
    assert loaded['history'].statistics('mean') == 2
    assert loaded['best'] == 0.5
    assert loaded['meta'].palette.tolist() == [[1, 0], [0, 1]]
    assert loaded['meta'].classes.tolist() == ['cat']


@pytest.mark.parametrize('curve', ['cos', 'linear'])
def test_the_state_of_a_one_cycle_schedule_loads(tmp_path, curve):
    optimizer = torch.optim.SGD(toy.Model().parameters(), lr=0.1)
    state = OneCycleLR(optimizer, eta_max=1, total_steps=9, anneal_strategy=curve).state_dict()
    assert reload_checkpoint(state, tmp_path / 'a.pth') == state


@pytest.fixture(params=['real getattr', 'stand-in'])
def either_getattr(request, monkeypatch):
    """OneDL's loader allows both under one name, and which of them wins varies by process."""
    from torch import _weights_only_unpickler as unpickler

    allowed = unpickler._get_user_allowed_globals
    winner = getattr if request.param == 'real getattr' else repairs.checkpoint_getattr
    monkeypatch.setattr(
        unpickler, '_get_user_allowed_globals', lambda: allowed() | {'builtins.getattr': winner}
    )


@safe_loading
def test_checkpoints_load_with_either_getattr(tmp_path, either_getattr):
    optimizer = torch.optim.SGD(toy.Model().parameters(), lr=0.1)
    state = OneCycleLR(optimizer, eta_max=1, total_steps=9).state_dict()
    loaded = reload_checkpoint([state, HistoryBuffer([1.0, 3.0], [1, 1])], tmp_path / 'a.pth')
    assert loaded[0] == state
    assert loaded[1].statistics('mean') == 2


@pytest.mark.skipif(not IS_ONEDL, reason="only the fork's loader falls back")
def test_the_forks_loader_keeps_loading_what_it_loads_alone(tmp_path, either_getattr):
    assert reload_checkpoint(HistoryBuffer.update, tmp_path / 'a.pth') is HistoryBuffer.update


@safe_loading
def test_a_checkpoint_written_under_numpy_1_loads(tmp_path):
    torch.save(dict(history=HistoryBuffer([2.0], [1])), tmp_path / 'new.pth')
    with (
        zipfile.ZipFile(tmp_path / 'new.pth') as new,
        zipfile.ZipFile(tmp_path / 'old.pth', 'w') as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b'numpy._core.', b'numpy.core.'))
    assert torch.load(tmp_path / 'old.pth')['history'].current() == 2


@safe_loading
@pytest.mark.parametrize(
    'content',
    [print, np.array([{}], dtype=object), HistoryBuffer.update],
    ids=['function', 'object array', 'another method'],
)
def test_safe_loading_stays_on(tmp_path, content):
    torch.save(dict(content=content), tmp_path / 'a.pth')
    load = torch.load if IS_ONEDL else CheckpointLoader.load_checkpoint  # The fork's falls back.
    with pytest.raises((pickle.UnpicklingError, RuntimeError), match=r'Weights only|Safe loading'):
        load(str(tmp_path / 'a.pth'))


@needs('mmaction')
def test_pose_transforms_run():
    from mmaction.datasets.transforms import PoseCompact

    sample = dict(img_shape=(100, 100), keypoint=np.array([[[[20.0, 30.0], [60.0, 50.0]]]]))
    assert PoseCompact(padding=0, hw_ratio=None)(sample)['img_shape'] == (20, 40)


@needs('mmpretrain')
def test_retrieval_recall_runs():
    from mmpretrain.evaluation import RetrievalRecall

    recall = RetrievalRecall.calculate([[0, 1], [0, 1]], [[0], [1]], 1, True, True)
    assert recall[0].item() == 50


def test_applying_the_repairs_again_changes_nothing():
    before = list(sys.meta_path), Runner.wrap_model, compat.APPLIED
    assert tuple(name for name, repair in compat._REPAIRS.items() if repair()) == compat.APPLIED
    assert (sys.meta_path, Runner.wrap_model, compat.APPLIED) == before


@needs('mmdet', 'mmaction', 'mmpretrain')
def test_each_repair_applies_only_where_its_fault_is():
    import mmcv

    faults = {
        'above their bound': mmcv.__version__.startswith(('2.2.0', '2.3.6'))
        or importlib.util.find_spec('mmyolo') is not None,
        'pkg_resources': importlib.util.find_spec('pkg_resources') is None and not IS_ONEDL,
        'a fork': IS_ONEDL,
        'safe loading': torch.__version__ >= '2.6',
        'NumPy 2': np.__version__.startswith('2.'),
        'ColorJitter': np.__version__.startswith('2.'),
        'gloo': not torch.cuda.is_available(),
    }
    assert {name: name in ' '.join(compat.APPLIED) for name in faults} == faults


@pytest.mark.skipif(
    'above their bound' not in str(compat.APPLIED), reason='mmdet imports unrepaired'
)
@needs('mmdet')
def test_a_spawned_worker_gets_the_repairs():
    # The target is the standard library's, so nothing in it imports mmadapt.
    worker = multiprocessing.get_context('spawn').Process(
        target=importlib.import_module, args=('mmdet',)
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0
