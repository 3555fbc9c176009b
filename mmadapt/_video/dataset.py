"""The dataset that the loader sees in place of the user's."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from mmadapt._engine.rng import preserve_rng
from mmadapt._engine.visits import Visit
from mmadapt._video.supply import Supply
from mmadapt._video.view import View


class CachedDataset(Dataset):
    """Answers a ``Visit`` from the cache. A plain index, and any attribute, go to the original."""

    supply: Supply

    def __init__(self, supply: Supply) -> None:
        vars(self)['supply'] = supply

    def __len__(self) -> int:
        return len(self.supply.view.dataset)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, Visit):
            return self.supply.view.dataset[key]
        # With no workers, the generators are the model's too.
        with nullcontext() if get_worker_info() else preserve_rng():
            return self.supply.sample(key)

    def __getattr__(self, name: str) -> Any:
        if name == 'supply' or name.startswith('__'):
            raise AttributeError(name)
        return getattr(self.supply.view.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.supply.view.dataset, name, value)

    def before_pass(self) -> None:
        """Look at the pipeline again: a hook may have changed it since the last pass."""
        supply, old = self.supply, self.supply.view
        with preserve_rng():
            supply.view = View(old.dataset, old.seed, old.format, once=old.once)
        supply.budget.job.use(supply.view.name, supply.view.family)
