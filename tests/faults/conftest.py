import pytest

from tests.faults.jobs import Job


@pytest.fixture(scope='session')
def whole(tmp_path_factory):
    """The default run, uninterrupted and with no hook of ours."""
    return Job(tmp_path_factory.mktemp('whole'))
