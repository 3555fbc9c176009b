"""Synthetic samples, as each kind of model gets them from its pipeline.

There are two steps of two devices with two samples each. In the first, one device has more boxes
than the caps allow and the other few. In the second, one device has a single box and the other has
none, so that the floors under the losses' divisors act. The devices also differ in their padding,
and in their share of ignored pixels.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData, PixelData

from tools.audit_models.shrink import CLASSES

DEVICES, BATCH_SIZE, STEPS = 2, 2, 2
# DefaultSampler deals the even samples to the first device.
_INSTANCES = (6, 2, 4, 1, 1, 0, 0, 0)
_IGNORED_SHARE = (0.0, 0.5, 0.1, 0.7, 0.3, 0.0, 0.6, 0.1)


class Samples(torch.utils.data.Dataset):
    """Each sample is a function of its index.

    Args:
        kind: The method that makes one.
        side: The longer side of an image.
        classes: The labels lie below this.
        pads_alike: Give every device's batch the same padded shape.
        is_square: Give all images one shape, as a pipeline that pads or crops does.
        fewest: The fewest instances in an image.
        device_by_device: Order the samples so that one process meets the devices' batches in turn.
        options: For that method.
    """

    def __init__(
        self,
        kind: str,
        side: int,
        classes: int,
        pads_alike: bool = False,
        is_square: bool = False,
        fewest: int = 0,
        device_by_device: bool = False,
        **options: Any,
    ) -> None:
        self._kind, self._side, self._classes = kind, side, classes
        self._pads_alike, self._fewest, self._options = pads_alike, fewest, options
        self._order = (0, 2, 1, 3, 4, 6, 5, 7) if device_by_device else range(len(self))
        self._is_square = is_square
        self.metainfo: dict[str, Any] = {}

    def __len__(self) -> int:
        return DEVICES * BATCH_SIZE * STEPS

    def __getitem__(self, index: int) -> dict:
        index = self._order[index]
        self._random = np.random.default_rng(index)
        return getattr(self, self._kind)(index, **self._options)

    def get_data_info(self, index: int) -> dict:
        if self._kind not in ('scene', 'video_scene', 'branches'):
            return {}
        height, width = self._shape(index)
        return dict(height=height, width=width, instances=[{}] * self._count(index))

    def _count(self, index: int) -> int:
        return max(_INSTANCES[index], self._fewest)

    def _shape(self, index: int) -> tuple[int, int]:
        long, short = self._side, self._side if self._is_square else self._side - 32
        if index == 3 and not self._pads_alike:
            return short, short
        return (long, short) if index % 4 in (0, 3) else (short, long)

    def _pixels(self, *shape: int) -> torch.Tensor:
        """Noise with a brightness and a contrast of its own, which BatchNorm's statistics show."""
        mean, spread = self._random.uniform(60, 190), self._random.uniform(20, 60)
        return torch.from_numpy(self._random.normal(mean, spread, shape).clip(0, 255)).byte()

    def _floats(self, *shape: int) -> torch.Tensor:
        return (self._pixels(*shape).float() - 128) / 64

    def _boxes(self, count: int, height: int, width: int) -> torch.Tensor:
        extent = np.array([width, height])
        sizes = self._random.uniform(0.3, 0.7, (count, 2)) * extent
        corners = self._random.uniform(0, 1, (count, 2)) * (extent - 1 - sizes)
        return torch.from_numpy(np.hstack([corners, corners + sizes])).float()

    def _label_map(self, index: int, height: int, width: int, classes: int) -> torch.Tensor:
        coarse = torch.from_numpy(self._random.integers(0, classes - index % 3, (1, 4, 4)))
        labels = coarse.repeat_interleave(height // 4, 1).repeat_interleave(width // 4, 2)
        labels[:, : int(_IGNORED_SHARE[index] * height)] = 255
        return labels

    def image(self, index: int, channels: int = 3, views: tuple = (), mask: tuple = ()) -> dict:
        from mmpretrain.structures import DataSample

        sample = DataSample(metainfo=dict(num_classes=self._classes, sample_idx=index))
        sample.set_gt_label(index % self._classes)
        if mask:
            order = self._random.permutation(int(np.prod(mask))).reshape(mask)
            sample.set_mask(torch.from_numpy(order < order.size // 2).long())
        sides = [int(share * self._side) for share in views or [1]]
        inputs = [self._pixels(channels, side, side) for side in sides]
        return dict(inputs=inputs if views else inputs[0], data_samples=sample)

    def scene(
        self,
        index: int,
        proposals: bool = False,
        box_type: bool = False,
        has_masks: bool = True,
        semantic_classes: int = CLASSES,
    ) -> dict:
        from mmdet.structures import DetDataSample
        from mmdet.structures.bbox import HorizontalBoxes
        from mmdet.structures.mask import BitmapMasks

        height, width = shape = self._shape(index)
        boxes = self._boxes(self._count(index), height, width)
        masks = np.zeros((len(boxes), height, width), np.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist()):
            mask[top:bottom, left:right] = 1
        metainfo = dict(img_id=index, img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
        sample = DetDataSample(metainfo=metainfo)
        sample.gt_instances = InstanceData(
            bboxes=HorizontalBoxes(boxes) if box_type else boxes,
            labels=torch.from_numpy(self._random.integers(0, self._classes, len(boxes))),
        )
        sample.ignored_instances = sample.gt_instances[:0]
        if has_masks:
            sample.gt_instances.masks = BitmapMasks(masks, height, width)
            labels = self._label_map(index, height, width, semantic_classes)
            sample.gt_sem_seg = PixelData(sem_seg=labels)
        if proposals:
            sample.proposals = InstanceData(bboxes=self._boxes(8, height, width))
        return dict(inputs=self._pixels(3, height, width), data_samples=sample)

    def video_scene(self, index: int) -> dict:
        from mmdet.structures import TrackDataSample

        frames = [self.scene(index) for _ in range(2)]
        sample = TrackDataSample(metainfo=dict(key_frames_inds=[0], ref_frames_inds=[1]))
        sample.video_data_samples = [frame['data_samples'] for frame in frames]
        for frame in sample.video_data_samples:
            frame.gt_instances.instances_ids = torch.arange(len(frame.gt_instances))
            del frame.gt_sem_seg
        return dict(inputs=torch.stack([frame['inputs'] for frame in frames]), data_samples=sample)

    def branches(self, index: int) -> dict:
        parts = {name: self.scene(index) for name in ('sup', 'unsup_teacher', 'unsup_student')}
        for part in parts.values():
            part['data_samples'].set_metainfo(dict(homography_matrix=np.eye(3, dtype=np.float32)))
        return {key: {name: part[key] for name, part in parts.items()} for key in parts['sup']}

    def segmentation(self, index: int) -> dict:
        from mmseg.structures import SegDataSample

        shape = (self._side, self._side)
        sample = SegDataSample(metainfo=dict(img_shape=shape, ori_shape=shape))
        labels = self._label_map(index, *shape, max(self._classes, 4))
        labels[labels != 255] %= self._classes
        sample.gt_sem_seg = PixelData(data=labels)
        sample.gt_edge_map = PixelData(data=(labels != labels.roll(2, 2)).long())
        return dict(inputs=self._pixels(3, *shape), data_samples=sample)

    def clip(self, index: int, shape: tuple, is_video: bool = True) -> dict:
        from mmaction.structures import ActionDataSample

        sample = ActionDataSample()
        sample.set_gt_label(index % self._classes)
        inputs = self._pixels(*shape) if is_video else self._floats(*shape)
        return dict(inputs=inputs, data_samples=sample)

    def actors(self, index: int, shape: tuple) -> dict:
        from mmaction.structures import ActionDataSample

        sample = ActionDataSample(metainfo=dict(img_shape=shape[-2:]))
        boxes = self._boxes(max(self._count(index), 1), *shape[-2:])
        labels = torch.from_numpy(self._random.random((len(boxes), self._classes)) < 0.5).float()
        labels[:, 0], labels[:, 1] = 0, 1
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        sample.proposals = InstanceData(bboxes=boxes + 0.25)
        return dict(inputs=self._pixels(*shape), data_samples=sample)
