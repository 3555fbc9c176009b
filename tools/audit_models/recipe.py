"""A family's recipe for two devices, with its model shrunk and synthetic samples."""

from __future__ import annotations

import copy
import functools
from typing import Any

from mmengine import Config

from tools.audit_models.samples import BATCH_SIZE, STEPS, Samples
from tools.audit_models.shrink import CLASSES, Shrinking
from tools.audit_models.special import special_of

# As early in a warmup, since the weights are random.
_LR_SHARE = 0.01
_HOOKS_FOR_THE_PIPELINE = ('PipelineSwitchHook', 'YOLOXModeSwitchHook', 'NumClassCheckHook')
_SIDES = dict(mmpretrain=64, mmdet=96, mmseg=64, mmaction=32, mmyolo=96)
_KEPT = ('default_scope', 'sync_bn', 'find_unused_parameters', 'model_wrapper_cfg')
_TWO_VIEWS = ('BarlowTwins', 'BYOL', 'DenseCL', 'MoCo', 'MoCoV3', 'SimCLR', 'SimSiam', 'SwAV')


def small_recipe(family: str, config: dict, shrinking: Shrinking, fewest: int) -> dict:
    """The recipe's model, optimizer and hooks, for one epoch of two steps with no scheduler."""
    toolbox, special = family.split('/')[0], special_of(family)
    side = special.side or _SIDES[toolbox]
    if toolbox == 'mmseg' and 2 in config['model'].get('backbone', {}).get('dilations', ()):
        side = special.side or 32  # A dilated backbone keeps a larger map.
    model = shrinking.apply(config['model'], side)
    for path, value in special.model.items():
        *parents, name = path.split('.')
        functools.reduce(dict.__getitem__, parents, model)[name] = value
    recipe = {key: config[key] for key in _KEPT if key in config}
    recipe['model'] = model
    if toolbox == 'mmpretrain' and config.get('data_preprocessor'):
        recipe['data_preprocessor'] = dict(config['data_preprocessor'])
        if 'num_classes' in config['data_preprocessor']:
            recipe['data_preprocessor']['num_classes'] = CLASSES
    _scale_caffe_inputs(model)

    samples = {**_samples_for(toolbox, config, side), **special.samples}
    classes = max(_values_of(model, 'num_classes'), default=CLASSES)
    loader = dict(
        batch_size=BATCH_SIZE,
        sampler=dict(type='DefaultSampler', shuffle=False),
        dataset=dict(type=_dotted(Samples), side=side, classes=classes, fewest=fewest, **samples),
    )
    collate = config['train_dataloader'].get('collate_fn')
    if collate and collate['type'] != 'repeat_pseudo_collate':  # That is for repeated samples.
        loader['collate_fn'] = collate
    elif toolbox == 'mmpretrain':  # as its train.py does
        loader['collate_fn'] = dict(type='default_collate')

    optimizers = copy.deepcopy(config['optim_wrapper'])
    for key in ('loss_scale', 'dtype', 'accumulative_counts'):
        optimizers.pop(key, None)
    optimizers['type'] = 'OptimWrapper'
    optimizers['optimizer']['lr'] *= _LR_SHARE
    if 'batch_size_per_gpu' in optimizers['optimizer']:
        optimizers['optimizer']['batch_size_per_gpu'] = BATCH_SIZE

    hooks = [
        {**hook, 'batch_size': BATCH_SIZE} if 'batch_size' in hook else hook
        for hook in config.get('custom_hooks') or []
        if not hook['type'].endswith(_HOOKS_FOR_THE_PIPELINE)
    ]
    return dict(
        recipe,
        train_dataloader=loader,
        optim_wrapper=optimizers,
        train_cfg=dict(by_epoch=True, max_epochs=1),
        custom_hooks=hooks,
        default_hooks=dict(checkpoint=None, logger=None, timer=None),
        visualizer=dict(type='mmengine.Visualizer', vis_backends=[]),
        randomness=dict(seed=0),
    )


def changed(recipe: dict, *, hooks: tuple = (), **settings: Any) -> dict:
    """A copy with more hooks, and with settings whose paths are joined by two underscores."""
    config = Config(copy.deepcopy(recipe))
    config.merge_from_dict({key.replace('__', '.'): value for key, value in settings.items()})
    result = config.to_dict()
    result['custom_hooks'] = [*result['custom_hooks'], *hooks]
    return result


def by_iterations(recipe: dict) -> dict:
    """``auto`` would lower the batch for so short an epoch."""
    return {**recipe, 'train_cfg': dict(by_epoch=False, max_iters=STEPS)}


def _dotted(kind: type) -> str:
    return f'{kind.__module__}.{kind.__name__}'


def _values_of(node: Any, key: str) -> list[Any]:
    if isinstance(node, dict):
        own = [node[key]] if node.get(key) is not None else []
        return own + _values_of([*node.values()], key)
    if isinstance(node, (list, tuple)):
        return [value for item in node for value in _values_of(item, key)]
    return []


def _scale_caffe_inputs(model: dict) -> None:
    """Pixels of up to 128 suit only Caffe's own weights."""
    preprocessor = model.get('data_preprocessor') or {}
    if list(preprocessor.get('std') or ()) == [1, 1, 1]:
        preprocessor['std'] = [58.0] * 3


def _samples_for(toolbox: str, config: dict, side: int) -> dict[str, Any]:
    """The arguments of ``Samples`` that give what the recipe's pipeline gives."""
    model, loader = config['model'], config['train_dataloader']
    if toolbox == 'mmseg':
        return dict(kind='segmentation')
    if toolbox == 'mmyolo':
        return dict(kind='scene', box_type=True, has_masks=False, is_square=True)
    if toolbox == 'mmdet':
        if 'TrackDataPreprocessor' in _values_of(model, 'type'):
            return dict(kind='video_scene')
        if model['type'] == 'SoftTeacher':
            return dict(kind='branches')
        is_square = model['type'] in ('YOLOX', 'SingleStageDetector', 'YOLACT')
        return dict(kind='scene', proposals=model['type'] == 'FastRCNN', is_square=is_square)
    if toolbox == 'mmpretrain':
        if model['type'] in _TWO_VIEWS:
            return dict(kind='image', views=(1, 1))
        return dict(kind='image')
    frames = min(max(_values_of(loader, 'clip_len'), default=1), 8)
    clips = max(_values_of(loader, 'num_clips'), default=1)
    shapes = dict(
        Recognizer2D=(clips, 3, side, side),
        Recognizer3D=(1, 3, frames, side, side),
        RecognizerGCN=(1, 2, 8, 17, 3),
        RecognizerAudio=(1, 1, 32, 40),
    )
    if model['type'] == 'FastRCNN':
        return dict(kind='actors', shape=shapes['Recognizer3D'][1:])
    is_video = model['type'] in ('Recognizer2D', 'Recognizer3D')
    return dict(kind='clip', shape=shapes.get(model['type'], ()), is_video=is_video)
