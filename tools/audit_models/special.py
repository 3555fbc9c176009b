"""What the general rules cannot know about single families."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Special:
    """The exceptions for one family.

    Attributes:
        config: A pattern for its file, where the smallest one lacks what the family is known for.
        model: Settings of the model by their dotted paths, which are set after it has been shrunk.
        samples: Arguments of ``Samples``.
        side: The images' longer side.
        summed: Why its loss is a sum over the batch, as read in its source.
        left_out: Why it cannot be trained, where its own error would not say.
    """

    config: str = '*.py'
    model: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)
    side: int | None = None
    summed: str = ''
    left_out: str = ''


_AVA = Special(model={'roi_head.bbox_head.topk': (1,)})
_BY_BATCH = 'Its head multiplies the loss by the number of images'
_NEEDS_BERT = Special(left_out='It needs BERT, which is a download')
_NO_SAMPLES = Special(left_out='The audit has no synthetic samples of its kind')
_PANOPTIC = Special(samples=dict(semantic_classes=7))
_DALL_E = {
    'target_generator.n_hid': 8,
    'target_generator.n_blk_per_group': 1,
    'target_generator.vocab_size': 5,
}
_MVIT = {
    'backbone.arch': dict(embed_dims=12, num_layers=4, num_heads=1, downscale_indices=[1, 2, 3])
}
_HRNET = {
    f'stage{n}': dict(
        num_modules=1,
        num_branches=n,
        block='BASIC' if n > 1 else 'BOTTLENECK',
        num_blocks=(1,) * n,
        num_channels=(18, 36, 72, 144)[:n] if n > 1 else (64,),
    )
    for n in (1, 2, 3, 4)
}

_SPECIAL = {
    'mmpretrain/beit': Special(
        model={'head.num_embed': 5, **_DALL_E}, samples=dict(views=(1, 0.5), mask=(4, 4))
    ),
    'mmpretrain/beitv2': Special(
        model={
            'backbone.out_indices': [-2, -1],
            'head.num_embed': 5,
            'target_generator.num_embed': 5,
        },
        samples=dict(views=(1, 1), mask=(4, 4)),
    ),
    'mmpretrain/cae': Special(
        model={**_DALL_E, 'neck.regressor_depth': 2}, samples=dict(views=(1, 0.5), mask=(4, 4))
    ),
    'mmpretrain/conformer': Special(
        model={'backbone.arch': dict(embed_dims=48, channel_ratio=1, num_heads=6, depths=3)}
    ),
    'mmpretrain/densenet': Special(model={'head.in_channels': 8}),
    'mmpretrain/efficientformer': Special(model={'head.distillation': False}, side=224),
    'mmpretrain/hivit': Special(
        model={
            'backbone.arch': dict(embed_dims=48, depths=[1, 1, 7], num_heads=6),
            'backbone.out_indices': [6],
        }
    ),
    'mmpretrain/hrnet': Special(model={'backbone.extra': _HRNET}),
    'mmpretrain/inception_v3': Special(side=112),
    'mmpretrain/lenet': Special(side=32, samples=dict(channels=1)),
    'mmpretrain/levit': Special(model={'head.distillation': False}),
    'mmpretrain/maskfeat': Special(side=224, samples=dict(mask=(14, 14))),
    'mmpretrain/mff': Special(model={'backbone.out_indices': [0, 1]}),
    'mmpretrain/mixmim': Special(side=224),
    'mmpretrain/mocov3': Special('*resnet50*'),
    'mmpretrain/mvit': Special(model=_MVIT),
    'mmpretrain/replknet': Special('*XL*'),
    # With channels that its share sets do not divide, it would deal them out across samples.
    'mmpretrain/repmlp': Special(
        model={
            'backbone.arch': dict(
                channels=[8, 16, 32, 64], depths=[1] * 4, sharesets_nums=[1, 4, 8, 16]
            ),
            'head.in_channels': 64,
        }
    ),
    'mmpretrain/simmim': Special(samples=dict(mask=(16, 16))),
    'mmpretrain/spark': Special('*resnet50*'),
    'mmpretrain/swav': Special(
        model={'head.loss.num_crops': [2, 1]}, samples=dict(views=(1, 1, 0.5))
    ),
    'mmpretrain/vgg': Special('vgg11bn*', side=224),
    'mmpretrain/vig': Special(side=224),
    'mmaction/detection/acrn': _AVA,
    'mmaction/detection/slowfast': _AVA,
    'mmaction/detection/slowonly': _AVA,
    'mmaction/detection/videomae': Special(
        model={**_AVA.model, 'backbone.depth': 2, 'backbone.num_frames': 8}
    ),
    'mmaction/recognition/c3d': Special(
        model={'backbone.out_dim': 2048}, samples=dict(shape=(1, 3, 16, 32, 32))
    ),
    'mmaction/recognition/mvit': Special(model=_MVIT),
    'mmdet/mask2former': _PANOPTIC,
    'mmdet/maskformer': _PANOPTIC,
    'mmdet/panoptic_fpn': _PANOPTIC,
    'mmdet/cascade_rpn': Special('*faster-rcnn*'),
    'mmdet/centernet': Special('centernet_r18_*'),  # centernet-update fails on several ranks
    'mmdet/dcn': Special('faster-rcnn_r50-dconv*'),
    'mmdet/dcnv2': Special('faster-rcnn_r50-mdconv*'),
    'mmdet/ddod': Special(
        model={'neck.num_outs': 3, 'bbox_head.anchor_generator.strides': [8, 16, 32]}, side=128
    ),
    'mmdet/detectors': Special('cascade-rcnn_r50-rfp*'),
    'mmdet/fpg': Special('retina*', model={'neck.paths': ['bu'] * 2}, side=128),
    'mmdet/gcnet': Special('mask-rcnn_r50-syncbn-gcb-r4*'),
    'mmdet/guided_anchoring': Special('ga-faster*'),
    'mmdet/hrnet': Special('fcos*'),
    'mmdet/libra_rcnn': Special('libra-faster*'),
    'mmdet/nas_fpn': Special('*nasfpn*', side=128),
    'mmdet/regnet': Special('retinanet*800MF*'),
    'mmdet/res2net': Special('faster*'),
    'mmdet/rtmdet': Special('rtmdet_l_8xb32*', samples=dict(has_masks=False)),
    'mmyolo/rtmdet': Special('rtmdet_s_syncbn*'),
    'mmyolo/yolov5': Special('yolov5_s-v61_syncbn_fast_8xb16*', summed=_BY_BATCH),
    'mmyolo/yolov7': Special('yolov7_l_syncbn*', summed=_BY_BATCH),
    'mmyolo/yolov8': Special('yolov8_s_syncbn*', summed=_BY_BATCH),
    'mmyolo/yolov6': Special('yolov6_s_syncbn*300e*'),
    'mmyolo/ppyoloe': Special('ppyoloe_plus_s_fast_8xb8*', side=128),
    'mmyolo/yolox': Special('yolox_s_fast_8xb8*'),
    'mmdet/yolox': Special('yolox_l_*'),
    'mmdet/strongsort': Special('yolox_x*mot17*'),
    'mmdet/ssd': Special('ssdlite*'),
    'mmdet/grounding_dino': _NEEDS_BERT,
    'mmdet/mm_grounding_dino': _NEEDS_BERT,
    'mmdet/simple_copy_paste': Special(left_out='It has an operator that mmcv lacks on the CPU'),
    'mmaction/recognition/uniformerv2': Special(model={'backbone.clip_pretrained': False}),
    'mmaction/skeleton/posec3d': Special(
        'slowonly*gym-keypoint*', samples=dict(shape=(1, 17, 8, 32, 32), is_video=False)
    ),
    'mmdet/reid': _NO_SAMPLES,
    'mmaction/localization/bmn': _NO_SAMPLES,
    'mmaction/localization/bsn': _NO_SAMPLES,
    'mmaction/localization/tcanet': _NO_SAMPLES,
    'mmaction/recognition/omnisource': _NO_SAMPLES,
    'mmaction/detection/lfb': Special(left_out='It needs a feature bank, which is a download'),
    'mmyolo/deploy': Special(summed=_BY_BATCH),
    'mmdet/yolo': Special('*mobilenetv2*320*', summed="YOLOV3Head's losses have reduction='sum'"),
    'mmseg/bisenetv2': Special('*ohem*'),
}


def special_of(family: str) -> Special:
    return _SPECIAL.get(family, Special())
