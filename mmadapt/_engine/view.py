"""A typed view of a Runner."""

from __future__ import annotations

from dataclasses import dataclass
from logging import Logger
from typing import Any, TypeVar

import torch
from mmengine.dist import get_world_size
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from mmadapt._core.recipe import loader_batch_size
from mmadapt._engine.config import buildable_recipe, read_recipe
from mmadapt._engine.optim import accumulation_of, wrappers_of
from mmadapt._engine.scripted import describe, is_scripted

HookT = TypeVar('HookT')


@dataclass(frozen=True)
class RunnerView:
    """Answers questions about a run. It keeps nothing, so it never goes stale."""

    runner: Runner

    @property
    def logger(self) -> Logger:
        return self.runner.logger

    @property
    def recipe(self) -> dict[str, Any]:
        """A copy of the config, as plain values."""
        return describe(self.runner) if self.is_scripted else read_recipe(self.runner.cfg)

    @property
    def buildable_recipe(self) -> dict[str, Any]:
        """The parts of ``recipe`` from which loaders are built."""
        return describe(self.runner) if self.is_scripted else buildable_recipe(self.runner.cfg)

    @property
    def is_scripted(self) -> bool:
        """Whether a script has built the Runner from objects, and not from a config."""
        return is_scripted(self.runner)

    @property
    def counts_iterations(self) -> bool:
        """Whether the training loop is iteration-based, and so one long epoch."""
        return hasattr(self.runner.train_loop, 'dataloader_iterator')

    @property
    def is_resumed(self) -> bool:
        """Whether the checkpoint that was loaded also set the progress of the run."""
        return bool(self.runner._resume) or self.runner.iter > 0

    @property
    def is_wrapped(self) -> bool:
        """Whether DDP or one of its kin holds the model."""
        return is_model_wrapper(self.runner.model)

    @property
    def bare_model(self) -> Any:
        return unwrap_model(self.runner.model)

    @property
    def device(self) -> torch.device:
        return next(self.runner.model.parameters(), torch.empty(0)).device

    def loader(self, loop: str = 'train') -> DataLoader:
        """The loader of the ``'train'``, ``'val'`` or ``'test'`` loop."""
        return getattr(self.runner, f'{loop}_dataloader')

    @property
    def train_loaders(self) -> list[DataLoader]:
        """The training loader, and those that mmaction2's multi-loader loop reads beside it."""
        return list(getattr(self.runner.train_loop, 'multi_loaders', [self.loader()]))

    @property
    def accumulation(self) -> int:
        """The iterations in one update."""
        return accumulation_of(self.runner.optim_wrapper)

    @property
    def uses_sgd(self) -> bool:
        wrappers = wrappers_of(self.runner.optim_wrapper)
        return any(isinstance(wrapper.optimizer, torch.optim.SGD) for wrapper in wrappers)

    @property
    def updates(self) -> int:
        """The optimizer's steps in the whole run."""
        return -(-self.runner.max_iters // self.accumulation)

    @property
    def global_batch_size(self) -> int:
        """The samples in one update, over all ranks."""
        spec = (
            self.recipe['train_dataloader'] if self.is_scripted else self.runner._train_dataloader
        )
        size = loader_batch_size(spec)
        return size * get_world_size() * self.accumulation

    def hooks(self, kind: type[HookT]) -> list[HookT]:
        return [hook for hook in self.runner.hooks if isinstance(hook, kind)]


def unwrap_model(model: nn.Module) -> Any:
    return model.module if is_model_wrapper(model) else model
