import pytest

from tests.batch.conftest import device  # noqa: F401


@pytest.fixture
def quick_runs(monkeypatch):
    """Leave out the plot, and asking git for a hash."""
    monkeypatch.setattr('mmadapt._batch.work_folder.plot_trials', lambda *_: None)
    for module in ('runner.runner', 'hooks.runtime_info_hook'):
        monkeypatch.setattr(f'mmengine.{module}.get_git_hash', str)
