"""Finding the blocks of a model, and running one again as it ran before."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from mmadapt import _torch
from mmadapt._state.backup import ModuleBackup
from mmadapt._state.gradient_hooks import GradientHooks
from mmadapt._state.rng import RngState, preserve_rng
from mmadapt._state.tensors import checksums, has_checksum

# A block's activations are all alive while it is recomputed, so it must not be most of the model.
_MOST_LAYERS = 16
_LISTS = (nn.Sequential, nn.ModuleList)


def find_blocks(model: nn.Module, share: float) -> list[nn.Module]:
    """The modules whose calls may be recomputed, among the first ``share`` of the trained layers.

    These are residual blocks, transformer layers and ``ConvModule``s, the layers inside them, and
    those between them. The first layers come first since their activations live longest, and are
    the largest in most models.
    """
    found: list[tuple[nn.Module, int]] = []
    trained = 0

    def visit(module: nn.Module) -> float:
        """The count of its layers, or infinity if it must not be run again as a whole."""
        nonlocal trained
        state, start = vars(module), trained
        if isinstance(module, torch.jit.ScriptModule) or state.get('with_cp'):
            return torch.inf
        trained += any(p is not None and p.requires_grad for p in state[_torch.PARAMETERS].values())
        children = [child for child in state[_torch.MODULES].values() if child is not None]
        layers = sum(map(visit, children)) or 1
        if _is_stack(module, children):
            return torch.inf
        # A Sequential's children are chained anyway, in runs that suit their sizes.
        if layers <= _MOST_LAYERS and module is not model and type(module) not in _LISTS:
            found.append((module, start))
        # A module's own hooks lie outside its forward, but its parent would fire them again.
        return torch.inf if any(state[hooks] for hooks in _torch.FORWARD_HOOKS) else layers

    visit(model)
    return list(dict.fromkeys(m for m, start in found if share >= 1 or start < share * trained))


def _is_stack(module: nn.Module, children: list[nn.Module]) -> bool:
    """Whether it is a list that repeats one kind of block."""
    if not isinstance(module, _LISTS):
        return False
    kinds = [type(child) for child in children if vars(child)[_torch.MODULES]]
    return len(set(kinds)) < len(kinds)


def map_tensors(function: Callable[[Any], Any], node: Any, leaf: type = torch.Tensor) -> Any:
    """A copy of nested lists, tuples and dicts, with ``function`` applied to each ``leaf``."""
    if isinstance(node, leaf):
        return function(node)
    if type(node) in (list, tuple):
        return type(node)(map_tensors(function, item, leaf) for item in node)
    if type(node) is dict:
        return {key: map_tensors(function, item, leaf) for key, item in node.items()}
    return node


def leaves_of(node: Any) -> list[Any]:
    if type(node) in (list, tuple, dict):
        items = node.values() if type(node) is dict else node
        return list(itertools.chain.from_iterable(map(leaves_of, items)))
    return [node]


class BlockState:
    """What a block's forward pass reads beside its arguments, as of construction."""

    def __init__(self, block: nn.Module) -> None:
        self._block, self._backup, self._rng = block, ModuleBackup(block), RngState()
        self._weights = [p for p in self._backup.parameters if p.requires_grad and has_checksum(p)]
        self._checksums = self._sum_weights()
        self._versions = [*map(_torch.version_of, self._weights)]
        devices = ('cpu', 'cuda') if torch.cuda.is_initialized() else ('cpu',)
        self._autocast = {device: _torch.autocast_dtype(device) for device in devices}

    def _sum_weights(self) -> torch.Tensor:
        groups = itertools.groupby(self._weights, lambda each: (each.dtype, each.device))
        return checksums([_torch.concatenate_flat([p.data for p in group]) for _, group in groups])

    def weights_then_and_now(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The checksums of the trained parameters, of which there is no copy."""
        return self._checksums, self._sum_weights()

    def may_be_revisited(self, waits: bool) -> bool:
        """Unless it ``waits`` for the device, it misses a write to a weight's ``.data``."""
        versions = [*map(_torch.version_of, self._weights)]
        if not self._backup.is_complete or versions != self._versions:
            return False
        return not waits or torch.equal(*self.weights_then_and_now())

    @contextmanager
    def revisited(self) -> Iterator[bool]:
        """Go back to that state for a while. Yields whether all of it could be put back."""
        present = ModuleBackup(self._block)
        with ExitStack() as stack:
            stack.enter_context(preserve_rng())
            # Autograd may have saved a buffer that the block now writes to for the second time.
            for tensor in {*present.tensors, *self._backup.tensors}:
                if not tensor.is_inference():
                    stack.enter_context(_torch.version_preserved(tensor))
            stack.callback(present.restore)
            self._rng.restore()
            for device, dtype in self._autocast.items():
                stack.enter_context(
                    torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)
                )
            stack.callback(GradientHooks(self._backup.parameters).restore)
            yield not self._backup.try_to_restore()
