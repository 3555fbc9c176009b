from contextlib import nullcontext

import pytest

from tests.batch.toys import SimulatedDevice


def install_device(monkeypatch, device):
    monkeypatch.setattr(SimulatedDevice, 'current', device)
    monkeypatch.setattr('mmadapt._batch.hook.meter_for', lambda _: device)
    monkeypatch.setattr(
        'mmadapt._batch.probe.sandbox.enforce_memory_limit', lambda *_: nullcontext()
    )


@pytest.fixture
def untimed(monkeypatch):
    """Spares two forks a run, where a test has no use for the loaders' times."""
    monkeypatch.setattr('mmadapt._batch.probe.timing.Timer.loading', lambda *_: None)


@pytest.fixture
def device(monkeypatch):
    """A simulated device of 1000 MiB, on which a step takes 100 MiB and 10 MiB a sample."""
    simulated = SimulatedDevice()
    install_device(monkeypatch, simulated)
    return simulated
