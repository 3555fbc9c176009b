"""The fast transforms give stock's samples and random state, on awkward files and odd sizes."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch

from tests.loading.pipelines import (
    BOXES,
    FLIP,
    GREY,
    HSV,
    LOAD,
    MASKS,
    PACK,
    assert_as_stock,
    build,
    holders_of,
    pipeline,
    read_all,
    rtmdet,
    segmentation,
    speed_up,
    step,
    yolox,
)

ops = pytest.mark.ops
POLYGONS = dict(MASKS, poly2mask=False)
RESIZE = step('Resize', scale=(133, 80), keep_ratio=True)
CROP = step('RandomCrop', crop_size=(40, 30), allow_negative_crop=True)


def layout(results):
    """A user's transform, which depends on how its arrays lie in memory, and writes to them."""
    image = results['img']
    assert type(image) is np.ndarray and type(results['instances']) is list
    strides = [step for step, size in zip(image.strides, image.shape) if size > 1]
    results['img_id'] = (results['img_id'], strides, image.flags.c_contiguous)
    image[0] = 7
    for instance in results['instances']:
        instance['bbox_label'] += 1
    results['img_path'] += str([instance['bbox_label'] for instance in results['instances']])
    if hasattr(results.get('gt_masks'), 'to_ndarray'):
        results['gt_masks'].masks[:1] *= 1
    return results


CASES = {
    'RTMDet': (rtmdet(ratio_range=(1.0, 1.0), pad_val=GREY, prob=0.5), None),
    'RTMDet with bitmaps': (rtmdet(MASKS, side=37), None),
    'RTMDet with polygons': (rtmdet(POLYGONS, pad_val=3), None),
    'YOLOX': ([LOAD, BOXES], yolox()),
    'Mask R-CNN': ([LOAD, MASKS, RESIZE, FLIP, PACK], None),
    'no packing': ([LOAD, MASKS, RESIZE, CROP, FLIP], None),
    'the image among the meta keys': (
        [LOAD, MASKS, RESIZE, dict(PACK, meta_keys=('img', 'gt_masks', 'instances'))],
        None,
    ),
    'bare boxes': ([LOAD, dict(BOXES, box_type=None), *rtmdet()[2:]], None),
    'float images': ([dict(LOAD, to_float32=True), *rtmdet()[1:4], FLIP, PACK], None),
    'grey images': ([dict(LOAD, color_type='grayscale'), MASKS, RESIZE, FLIP, PACK], None),
}


@ops
@pytest.mark.parametrize('name', CASES)
def test_detection(records, name):
    assert assert_as_stock('mmdet', records, *CASES[name]) == len(records)


@ops
def test_a_cache_that_stock_and_the_fast_version_take_turns_with(records):
    """Files read as they are have 1, 3 or 4 channels, and some have 16 bits."""
    steps = [dict(LOAD, color_type='unchanged'), *rtmdet()[1:]]
    colour = [each for each in records if each['img_id'] % 8 in (0, 5)]
    assert assert_as_stock('mmdet', colour * 3 + records + colour * 6, steps) > 20


@ops
def test_a_mosaic_of_another_kind_of_boxes(records):
    def widen(results):
        return dict(results, gt_bboxes=results['gt_bboxes'].to(torch.float64))

    steps = rtmdet()
    assert assert_as_stock('mmdet', records, [*steps[:2], widen, *steps[2:]]) == len(records)


