"""Weights under which every part of a model acts, as those of a trained model do.

At its initial weights a model hides much: residual branches start at zero, every class has the same
score, and no pixel or box passes a threshold.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from tools.audit_models.shrink import CLASSES

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_CONFIDENT_SPREAD = 3.0


class WeightsHook(Hook):
    """Scales each layer to a spread of 1 on the first batch, and the class scores to one of 3."""

    def __init__(self, path: str) -> None:
        self._path = path

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter:
            return
        model = runner.model
        # A queue's pointer must stay a multiple of the global batch.
        counters = {
            n: b.clone() for n, b in model.state_dict().items() if not b.is_floating_point()
        }
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.numel() and weight.abs().max() < 1e-3 and 'bias' not in name:
                    weight.normal_(0.5 if weight.ndim < 2 else 0, 0.05)
            pending = {}

            def scale(layer: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
                pending.pop(layer).remove()
                is_scores = len(layer.weight) in (CLASSES, CLASSES + 1) or layer in named_scores
                bias = 0
                if layer.bias is not None:
                    places = 0 if isinstance(layer, nn.Linear) else output.ndim - 2
                    bias = layer.bias.view(-1, *[1] * places)
                spread = (output - bias).square().mean().sqrt()
                if not spread > 1e-12:
                    return output
                factor = (_CONFIDENT_SPREAD if is_scores else 1) / spread
                layer.weight.mul_(factor)
                return (output - bias) * factor + bias

            named_scores = {m for name, m in model.named_modules() if name.endswith('_cls')}
            for layer in model.modules():
                if isinstance(layer, _LAYERS):
                    pending[layer] = layer.register_forward_hook(scale)
            batch = next(iter(runner.train_dataloader))
            model._run_forward(model.data_preprocessor(batch, True), mode='loss')
        for handle in pending.values():
            handle.remove()
        arrays = {name: tensor.numpy() for name, tensor in (model.state_dict() | counters).items()}
        Path(self._path).write_bytes(pickle.dumps(arrays))


class LoadWeightsHook(Hook):
    """Loads what ``WeightsHook`` has saved, in a tenth of the time that ``load_from`` takes."""

    priority = 'HIGHEST'

    def __init__(self, path: str) -> None:
        self._path = path

    def before_train(self, runner: Runner) -> None:
        arrays = pickle.loads(Path(self._path).read_bytes())
        for name, tensor in getattr(runner.model, 'module', runner.model).state_dict().items():
            tensor.copy_(torch.from_numpy(arrays[name]))
