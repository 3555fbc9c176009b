"""Letting a dataset read a sample in its own way, with the cache in its pipeline's place.

A subclass that skips broken videos, edits the annotation or adds to the result keeps doing so, and
mmengine still draws another sample when a transform rejects one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._video.namespace import Namespace
from mmadapt._video.pipeline.clip_builder import ClipBuilder
from mmadapt._video.pipeline.seeding import seed_stage
from mmadapt._video.pipeline.split import SplitPipeline

_CALLS_PER_READ = 2**20


class Interceptor:
    """Stands for a dataset's pipeline during one read.

    Args:
        namespace: The namespace of the read.
        split: The dataset's split pipeline.
        key: The read's key.
        index: The sample's index in that dataset.
        serve: Gives the clips of a builder and a key, in RGB.

    Attributes:
        served: How many of the dataset's calls the cache has answered.
    """

    def __init__(
        self,
        namespace: Namespace,
        split: SplitPipeline,
        key: SampleKey,
        index: int,
        serve: Callable[[ClipBuilder, SampleKey], Any],
    ) -> None:
        self._pipeline = split.dataset.pipeline
        self._namespace, self._split, self._serve = namespace, split, serve
        self._key, self._index = key, index
        self._reading = False
        self._failure: tuple[Exception, ClipBuilder] | None = None
        self.served = 0

    def read(self) -> Any:
        dataset = self._split.dataset
        # RepeatAugDataset calls the transforms one by one.
        name = 'prepare_data' if self._split.repeats else 'pipeline'
        stand_in = self._prepare_data if self._split.repeats else self
        vars(dataset)[name] = stand_in
        self._reading = True
        try:
            return dataset[self._index]
        except Exception as error:
            # Only here, because the dataset may catch the decoder's own kinds of error.
            if self._failure and self._failure[0] is error:
                raise self._failure[1].error_for(error) from error
            raise
        finally:
            self._reading, self._failure = False, None
            if self._split.repeats:
                del vars(dataset)[name]
            elif dataset.pipeline is self:  # Or else the dataset has switched to another.
                dataset.pipeline = self._pipeline

    def __call__(self, info: dict[str, Any]) -> Any:
        split, namespace, key = self._split, self._namespace, self._key
        if not self._reading or (split.has_own_code and not split.is_current()):
            return self._pipeline(info)
        self.served += 1
        if self.served > 1 or info.get('sample_idx', self._index) != self._index:
            # A replacement, or a second view: it gets draws of its own, and has no record.
            key = key._replace(repeat=-self.served - key.repeat * _CALLS_PER_READ)
        builder = ClipBuilder(split, info, namespace.seed, namespace.format)
        try:
            clips = self._serve(builder, key)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            self._failure = error, builder
            # The replacement that the dataset draws must not depend on how far this one got.
            seed_stage(namespace.seed, key, 'failed')
            raise
        return builder.finish(key, clips)

    def _prepare_data(self, index: int) -> Any:
        dataset = self._split.dataset
        if self._split.has_own_code and not self._split.is_current():
            return type(dataset).prepare_data(dataset, index)
        return self(dataset.get_data_info(index))

    def __getattr__(self, name: str) -> Any:
        if name.startswith('_'):
            raise AttributeError(name)
        return getattr(self._pipeline, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The dataset may give its pipeline other transforms.
        object.__setattr__(self._pipeline if name == 'transforms' else self, name, value)
