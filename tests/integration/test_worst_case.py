"""The probe meets the heaviest batch of the run. A hook on the backbone sees what it is given."""

import json
import shutil

import cv2
import numpy as np
import pytest
from mmengine.hooks import Hook

from tests.batch.toys import Run, with_hook
from tests.integration import recipes

SEEN = []


class Watch(Hook):
    """Collects (height, width, instances of each sample) for the probe and for the training."""

    def before_run(self, runner):
        # Not in the closure or the hook: the probe restores all that the model can reach.
        SEEN[:] = self.probe, self.training = [], []

        def watch(module, arguments, batch):
            counts = [len(getattr(s, 'gt_instances', ())) for s in batch['data_samples']]
            SEEN[0].append((*batch['inputs'].shape[-2:], counts))

        runner.model.data_preprocessor.register_forward_hook(watch)

    def before_train_epoch(self, runner):
        SEEN[0] = self.training


def watched(cfg, tmp_path, **options):
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), dict(type=f'{__name__}.Watch')]
    run = Run(with_hook(cfg, **{'mode': 'safe', **options}), tmp_path / 'run')
    watch = next(hook for hook in run.runner.hooks if isinstance(hook, Watch))
    watch.run = run
    return watch


def largest(batches):
    return max(height * width for height, width, _ in batches)


def edited_scenes(cfg, digits, tmp_path, edit):
    folder = shutil.copytree(digits / 'scenes', tmp_path / 'scenes')
    coco = json.loads((folder / 'train.json').read_text())
    edit(coco, folder / 'images/train')
    (folder / 'train.json').write_text(json.dumps(coco))
    cfg.train_dataloader.dataset.data_root = str(folder)


def test_one_image_with_fifty_times_the_boxes_last_in_the_data_set(tmp_path, digits):
    def crowd(coco, _):
        last = coco['images'][-1]['id']
        box = next(box for box in coco['annotations'] if box['image_id'] == last)
        coco['annotations'] += [{**box, 'id': 10_000 + n} for n in range(120)]

    cfg = recipes.mask_rcnn(digits)
    edited_scenes(cfg, digits, tmp_path, crowd)
    watch = watched(cfg, tmp_path)
    probed, trained = (
        max(sum(counts) for *_, counts in each) for each in (watch.probe, watch.training)
    )
    assert 120 < trained <= probed < 140


@pytest.mark.parametrize(
    'resize',
    [
        dict(type='RandomResize', scale=(64, 64), ratio_range=(0.5, 2.001)),
        dict(type='RandomResize', scale=[(32, 32), (129, 129)], keep_ratio=True),
        dict(
            type='RandomChoice',
            transforms=[[dict(type='RandomChoiceResize', scales=[(32, 32)] * 500 + [(128, 128)])]],
        ),
    ],
    ids=['ratio', 'range', 'rare nested choice'],
)
def test_random_resizes_are_probed_at_their_largest(tmp_path, digits, resize):
    cfg = recipes.mask_rcnn(digits)
    cfg.train_dataloader.dataset.pipeline[2] = resize
    watch = watched(cfg, tmp_path)
    side = 160 if resize.get('keep_ratio') else 128  # padded to a multiple of 32
    assert largest(watch.probe) == side**2 >= largest(watch.training)


def test_a_batch_augment_is_probed_at_its_largest(tmp_path, digits):
    cfg = recipes.yolox(digits)
    cfg.model.data_preprocessor.batch_augments[0].update(random_size_range=(32, 160), interval=99)
    watch = watched(cfg, tmp_path)
    assert (largest(watch.probe), largest(watch.training)) == (160**2, 64**2)


def test_a_pipeline_that_is_switched_on_later_is_probed(tmp_path, digits):
    cfg = recipes.mask_rcnn(digits)
    later = [dict(step) for step in cfg.train_dataloader.dataset.pipeline]
    later[2]['scale'] = (128, 128)
    cfg.custom_hooks = [dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=later)]
    cfg.train_cfg.max_epochs = 2
    watch = watched(cfg, tmp_path)
    assert (largest(watch.probe), largest(watch.training[:6])) == (128**2, 64**2)


@pytest.mark.parametrize(
    ('sampler', 'pixels'), [('DefaultSampler', 128 * 128), ('InfiniteSampler', 64 * 128)]
)
def test_orientations_are_mixed_only_where_the_run_can_mix_them(tmp_path, digits, sampler, pixels):
    def stretch(coco, images):
        for image, size in zip(coco['images'][5:7], [(128, 64), (64, 128)]):
            image['width'], image['height'] = size
            path = str(images / image['file_name'])
            cv2.imwrite(path, cv2.resize(cv2.imread(path), size))

    cfg = recipes.mask_rcnn(digits)
    edited_scenes(cfg, digits, tmp_path, stretch)
    cfg.train_dataloader.dataset.pipeline[1].with_mask = False
    cfg.train_dataloader.dataset.pipeline[2].scale = (128, 64)
    cfg.model.roi_head.update(mask_head=None, mask_roi_extractor=None)
    cfg.train_dataloader.sampler.type = sampler
    cfg.train_cfg, cfg.log_processor.by_epoch = dict(type='IterBasedTrainLoop', max_iters=4), False
    assert largest(watched(cfg, tmp_path).probe) == pixels


def test_one_very_large_validation_image_is_reported_before_training(tmp_path, digits, monkeypatch):
    folder = shutil.copytree(digits / 'scenes', tmp_path / 'scenes')
    for kind, shape in (('images', (512, 512, 3)), ('masks', (512, 512))):
        cv2.imwrite(str(folder / kind / 'val/zz.png'), np.zeros(shape, np.uint8))
    cfg = recipes.segformer(digits)
    dataset = dict(
        cfg.train_dataloader.dataset,
        data_root=str(folder),
        data_prefix=dict(img_path='images/val', seg_map_path='masks/val'),
        pipeline=[recipes.LOAD, dict(type='LoadAnnotations'), dict(type='PackSegInputs')],
    )
    cfg.val_dataloader = dict(
        batch_size=1, dataset=dataset, sampler=dict(type='DefaultSampler', shuffle=False)
    )
    cfg.val_cfg, cfg.val_evaluator = dict(), dict(type='IoUMetric')
    cfg.train_cfg.val_begin = 99

    from mmseg.models import EncoderDecoder

    predict = EncoderDecoder.predict

    def predict_on_a_small_device(model, inputs, data_samples):
        if inputs.shape[-1] > 256:
            raise RuntimeError('CUDA out of memory (simulated)')
        return predict(model, inputs, data_samples)

    monkeypatch.setattr(EncoderDecoder, 'predict', predict_on_a_small_device)
    run = watched(cfg, tmp_path).run
    assert run.record['validation']['fits'] is False
    assert 'largest sample (index 4)' in run.log