def random_detection_step(rng, has_masks):
    def size():
        return rng.randint(5, 70), rng.randint(5, 70)

    mixing = dict(img_scale=size(), bbox_clip_border=rng.random() < 0.7)
    mixing['pad_val'] = rng.choice([114.0, 0, 255, 100.5])
    cached = dict(mixing, max_cached_images=5, random_pop=rng.random() < 0.5, prob=0.8)
    resize = dict(
        keep_ratio=rng.random() < 0.6, interpolation=rng.choice(['bilinear'] * 4 + ['area'])
    )
    return rng.choice(
        [
            step('Resize', scale=size(), **resize),
            step('Resize', scale_factor=rng.choice([0.5, 1.0, 2.0, 1.01]), **resize),
            step('RandomResize', scale=size(), ratio_range=(0.5, 2.0), **resize),
            step('RandomChoiceResize', scales=[size(), size()], **resize),
            step('RandomCrop', crop_size=size(), allow_negative_crop=rng.random() < 0.5),
            step(
                'RandomCrop', crop_size=(0.3, 0.3), crop_type='relative_range', recompute_bbox=True
            ),
            step('RandomFlip', prob=0.7, direction=rng.choice(['horizontal', 'vertical'])),
            step('RandomFlip', prob=0.9, direction=['horizontal', 'vertical', 'diagonal']),
            step('Pad', size_divisor=16, pad_val=dict(img=9, masks=rng.choice([0, 0, 1]))),
            step('Pad', size=size(), padding_mode='reflect'),
            step('FilterAnnotations', by_mask=has_masks, min_gt_mask_area=9, keep_empty=False),
            step('YOLOXHSVRandomAug', hue_delta=200, saturation_delta=300),
            step('CachedMosaic', center_ratio_range=(0.0, 2.0), **cached),
            step('CachedMixUp', **cached),
            step('RandomChoice', transforms=[[RESIZE], [CROP, layout, FLIP]]),
            layout,
        ]
    )


@ops
@pytest.mark.parametrize('seed', range(2))
def test_random_detection_pipelines(records, seed):
    rng, made = random.Random(seed), 0
    for number in range(8):
        annotations = rng.choice([BOXES, MASKS, MASKS, POLYGONS])
        steps = [random_detection_step(rng, annotations is not BOXES) for _ in range(5)]
        pack = dict(PACK, meta_keys=('img_id', 'img_path', 'img_shape', 'homography_matrix'))
        ending = rng.choice([[pack], [layout]])
        made += assert_as_stock('mmdet', records, [LOAD, annotations, *steps, *ending], seed=number)
    assert made > 4 * len(records)


@ops
@pytest.mark.parametrize('seed', range(4))
def test_random_mixing_data_sets(records, seed):
    rng = random.Random(seed)
    size = rng.randint(20, 60), rng.randint(20, 60)
    outer = [
        step('Mosaic', img_scale=size, prob=0.8, pad_val=rng.choice([114.0, (1, 2, 3)])),
        rng.choice([CROP, RESIZE, step('RandomAffine')]),
        step('MixUp', img_scale=size[::-1], pad_val=rng.choice([114.0, 114])),
        FLIP,
        HSV,
        PACK,
    ]
    inner = rng.choice([[LOAD, BOXES], [LOAD, BOXES, FLIP, layout], [LOAD, BOXES, CROP]])
    assert assert_as_stock('mmdet', records, inner, outer, seed) == len(records)


@ops
def test_a_crowds_mask_of_another_size_is_left_to_stock(records):
    crowd = dict(bbox=[1, 1, 9, 9], bbox_label=0, ignore_flag=0)
    turned = dict(crowd, mask=dict(size=[64, 48], counts='0PP3'))
    record = dict(records[0], instances=[turned])
    assert assert_as_stock('mmdet', [record], CASES['Mask R-CNN'][0]) == 1


@pytest.mark.parametrize('side', [7, 32, 45])
def test_segmentation(records, side):
    assert assert_as_stock('mmseg', records * 2, segmentation(side), seed=side) == 2 * len(records)


@pytest.mark.parametrize('backend', ['cv2', 'pillow'])
def test_classification(records, backend):
    crop = step('RandomResizedCrop', scale=23, backend=backend, interpolation='bicubic')
    steps = [LOAD, crop, FLIP, step('Contrast', magnitude=0.4), step('PackInputs')]
    assert assert_as_stock('mmpretrain', records, steps) == len(records)


@ops
def test_the_recipes_steps_are_all_taken_over(records):
    for scope, *stages in (
        ('mmdet', rtmdet()),
        ('mmdet', [LOAD, MASKS], yolox()),
        ('mmseg', segmentation()),
    ):
        assert pipeline.sort_transforms(holders_of(build(scope, records, *stages)))[1] == []


@ops
@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_fast_data_set_with_a_full_cache_can_be_copied(records, duplicate):
    stock, fast = build('mmdet', records, rtmdet(MASKS)), build('mmdet', records, rtmdet(MASKS))
    assert read_all(speed_up(fast)) == read_all(stock)
    other = duplicate(fast)
    assert type(other.pipeline) is type(fast.pipeline)
    assert read_all(other, seed=1) == read_all(stock, seed=1)
