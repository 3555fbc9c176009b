"""Each project's own search, at its default settings, joined to the simulated device.

A finder takes a device and returns the batch size that it chose, or None if it gave up.
"""

from __future__ import annotations

import importlib.util
import logging
import queue
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from peers_device import SAMPLES, Device

from mmadapt._core.search import Trial, first_size, largest_fitting, search

MEMORY_FRACTION = 0.9
MMADAPT_STEPS = 2
# The default of OTX's BatchSizeFinder callback, which cannot be imported without all of OTX.
OTX_STEPS = 5


def mmadapt_search(device: Device, *, grow: bool) -> int | None:
    case = device.case
    ceiling = MEMORY_FRACTION * case.available

    def try_size(size: int) -> Trial:
        device.begin_trial()
        try:
            for _ in range(MMADAPT_STEPS):
                device.step(size, heaviest=case.annotated)
        except RuntimeError:
            return Trial(size, None, fits=False)
        return Trial(size, device.peak, fits=device.peak <= ceiling)

    sizes = range(1, (SAMPLES if grow else case.configured) + 1)
    # Like the hook, which takes one step before the search to allocate the optimizer's state.
    with suppress(RuntimeError):
        device.step(first_size(sizes), heaviest=case.annotated)
    trials = search(
        try_size,
        sizes,
        ceiling_bytes=ceiling,
        baseline_bytes=case.resident,
        preferred=case.configured,
    )
    best = largest_fitting(trials)
    return best.batch_size if best else None


@cache
def _otx_algorithm() -> ModuleType:
    """OTX's installed search module, without the packages above it, which need all of OTX."""
    spec = importlib.util.find_spec('otx')
    root = Path(spec.origin).parent
    for name in ('otx', 'otx.utils', 'otx.backend.native.tools.adaptive_bs'):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(root.joinpath(*name.split('.')[1:]))]
    logging.getLogger('otx').setLevel(logging.ERROR)
    return importlib.import_module('otx.backend.native.tools.adaptive_bs.algorithm')


class _InlineProcess:
    """OTX runs each trial in a new process; the simulated device lives in this one."""

    def __init__(self, target: Callable[..., None], args: tuple) -> None:
        self.start = partial(target, *args)

    def is_alive(self) -> bool:
        return True

    def join(self) -> None:
        pass


def otx_search(device: Device, *, grow: bool) -> int | None:
    def train(size: int) -> None:
        device.begin_trial()
        for _ in range(OTX_STEPS):
            device.step(size)

    algorithm = _otx_algorithm()
    with mock.patch.multiple(
        algorithm,
        _get_total_memory_size=lambda: device.case.card,
        _get_max_memory_reserved=lambda: device.peak,
    ):
        finder = algorithm.BsSearchAlgo(train, device.case.configured, SAMPLES)
        finder._mp_ctx = SimpleNamespace(Queue=queue.Queue, Process=_InlineProcess)
        try:
            return (
                finder.find_big_enough_batch_size() if grow else finder.auto_decrease_batch_size()
            )
        except RuntimeError as error:
            if "can't train model" not in str(error):
                raise
            return None


def lightning_search(device: Device, *, mode: str) -> int | None:
    import pytorch_lightning as pl
    from pytorch_lightning.tuner import Tuner

    class Job(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            # The tuner starts from 2, but its first trial runs on the loader of this size.
            self.batch_size = 2
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.automatic_optimization = False

        def train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(range(SAMPLES), self.batch_size, collate_fn=len)

        def on_train_start(self) -> None:
            device.begin_trial()

        def training_step(self, size: int) -> None:
            device.step(size)
            self.optimizers().step()  # The tuner counts optimizer steps.

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    logging.getLogger('pytorch_lightning').setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter('ignore')
        trainer = pl.Trainer(
            accelerator='cpu',
            default_root_dir=folder,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        return Tuner(trainer).scale_batch_size(Job(), mode=mode)


def accelerate_search(device: Device) -> int | None:
    """It wraps the whole run and starts it again after any OOM, so only lost work is counted."""
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=device.case.configured)
    def train(size: int) -> int:
        device.begin_trial()
        lost = device.samples
        device.train(size)
        device.samples = lost
        return size

    return train()


FINDERS: dict[str, Callable[[Device], int | None]] = {
    'mmadapt full': partial(mmadapt_search, grow=True),
    'OTX Full': partial(otx_search, grow=True),
    'Lightning power': partial(lightning_search, mode='power'),
    'Lightning binsearch': partial(lightning_search, mode='binsearch'),
    'mmadapt safe': partial(mmadapt_search, grow=False),
    'OTX Safe': partial(otx_search, grow=False),
    'accelerate': accelerate_search,
}
CAN_GROW = list(FINDERS)[:4]
