"""Small versions of the upstream pipelines, and the comparison with stock."""

import copy
import importlib

from mmengine import DefaultScope
from mmengine.registry import DATASETS
from mmengine.runner import set_random_seed

from mmadapt._engine.datasets import walk_datasets
from mmadapt._loading.check import ERROR, read_sample
from mmadapt._loading.fast import pipeline
from tools.image_data import Records


def step(kind, **options):
    return dict(type=kind, **options)


LOAD = step('LoadImageFromFile')
BOXES = step('LoadAnnotations', with_bbox=True)
MASKS = step('LoadAnnotations', with_bbox=True, with_mask=True)
FLIP = step('RandomFlip', prob=0.5)
HSV = step('YOLOXHSVRandomAug')
PACK = step('PackDetInputs')
GREY = (114, 114, 114)


def rtmdet(annotations=BOXES, side=48, **mixup):
    size = (side, side)
    return [
        LOAD,
        annotations,
        step('CachedMosaic', img_scale=size, max_cached_images=6),
        step('RandomResize', scale=(2 * side, 2 * side), ratio_range=(0.3, 2.0), keep_ratio=True),
        step('RandomCrop', crop_size=size, allow_negative_crop=True),
        HSV,
        FLIP,
        step('Pad', size=size, pad_val=dict(img=GREY)),
        step('CachedMixUp', img_scale=size, max_cached_images=3, **mixup),
        PACK,
    ]


def yolox(side=48):
    return [
        step('Mosaic', img_scale=(side, side)),
        step('RandomAffine', scaling_ratio_range=(0.5, 2), border=(-side // 2, -side // 2)),
        step('MixUp', img_scale=(side, side), ratio_range=(0.8, 1.6)),
        HSV,
        FLIP,
        step('Resize', scale=(side, side), keep_ratio=True),
        step('Pad', pad_to_square=True, pad_val=dict(img=(114.0, 114.0, 114.0))),
        step('FilterAnnotations', keep_empty=False),
        PACK,
    ]


def segmentation(side=32):
    return [
        LOAD,
        step('LoadAnnotations'),
        step('RandomResize', scale=(4 * side, side), ratio_range=(0.5, 2.0), keep_ratio=True),
        step('RandomCrop', crop_size=(side, side), cat_max_ratio=0.6),
        FLIP,
        step('PhotoMetricDistortion'),
        step('PackSegInputs'),
    ]


def build(scope, records, steps, outer=None):
    importlib.import_module(f'{scope}.datasets')
    with DefaultScope.overwrite_default_scope(scope):
        dataset = Records(records, copy.deepcopy(steps), max_refetch=30)
        return DATASETS.get('mmdet.MultiImageMixDataset')(dataset, outer) if outer else dataset


def holders_of(dataset):
    return [each for each in map(pipeline.holder_of, walk_datasets(dataset)) if each is not None]


def speed_up(dataset):
    for holder in holders_of(dataset):
        pipeline.speed_up(holder)
    return dataset


def read_all(dataset, seed=0):
    set_random_seed(seed)
    return [read_sample(dataset, index) for index in range(len(dataset))]


def assert_as_stock(scope, records, steps, outer=None, seed=0):
    """Returns how many samples were made. The others raised the same error on both sides."""
    stock = read_all(build(scope, records, steps, outer), seed)
    fast = read_all(speed_up(build(scope, records, steps, outer)), seed)
    for theirs, ours in zip(stock, fast):
        assert ours == theirs
    return sum(ERROR not in sample for sample in stock)
