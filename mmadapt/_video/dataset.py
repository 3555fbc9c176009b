"""The dataset that the loader sees in place of the user's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from mmadapt._engine.keyed_loader import SampleKey
from mmadapt._loading.allocator import keep_freed_memory
from mmadapt._state.rng import preserve_rng
from mmadapt._video.cache import SampleCache


class CachedDataset(Dataset):
    """Answers a ``SampleKey`` from the cache. Anything else goes to the original."""

    cache: SampleCache

    def __init__(self, cache: SampleCache) -> None:
        vars(self)['cache'] = cache

    def __len__(self) -> int:
        return len(self.cache.namespace.dataset)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, SampleKey):
            return self.cache.namespace.dataset[key]
        if get_worker_info():
            keep_freed_memory()
            return self.cache.sample(key)
        with preserve_rng():  # With no workers, the generators are the model's too.
            return self.cache.sample(key)

    def __getattr__(self, name: str) -> Any:
        if name == 'cache' or name.startswith('__'):
            raise AttributeError(name)
        return getattr(self.cache.namespace.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.cache.namespace.dataset, name, value)

    def before_pass(self) -> None:
        """Look at the pipeline again: a hook may have changed it since the last pass."""
        cache = self.cache
        cache.namespace = replace(cache.namespace)
        cache.budget.job.use(cache.namespace.name, cache.namespace.family)
