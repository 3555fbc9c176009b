"""The examples in configs/, on tiny versions of their data."""

import importlib.util
import json
import math
from contextlib import contextmanager
from pathlib import Path

import mmengine
import numpy as np
import pytest
import torch
from mmengine.config import Config

from mmadapt._cli import main
from tests.cli import toy
from tests.conftest import isolate_mmengine_globals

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
VALIDATION_SAMPLES = dict(mmpretrain=20, mmdet=4, mmseg=4, mmaction=10)


@pytest.fixture(scope='module')
def project(tmp_path_factory):
    """A folder with data/digits in it, where the examples look for their data."""
    folder = tmp_path_factory.mktemp('project')
    tool.make_demo_data(folder / 'data/digits', tiny=True)
    return folder


@pytest.fixture(scope='module')
def work_dirs():
    return {}


@pytest.fixture
def trained(project, work_dirs, monkeypatch):
    """Gives an example's work directory, and trains it the first time."""
    monkeypatch.chdir(project)
    monkeypatch.setenv('LOCAL_RANK', '0')

    def work_dir(name):
        if name not in work_dirs:
            config, short, _ = EXAMPLES[name]
            command = [
                'train',
                str(toy.ROOT / 'configs' / config),
                '--work-dir',
                str(project / name),
            ]
            with contextmanager(isolate_mmengine_globals)():
                assert main([*command, '--cfg-options', *short, 'custom_hooks.0.max_scale=2']) == 0
            work_dirs[name] = project / name
        return work_dirs[name]

    return work_dir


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
def test_an_example_trains_with_the_hook(trained, name):
    check_run(trained(name), name)


def last_scalars(folder):
    (log,) = folder.glob('*/*.json') if folder.name == 'tested' else folder.glob('*/*/scalars.json')
    return json.loads(log.read_text().splitlines()[-1])


def arguments_to_test(work_dir, name, folder):
    checkpoint = (work_dir / 'last_checkpoint').read_text()
    return [str(toy.ROOT / 'configs' / EXAMPLES[name][0]), checkpoint, '--work-dir', str(folder)]


@pytest.mark.parametrize('name', EXAMPLES)
def test_an_example_tests_to_the_score_of_its_last_validation(trained, tmp_path, name):
    work_dir, folder, metric = trained(name), tmp_path / 'tested', EXAMPLES[name][2]
    out = tmp_path / ('pictures' if name == 'mmseg' else 'new/out.pkl')
    assert main(['test', *arguments_to_test(work_dir, name, folder), '--out', str(out)]) == 0
    assert last_scalars(folder)[metric] == last_scalars(work_dir)[metric]
    saved = list(out.glob('*.png')) if name == 'mmseg' else mmengine.load(out)
    assert len(saved) == VALIDATION_SAMPLES[name]
    if name == 'mmdet':
        assert 'gt_instances' not in saved[0]


def test_mmdets_own_test_py_runs_and_saves_the_same_predictions(trained, project, tmp_path):
    arguments = arguments_to_test(trained('mmdet'), 'mmdet', tmp_path / 'tested')
    # DetTTAModel merges no masks, and the model has had too few steps for a confident box.
    options = ['--tta', '--cfg-options', 'model.roi_head.mask_head=None']
    options += ['test_evaluator.metric=bbox', 'model.test_cfg.rcnn.score_thr=0']
    ours, theirs = str(tmp_path / 'ours.pkl'), str(tmp_path / 'theirs.pkl')
    assert main(['test', *arguments, '--out', ours, *options]) == 0
    script = ['-m', 'mmadapt', 'run', 'mmdet::tools/test.py']
    toy.python(*script, *arguments, '--out', theirs, *options, cwd=project)
    boxes = [[s['pred_instances']['bboxes'] for s in mmengine.load(out)] for out in (ours, theirs)]
    assert len(boxes[0][0]) > 0
    torch.testing.assert_close(*boxes)


def test_mmpretrains_default_tta_averages_a_flip_and_survives_an_oom(
    trained, tmp_path, monkeypatch
):
    from mmpretrain.models import ImageClassifier

    command = ['test', *arguments_to_test(trained('mmpretrain'), 'mmpretrain', tmp_path)]

    def scores(*flags):
        assert main([*command, '--out', str(tmp_path / 'out.pkl'), *flags]) == 0
        return torch.stack([s['pred_score'] for s in mmengine.load(tmp_path / 'out.pkl')])

    plain, averaged = scores(), scores('--tta')
    extract = ImageClassifier.extract_feat

    def flipped_and_cramped(self, inputs):
        if len(inputs) > 3:
            raise torch.cuda.OutOfMemoryError('CUDA out of memory (simulated)')
        return extract(self, inputs.flip(-1))

    monkeypatch.setattr(ImageClassifier, 'extract_feat', flipped_and_cramped)
    assert not torch.equal(plain, averaged)
    torch.testing.assert_close(averaged, (plain + scores()) / 2)
    torch.testing.assert_close(averaged, scores('--tta'))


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
