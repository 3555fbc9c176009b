"""The examples in configs/, on tiny versions of their data."""

import importlib.util
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config

from mmadapt._cli import main
from tests.cli import toy

for package in ('mlxtend', 'mmpretrain', 'mmdet', 'mmseg', 'mmaction'):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f'needs {package}', allow_module_level=True)

from tools import make_demo_data as tool  # noqa: E402

ONE_EPOCH = ['train_cfg.max_epochs=1', 'train_cfg.val_interval=1', 'param_scheduler.0.warmup=0']
EIGHT_STEPS = ['train_cfg.max_iters=8', 'train_cfg.val_interval=8', 'param_scheduler.0.warmup=4']
# Each toolbox's example, the options that shorten it, and the metric that it reports.
EXAMPLES = {
    'mmpretrain': ('mmpretrain/resnet_digits.py', ONE_EPOCH, 'accuracy/top1'),
    'mmdet': ('mmdet/mask-rcnn_digits.py', ONE_EPOCH, 'coco/segm_mAP'),
    'mmseg': ('mmseg/fcn_digits.py', EIGHT_STEPS, 'mIoU'),
    'mmaction': ('mmaction2/tsn_digits.py', ONE_EPOCH, 'acc/top1'),
}


@pytest.fixture(scope='module')
def project(tmp_path_factory):
    """A folder with data/digits in it, where the examples look for their data."""
    folder = tmp_path_factory.mktemp('project')
    tool.make_demo_data(folder / 'data/digits', tiny=True)
    return folder


def check_run(work_dir, name):
    """The run doubled its batch, finished its steps, and validated."""
    record = json.loads((work_dir / 'auto_batch_size.json').read_text())
    assert record['batch_size'] == 2 * record['configured_batch_size']
    checkpoint = torch.load((work_dir / 'last_checkpoint').read_text())
    samples = dict(mmpretrain=60, mmdet=24, mmseg=16, mmaction=30)[name]
    assert checkpoint['meta']['iter'] == math.ceil(samples / record['batch_size'])
    (scalars,) = work_dir.glob('*/vis_data/scalars.json')
    assert EXAMPLES[name][2] in json.loads(scalars.read_text().splitlines()[-1])


@pytest.mark.parametrize('name', EXAMPLES)
def test_an_example_trains_with_the_hook(project, tmp_path, monkeypatch, name):
    config, short, _ = EXAMPLES[name]
    monkeypatch.chdir(project)
    monkeypatch.setenv('LOCAL_RANK', '0')
    command = ['train', str(toy.ROOT / 'configs' / config), '--work-dir', str(tmp_path)]
    assert main([*command, '--cfg-options', *short, 'custom_hooks.0.max_scale=2']) == 0
    check_run(tmp_path, name)


def refuses_this_stack():
    import mmcv

    return mmcv.__version__ >= '2.2' or importlib.util.find_spec('pkg_resources') is None


@pytest.mark.skipif(refuses_this_stack(), reason="the toolboxes' scripts need the classic stack")
@pytest.mark.parametrize('name', EXAMPLES)
def test_a_toolbox_train_py_runs_the_hook_through_cfg_options_alone(project, tmp_path, name):
    example, short, _ = EXAMPLES[name]
    cfg = Config.fromfile(toy.ROOT / 'configs' / example)
    cfg.merge_from_dict(dict(custom_hooks=[], param_scheduler=[dict(type='ConstantLR')]))
    cfg.dump(tmp_path / 'plain.py')
    # mmaction2 cannot import its own models without the repair in custom_imports.
    assert (tmp_path / 'plain.py').read_text().count('mmadapt') == (name == 'mmaction')
    options = [option for option in short if option.startswith('train_cfg')]
    options += ['default_hooks.batch_size.type=mmadapt.AutoBatchSizeHook']
    options += ['default_hooks.batch_size.max_scale=2']
    script = Path(importlib.util.find_spec(name).origin).parent / '.mim/tools/train.py'
    command = [script, tmp_path / 'plain.py', '--work-dir', tmp_path, '--cfg-options', *options]
    toy.python(*command, cwd=project)
    check_run(tmp_path, name)


def test_no_validation_digit_is_a_training_digit():
    digits = tool.load_digits()
    train, val = ({pixels.tobytes() for pixels, _ in digits[split]} for split in ('train', 'val'))
    assert (len(train), len(val), len(train & val)) == (4000, 1000, 0)
    assert np.bincount([label for _, label in digits['val']]).tolist() == [100] * 10


def test_boxes_instance_masks_and_class_masks_agree(project):
    import cv2
    from pycocotools.coco import COCO
    from pycocotools.mask import toBbox

    scenes = project / 'data/digits/scenes'
    coco = COCO(scenes / 'train.json')
    for image in coco.imgs.values():
        classes = np.zeros((image['height'], image['width']), np.uint8)
        for annotation in coco.imgToAnns[image['id']]:
            assert toBbox(coco.annToRLE(annotation)).tolist() == annotation['bbox']
            classes += coco.annToMask(annotation) * annotation['category_id']
        stored = cv2.imread(str(scenes / 'masks/train' / image['file_name']), cv2.IMREAD_UNCHANGED)
        assert classes.any()
        assert np.array_equal(classes, stored)


def test_clips_are_h264_and_their_digit_moves(project):
    import av

    with av.open(str(project / 'data/digits/clips/train/0000.mp4')) as container:
        assert container.streams.video[0].codec_context.name == 'h264'
        frames = [frame.to_ndarray(format='gray') > 128 for frame in container.decode(video=0)]
    assert len(frames) == tool.CLIP_FRAMES
    assert (frames[0] != frames[-1]).sum() > frames[0].sum() / 2


def test_an_interrupted_build_leaves_no_part_and_the_next_one_finishes(tmp_path, monkeypatch):
    def interrupted(folder, *arguments):
        tool.write_png(folder / 'half.png', np.zeros((1, 1), np.uint8))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(tool.WRITERS, 'images', interrupted)
        tool.make_demo_data(tmp_path, ['images'], tiny=True)
    assert not (tmp_path / 'images').exists()
    tool.make_demo_data(tmp_path, ['images'], tiny=True)
    assert len(list(tmp_path.rglob('*.png'))) == 80


def test_a_finished_part_is_kept_and_an_outdated_one_rebuilt(tmp_path, monkeypatch):
    tool.make_demo_data(tmp_path, ['images'], tiny=True)
    marker = tmp_path / 'images/marker'
    marker.touch()
    tool.make_demo_data(tmp_path, ['images'], tiny=True)
    assert marker.exists()
    monkeypatch.setattr(tool, 'VERSION', tool.VERSION + 1)
    tool.make_demo_data(tmp_path, ['images'], tiny=True)
    assert not marker.exists()
    assert len(list(tmp_path.rglob('*.png'))) == 80


def test_a_folder_of_other_data_is_left_alone(tmp_path):
    (tmp_path / 'images').mkdir()
    (tmp_path / 'images/mine.png').touch()
    with pytest.raises(FileExistsError, match='was not made by this tool'):
        tool.make_demo_data(tmp_path, ['images'], tiny=True)
    assert (tmp_path / 'images/mine.png').exists()
