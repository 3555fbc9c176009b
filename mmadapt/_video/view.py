"""A view: one dataset, seen through one pipeline, seed and format."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from mmadapt._engine.visits import Visit
from mmadapt._engine.wrappers import leaf_datasets, locate_sample
from mmadapt._video import record
from mmadapt._video.fields import digest
from mmadapt._video.maker import Maker
from mmadapt._video.recipe import Recipe, UnsupportedPipelineError
from mmadapt._video.streams import start_stream

_LANDMARKS = 16


class View:
    """What a run reads from a dataset. Runs with equal views can use each other's records.

    Args:
        dataset: The loader's dataset, wrappers included.
        seed: The run's seed.
        format: How frames are stored.
        once: Whether one record serves every epoch, as in validation.

    Attributes:
        recipes: For each dataset under the wrappers, its recipe, or None if it is read as it is.
        obstacles: Why those are.
        family: What the name would be without a seed.
        name: The name of the view's folder.
    """

    def __init__(self, dataset: Any, seed: int, format: str, *, once: bool = False) -> None:
        self.dataset, self.seed, self.format, self.once = dataset, seed, format, once
        self.size = len(dataset)
        self.recipes: list[Recipe | None] = []
        self.obstacles: list[str] = []
        for leaf in leaf_datasets(dataset):
            try:
                self.recipes.append(Recipe(leaf, once=once))
            except UnsupportedPipelineError as error:
                self.recipes.append(None)
                self.obstacles.append(str(error))
        self.family = digest(self._fingerprint()) if any(self.recipes) else ''
        self.name = f'val-{self.family}' if once else f'train-{digest([self.family, seed])}'

    def _fingerprint(self) -> list[Any]:
        # Each record names its own video and annotation. These few names only keep different
        # datasets in different folders, wherever each machine mounts them.
        landmarks = []
        for index in range(0, self.size, self.size // _LANDMARKS + 1):
            leaf, inner = locate_sample(self.dataset, index)
            if recipe := self.recipes[leaf]:
                landmarks.append(os.path.basename(recipe.dataset.get_data_info(inner)['filename']))
        return [
            [record.VERSION, self.format, self.size, landmarks],
            [recipe and recipe.fingerprint for recipe in self.recipes],
            [import_module(name).__version__ for name in ('cv2', 'decord')],
            import_module('mmcv.image.io').imread_backend,
        ]

    def maker(self, visit: Visit) -> Maker | None:
        """The maker of a sample, or None if its dataset has no recipe."""
        start_stream(self.seed, visit, 'annotation')
        leaf, index = locate_sample(self.dataset, visit.sample)
        recipe = self.recipes[leaf]
        if recipe is None:
            return None
        return Maker(recipe, recipe.dataset.get_data_info(index), self.seed, self.format)

    def pack(self, maker: Maker, visit: Visit, clips: list[record.Clip]) -> Any:
        identity = {**self._identity(maker, visit), **maker.source.identity()}
        return record.pack(clips, identity, self.format)

    def accepts(self, maker: Maker, visit: Visit, found: record.Record) -> bool:
        """Whether ``found`` is this visit's sample, made from the video as it is now."""
        expected = self._identity(maker, visit)
        return expected.items() <= found.identity.items() and maker.source.made(found.identity)

    def _identity(self, maker: Maker, visit: Visit) -> dict[str, str]:
        return dict(key=f'{self.name}/{visit.epoch}/{visit.sample}', annotation=maker.annotation)
