"""One training run in a real Runner, and what it did."""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from tools.audit_models.draws import Draws
from tools.audit_models.precision import use_float64

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Conditions:
    """What two runs must share to be compared.

    Attributes:
        draws: ``'same'`` or ``'alike'``, as ``Draws`` has them. ``None`` leaves them alone.
    """

    float64: bool = False
    draws: str | None = None


@dataclass
class Run:
    """What a run did.

    Attributes:
        gradients: Those that the optimizer got, at each update.
        lrs: Each parameter group's LR at the first update.
        movement: How far each trained parameter has moved.
        state: The other tensors of the ``state_dict``, at the end.
        decision: What AutoBatchSizeHook wrote.
    """

    gradients: list[Arrays] = field(default_factory=list)
    lrs: list[float] = field(default_factory=list)
    movement: Arrays = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)
    decision: dict[str, Any] = field(default_factory=dict)
    log: str = ''


class _Recorder(Hook):
    def __init__(self, run: Run, draws: Draws | None) -> None:
        self._run, self._draws = run, draws

    def before_train(self, runner: Runner) -> None:
        self._model = getattr(runner.model, 'module', runner.model)
        self._start = {name: _array(each) for name, each in self._trained().items()}
        runner.optim_wrapper.optimizer.register_step_pre_hook(self._note_update)

    def _trained(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self._model.named_parameters() if each.requires_grad}

    def _note_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        found = {name: each.grad for name, each in self._trained().items()}
        self._run.gradients.append({n: _array(g) for n, g in found.items() if g is not None})
        self._run.lrs = self._run.lrs or [group['lr'] for group in optimizer.param_groups]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._draws:
            self._draws.step = runner.iter // runner.optim_wrapper._accumulative_counts

    def after_train_iter(self, runner: Runner, batch_idx: int, *_: Any, **__: Any) -> None:
        if self._draws:
            self._draws.step = None

    def after_train(self, runner: Runner) -> None:
        for name, tensor in self._model.state_dict().items():
            if name in self._start:
                self._run.movement[name] = _array(tensor) - self._start[name]
            else:
                self._run.state[name] = _array(tensor)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy().copy()


def train(recipe: dict, conditions: Conditions, runner_class: type = Runner) -> Run:
    """It changes the process for good, so call it in a child."""
    if conditions.float64:
        use_float64()
    run, draws = Run(), Draws(conditions.draws == 'alike') if conditions.draws else None
    with tempfile.TemporaryDirectory() as folder:
        config = Config(
            dict(recipe, work_dir=folder, experiment_name=Path(folder).name),
            format_python_code=False,
        )
        runner = runner_class.from_cfg(config)
        runner.register_hook(_Recorder(run, draws), priority='LOWEST')
        runner.train()
        run.log = ''.join(path.read_text() for path in Path(folder).glob('*/*.log'))
        if (decision := Path(folder) / 'auto_batch_size.json').exists():
            run.decision = json.loads(decision.read_text())
    return run
