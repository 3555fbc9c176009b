"""A namespace: one dataset, seen through one pipeline, seed and format."""

from __future__ import annotations

import os
import platform
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any

from mmadapt._engine.datasets import leaf_datasets, locate_sample
from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._state.rng import preserve_rng
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.pipeline.json_values import digest
from mmadapt._video.pipeline.proxy import encoder_options
from mmadapt._video.pipeline.seeding import seed_stage
from mmadapt._video.pipeline.split import SplitPipeline, UnsupportedPipelineError
from mmadapt._video.storage import record
from mmadapt._video.storage.formats import Format

_LANDMARKS = 16


@dataclass(eq=False)
class Namespace:
    """What a run reads from a dataset. Runs with equal namespaces can use each other's records.

    Args:
        dataset: The loader's dataset, wrappers included.
        seed: The run's seed.
        format: How frames are stored.
        once: Whether one record serves every epoch, as in validation.
        match_stock: Whether stock's frames are wanted even where they are the wrong ones.

    Attributes:
        splits: The pipeline of each dataset under the wrappers, or None if it is read as it is.
        obstacles: Why those are.
        videos: The length of those datasets that are cached, without the wrappers' repeats.
        family: What the name would be without a seed.
        name: The name of the namespace's folder. Proxies' depends on neither data nor seed.
    """

    dataset: Any
    seed: int
    format: Format
    _: KW_ONLY
    once: bool = False
    match_stock: bool = False

    @preserve_rng()  # A dataset may draw while it gives an annotation.
    def __post_init__(self) -> None:
        once, format = self.once, self.format
        self.size = len(self.dataset)
        self.splits: list[SplitPipeline | None] = []
        self.obstacles: list[str] = []
        for leaf in leaf_datasets(self.dataset):
            try:
                self.splits.append(SplitPipeline(leaf, once=once, match_stock=self.match_stock))
            except UnsupportedPipelineError as error:
                self.splits.append(None)
                self.obstacles.append(str(error))
        splits = list(filter(None, self.splits))
        self.videos = min(self.size, sum(len(split.dataset) for split in splits))
        self.family = digest(self._fingerprint()) if splits else ''
        self.name = f'val-{self.family}' if once else f'train-{digest([self.family, self.seed])}'
        if format.traits.makes_proxies:
            kinds = sorted({digest(split.proxy_fingerprint) for split in splits})
            self.name = f'proxy-{digest([record.VERSION, encoder_options(format.quality), kinds])}'

    def _fingerprint(self) -> list[Any]:
        # Each record names its own video and annotation. These few names only keep different
        # datasets in different folders, wherever each machine mounts them.
        landmarks = []
        for index in range(0, self.size, self.size // _LANDMARKS + 1):
            leaf, inner = locate_sample(self.dataset, index)
            if split := self.splits[leaf]:
                landmarks.append(os.path.basename(split.dataset.get_data_info(inner)['filename']))
        backends = [split.backend for split in self.splits if split]
        libraries = {'av', 'cv2', *(each.library for each in backends if each.is_installed)}
        return [
            [record.VERSION, self.format, self.size, landmarks],
            [split and split.fingerprint for split in self.splits],
            # The reader of a record converts its colours, and must do so as the writer would.
            [platform.machine(), {name: import_module(name).__version__ for name in libraries}],
            import_module('mmcv.image.io').imread_backend,
        ]

    def locate(self, key: SampleKey) -> tuple[SplitPipeline | None, int]:
        """The pipeline of a sample's dataset, unless that is read as it is, and its index there."""
        seed_stage(self.seed, key, 'annotation')
        leaf, index = locate_sample(self.dataset, key.sample)
        return self.splits[leaf], index

    def builder(self, key: SampleKey) -> ClipBuilder | None:
        split, index = self.locate(key)
        if split is None:
            return None
        return ClipBuilder(split, split.dataset.get_data_info(index), self.seed, self.format)
