"""``--tta``: the config's test-time augmentation, or the default of its toolbox's test.py."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmengine.config import Config, ConfigDict

from mmadapt._cli.config import toolbox_of
from mmadapt._core.errors import AdaptError

_DEFAULT_MODELS: dict[str, dict[str, Any]] = {
    'mmpretrain': dict(type='mmpretrain.AverageClsScoreTTA'),
    'mmdet': dict(
        type='DetTTAModel',  # mmdet registers it with mmengine, so it takes no scope.
        tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100),
    ),
}
# DetTTAModel needs the last two to flip the boxes back.
_DET_META = 'img_id img_path ori_shape img_shape scale_factor flip flip_direction'


def enable_tta(cfg: Config) -> None:
    toolbox = toolbox_of(cfg)
    missing = [key for key in ('tta_model', 'tta_pipeline') if not cfg.get(key)]
    if missing and toolbox not in _DEFAULT_MODELS:
        raise AdaptError(
            f'--tta needs {" and ".join(missing)} in the config. '
            'Only mmpretrain and mmdet have defaults.'
        )
    cfg.model = ConfigDict(cfg.get('tta_model') or _DEFAULT_MODELS[toolbox], module=cfg.model)
    for dataset in _innermost(cfg.test_dataloader.dataset):
        dataset['pipeline'] = cfg.get('tta_pipeline') or _with_flips(dataset['pipeline'], toolbox)


def _innermost(dataset: Any) -> Iterator[Any]:
    if 'dataset' in dataset or 'datasets' in dataset:
        for inner in dataset.get('datasets') or [dataset['dataset']]:
            yield from _innermost(inner)
    else:
        yield dataset


def _with_flips(pipeline: list[Any], toolbox: str) -> list[Any]:
    *steps, pack = pipeline
    if toolbox == 'mmdet':
        pack = dict(type='mmdet.PackDetInputs', meta_keys=tuple(_DET_META.split()))
    flip = 'mmdet.RandomFlip' if toolbox == 'mmdet' else 'RandomFlip'
    flips = [dict(type=flip, prob=1.0), dict(type=flip, prob=0.0)]
    return [*steps, dict(type='TestTimeAug', transforms=[flips, [pack]])]
