"""Real models of the four toolboxes. Only ``Squeeze`` simulates; the cut is a real one."""

import json
import os
import subprocess
import sys

import pytest
from mmengine.config import Config

from mmadapt._recovery.errors import OOMRecoveryError
from tests.recovery.examples import CONFIGS, EXAMPLES, Squeeze, build, example
from tests.recovery.toy import largest_difference

pytestmark = pytest.mark.usefixtures('in_data_folder')


@pytest.fixture(scope='module')
def cut_runs(demo_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp('cut')
    # With a fixed threshold, malloc unmaps each freed tensor, so the cut is the same every time.
    settings = dict(MALLOC_MMAP_THRESHOLD_='65536', OMP_NUM_THREADS='1', CUDA_VISIBLE_DEVICES='')
    finished = subprocess.run(
        [sys.executable, '-m', 'tests.recovery.examples', str(folder)],
        cwd=demo_root,
        env=dict(os.environ, PYTHONPATH=str(CONFIGS.parent), **settings),
        capture_output=True,
        text=True,
        check=True,
    )
    return folder, finished.stderr


@pytest.mark.parametrize('toolbox', EXAMPLES)
def test_a_run_finishes_after_its_memory_is_cut(cut_runs, toolbox):
    folder, errors = cut_runs
    assert (folder / toolbox / 'result.json').exists(), errors
    result = json.loads((folder / toolbox / 'result.json').read_text())
    assert [step['iter'] for step in result['steps']] == [0, 1, 2, 3]
    assert result['lines'][0].startswith('Memory is short at iteration 3:')
    assert result['validated']
    assert result['finite']


@pytest.mark.parametrize(
    ('toolbox', 'collation'),
    [
        ('mmpretrain', 'pseudo_collate'),
        ('mmpretrain', 'default_collate'),
        ('mmseg', 'pseudo_collate'),
        ('mmseg', 'default_collate'),
        ('mmaction', 'pseudo_collate'),
    ],
)
def test_uneven_pieces_give_the_same_weights_and_metrics(tmp_path, toolbox, collation):
    def run(fits):
        cfg = example(toolbox, tmp_path, validate=True)
        cfg.train_dataloader.collate_fn = dict(type=collation)
        cfg.val_dataloader.collate_fn = dict(type=collation)
        if toolbox == 'mmpretrain':
            cfg.model.train_cfg = dict(augments=dict(type='Mixup', alpha=1.0))
        if toolbox == 'mmseg':
            # With class weights, the loss is normalised by the weights in its own batch.
            cfg.model.decode_head.loss_decode.class_weight = None
        runner = build(cfg, Squeeze(fits))
        runner.train()
        scalars = runner.message_hub.log_scalars
        metrics = {k: v.current() for k, v in scalars.items() if 'val/' in k and 'time' not in k}
        return runner, metrics

    (split, split_metrics), (whole, whole_metrics) = run(2), run(5)
    assert split.trace.said('iteration 1: going on in micro-batches of 2.')
    assert largest_difference(split, whole) < 1e-5
    assert whole_metrics
    assert split_metrics == pytest.approx(whole_metrics, abs=0.02)


@pytest.mark.parametrize('collation', ['pseudo_collate', 'default_collate'])
def test_yolox_rescales_each_box_once_and_keeps_its_size_schedule(tmp_path, collation):
    def run(fits):
        cfg = example('mmdet', tmp_path, iterations=4)
        cfg.model = Config.fromfile(
            f'{mmdet.__path__[0]}/.mim/configs/yolox/yolox_nano_8xb8-300e_coco.py'
        ).model
        resize = cfg.model.data_preprocessor.batch_augments[0]
        resize.update(random_size_range=(96, 160), interval=1)
        cfg.train_dataloader.collate_fn = dict(type=collation)
        squeeze = Squeeze(fits)
        build(cfg, squeeze).train()
        return [
            (sample.img_path, sample.batch_input_shape, sample.gt_instances.bboxes.tolist())
            for sample in squeeze.seen
        ]

    import mmdet

    whole = run(5)
    assert len({shape for _, shape, _ in whole}) > 1
    assert run(2) == whole


def test_one_image_with_too_many_boxes_is_named(tmp_path):
    def too_large(samples):
        crowded.extend([] if crowded else [samples[3].img_path])
        return any(sample.img_path in crowded for sample in samples)

    crowded = []
    with pytest.raises(OOMRecoveryError) as caught:
        build(example('mmdet', tmp_path), Squeeze(too_large=too_large)).train()
    assert f'The sample is {crowded[0]}.' in str(caught.value)


def frame_cache(folder):
    return dict(type='mmadapt.FrameCacheHook', cache_dir=str(folder / 'cache'), max_size='64M')


def test_batches_from_the_frame_cache_are_split_too(tmp_path):
    def run(fits):
        # Two videos of two frames each: only the collation tells samples from views.
        cfg = example('mmaction', tmp_path, batch_size=2)
        cfg.custom_hooks.append(frame_cache(tmp_path))
        runner = build(cfg, Squeeze(fits))
        runner.train()
        return runner

    split = run(1)
    assert split.trace.said('micro-batches of 1.')
    assert split.trace.said('FrameCacheHook keeps training samples')
    assert largest_difference(split, run(2)) < 1e-5


@pytest.mark.parametrize('cached', [False, True])
@pytest.mark.parametrize('sampler', ['DefaultSampler', 'InfiniteSampler'])
def test_a_video_is_named_although_its_sample_holds_no_file_name(tmp_path, sampler, cached):
    def too_large(samples):
        if runner.iter == 2 and not culprit:
            culprit.append(samples[3].sample_idx)
        return any(sample.sample_idx in culprit for sample in samples)

    culprit = []
    cfg = example('mmaction', tmp_path)
    cfg.train_dataloader.sampler = dict(type=sampler)
    cfg.custom_hooks += [frame_cache(tmp_path)] * cached
    cfg.train_dataloader.dataset.pipeline[-1].meta_keys = ['sample_idx']
    runner = build(cfg, Squeeze(too_large=too_large))
    with pytest.raises(OOMRecoveryError) as caught:
        runner.train()
    filename = runner.train_dataloader.dataset.get_data_info(culprit[0])['filename']
    assert f'The sample is {filename}.' in str(caught.value)
