import pytest

from tools.image_data import awkward_records

SIZES = [(64, 48), (33, 50), (43, 64), (51, 37), (9, 7), (61, 61), (128, 96), (64, 21), (32, 24)]


@pytest.fixture(scope='session')
def records(tmp_path_factory):
    return awkward_records(tmp_path_factory.mktemp('images'), SIZES * 2)
