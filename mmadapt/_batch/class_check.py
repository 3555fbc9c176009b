"""Warnings for a data set whose classes are not what its annotations or the model's heads say."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from mmengine.dist import master_only
from mmengine.fileio import load
from torch import nn

from mmadapt._engine.datasets import walk_datasets
from mmadapt._engine.view import RunnerView
from mmadapt._state.rng import preserve_rng

_MOST_NAMED = 5


@master_only
@preserve_rng()
def check_classes(run: RunnerView) -> None:
    # Wrappers repeat the classes of what they wrap.
    layers = [each for each in walk_datasets(run.loader().dataset) if _classes_of(each)]
    datasets = [each for each in layers if not any(map(_classes_of, walk_datasets(each)[1:]))]
    # Data sets with different classes are mapped onto the head in ways of their own.
    if len({_classes_of(each) for each in datasets}) != 1:
        return
    classes = _classes_of(datasets[0])
    if unused := _unlisted_classes(datasets, classes) or _unused_classes(datasets, classes):
        run.logger.warning(_describe_unused(unused))
    for name, count in _class_counts(run.bare_model):
        # An RPN has one class, and one output can tell two classes apart.
        if count != len(classes) and not (count == 1 and (len(classes) == 2 or 'rpn' in name)):
            run.logger.warning(
                f'model.{name} has num_classes={count}, but the training set has {len(classes)} '
                'classes. Set num_classes, or the classes in the metainfo of the data set.'
            )


def _classes_of(dataset: Any) -> tuple[str, ...]:
    metainfo = None if isinstance(dataset, Mapping) else getattr(dataset, 'metainfo', None)
    classes = metainfo.get('classes') if isinstance(metainfo, Mapping) else None
    return (classes,) if isinstance(classes, str) else tuple(map(str, classes or ()))


def _unlisted_classes(datasets: list[Any], classes: tuple[str, ...]) -> list[str]:
    """A COCO data set leaves such a class out of its numbering, so its labels cannot name it."""
    for dataset in datasets:
        is_short = len(getattr(dataset, 'cat_ids', classes)) < len(classes)
        if is_short and str(getattr(dataset, 'ann_file', '')).endswith('.json'):
            annotations = load(
                dataset.ann_file, backend_args=getattr(dataset, 'backend_args', None)
            )
            listed = {each['name'] for each in annotations.get('categories', ())}
            return [name for name in classes if name not in listed]
    return []


def _unused_classes(datasets: list[Any], classes: tuple[str, ...]) -> list[str]:
    """Empty too if the annotations hold no labels, as when those are in masks."""
    unseen, has_labels = set(range(len(classes))), False
    for dataset in (each for each in datasets if hasattr(each, 'get_data_info')):
        # Annotations are often sorted by class, and any other order meets all of them soon.
        for index in random.Random(0).sample(range(len(dataset)), len(dataset)):
            labels = _labels_in(dataset.get_data_info(index))
            if labels is None and not has_labels:
                break
            has_labels = True
            unseen.difference_update(labels or ())
            if not unseen:
                return []
    return [classes[label] for label in sorted(unseen)] if has_labels else []


def _labels_in(info: Mapping[str, Any]) -> list[int] | None:
    if 'instances' in info and 'segments_info' not in info:  # Stuff has no instances.
        return [each.get('bbox_label') for each in info['instances']]
    label = info.get('gt_label', info.get('label'))
    if isinstance(label, Integral):
        return [int(label)]
    is_list = isinstance(label, (list, tuple)) and all(isinstance(n, Integral) for n in label)
    return [*label] if is_list else None


def _describe_unused(unused: list[str]) -> str:
    more = f' and {len(unused) - _MOST_NAMED} more' if len(unused) > _MOST_NAMED else ''
    return (
        f'No training annotation has the class {", ".join(map(repr, unused[:_MOST_NAMED]))}{more}. '
        'Check the spelling in metainfo: annotations whose class is not listed there are dropped, '
        'and so are images that have no others.'
    )


def _class_counts(model: nn.Module) -> Iterator[tuple[str, int]]:
    """Those of the outermost heads that have one. A panoptic head counts things and stuff apart."""
    found: list[str] = []
    for name, module in model.named_modules():
        count = vars(module).get('num_classes')
        if 'head' in name and isinstance(count, int) and not name.startswith(tuple(found)):
            found.append(f'{name}.')
            if 'num_stuff_classes' not in vars(module):
                yield name, count
