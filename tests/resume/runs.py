"""Runs that stop and resume, as ``mmadapt train`` starts them. The OOMs here are simulated."""

import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmadapt._cli.resume import make_resumable
from mmadapt._engine.loader import stop_train_workers
from mmadapt._recovery.errors import OOMRecoveryError
from tests.batch import toys

MODEL = dict(type=f'{__name__}.Net')


# Apart from the model, whose state a checkpoint would bring back.
FAULT = SimpleNamespace(stage=None)


class Net(toys.Net):
    """Has BatchNorm and dropout."""

    def forward(self, inputs, labels, mode='tensor'):
        self.calls = 0
        if FAULT.stage == ('forward' if mode == 'loss' else 'validation'):
            run_out_of_memory()
        if FAULT.stage == 'backward' and torch.is_grad_enabled():
            # By then every parameter has a part of this batch's gradient.
            inputs = inputs.clone().requires_grad_()
            inputs.register_hook(run_out_of_memory)
        return super().forward(inputs, labels, mode)


def run_out_of_memory(*_):
    raise torch.cuda.OutOfMemoryError('simulated')


class KilledError(Exception):
    pass


class Stop(Hook):
    """Ends the run at its first chance from ``iteration`` on."""

    def __init__(self, how, iteration):
        self.how, self.iteration = how, iteration

    def before_train_iter(self, runner, **_):
        if runner.iter >= self.iteration:
            if self.how == 'kill':
                raise KilledError
            FAULT.stage = self.how


class Run(toys.Run):
    def __init__(self, cfg, work_dir, stop=None, by_command=True, **settings):
        settings.update(work_dir=str(work_dir), experiment_name=uuid.uuid4().hex)
        cfg = Config({**cfg.to_dict(), **settings}, format_python_code=False)
        self.folder, self.runner, self.trace = Path(work_dir), Runner.from_cfg(cfg), toys.Trace()
        self.runner.register_hook(self.trace)
        if by_command:
            make_resumable(self.runner, {})
        try:
            if stop is None:
                self.runner.train()
            else:
                self.runner.register_hook(Stop(*stop))
                with pytest.raises(KilledError if stop[0] == 'kill' else OOMRecoveryError):
                    self.runner.train()
        finally:
            FAULT.stage = None
            stop_train_workers(self.runner)

    @property
    def log(self):
        """Runs that start in one second share their folder."""
        return Path(self.runner.logger.log_file).read_text()

    def resumed(self, cfg, name, **settings):
        """A run of ``cfg`` from this one's checkpoint ``name``, in a folder of its own."""
        folder = self.folder / uuid.uuid4().hex
        return Run(cfg, folder, resume=True, load_from=str(self.folder / name), **settings)


def assert_same_end(resumed, whole):
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
    assert resumed.runner.iter == whole.runner.iter
    assert resumed.trace.lrs == whole.trace.lrs[len(whole.trace.lrs) - len(resumed.trace.lrs) :]
