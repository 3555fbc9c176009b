import pytest

from tools.make_demo_data import make_demo_data


@pytest.fixture(scope='session')
def digits(tmp_path_factory):
    root = tmp_path_factory.mktemp('digits')
    make_demo_data(root, tiny=True)
    return root
