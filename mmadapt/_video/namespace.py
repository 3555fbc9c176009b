"""A namespace: one dataset, seen through one pipeline, seed and format."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from mmadapt._engine.datasets import leaf_datasets, locate_sample
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.pipeline.json_values import digest
from mmadapt._video.pipeline.seeding import seed_stage
from mmadapt._video.pipeline.split import SplitPipeline, UnsupportedPipelineError
from mmadapt._video.storage import record
from mmadapt._video.storage.formats import Format

_LANDMARKS = 16


class Namespace:
    """What a run reads from a dataset. Runs with equal namespaces can use each other's records.

    Args:
        dataset: The loader's dataset, wrappers included.
        seed: The run's seed.
        format: How frames are stored.
        once: Whether one record serves every epoch, as in validation.

    Attributes:
        splits: The pipeline of each dataset under the wrappers, or None if it is read as it is.
        obstacles: Why those are.
        family: What the name would be without a seed.
        name: The name of the namespace's folder.
    """

    def __init__(self, dataset: Any, seed: int, format: Format, *, once: bool = False) -> None:
        self.dataset, self.seed, self.format, self.once = dataset, seed, format, once
        self.size = len(dataset)
        self.splits: list[SplitPipeline | None] = []
        self.obstacles: list[str] = []
        for leaf in leaf_datasets(dataset):
            try:
                self.splits.append(SplitPipeline(leaf, once=once))
            except UnsupportedPipelineError as error:
                self.splits.append(None)
                self.obstacles.append(str(error))
        self.family = digest(self._fingerprint()) if any(self.splits) else ''
        self.name = f'val-{self.family}' if once else f'train-{digest([self.family, seed])}'

    def _fingerprint(self) -> list[Any]:
        # Each record names its own video and annotation. These few names only keep different
        # datasets in different folders, wherever each machine mounts them.
        landmarks = []
        for index in range(0, self.size, self.size // _LANDMARKS + 1):
            leaf, inner = locate_sample(self.dataset, index)
            if split := self.splits[leaf]:
                landmarks.append(os.path.basename(split.dataset.get_data_info(inner)['filename']))
        return [
            [record.VERSION, self.format.name, self.size, landmarks],
            [split and split.fingerprint for split in self.splits],
            [import_module(name).__version__ for name in ('cv2', 'decord')],
            import_module('mmcv.image.io').imread_backend,
        ]

    def builder(self, key: SampleKey) -> ClipBuilder | None:
        """The builder of a sample, or None if its dataset is read as it is."""
        seed_stage(self.seed, key, 'annotation')
        leaf, index = locate_sample(self.dataset, key.sample)
        split = self.splits[leaf]
        if split is None:
            return None
        return ClipBuilder(split, split.dataset.get_data_info(index), self.seed, self.format)

    def pack(self, builder: ClipBuilder, key: SampleKey, clips: list[record.Clip]) -> Any:
        identity = {**self._identity(builder, key), **builder.source.identity()}
        return record.pack(clips, identity, self.format)

    def accepts(self, builder: ClipBuilder, key: SampleKey, found: record.Record) -> bool:
        """Whether ``found`` is this key's sample, made from the video as it is now."""
        expected = self._identity(builder, key)
        return expected.items() <= found.identity.items() and builder.source.made(found.identity)

    def _identity(self, builder: ClipBuilder, key: SampleKey) -> dict[str, str]:
        return dict(key=f'{self.name}/{key.epoch}/{key.sample}', annotation=builder.annotation)
