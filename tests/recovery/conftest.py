import pytest

pytest.register_assert_rewrite('tests.recovery.toy')


@pytest.fixture(scope='session')
def demo_root(tmp_path_factory):
    """A folder that holds the examples' data, in its tiny form."""
    from tools.make_demo_data import make_demo_data

    root = tmp_path_factory.mktemp('demo')
    make_demo_data(root / 'data' / 'digits', tiny=True)
    return root


@pytest.fixture
def in_data_folder(demo_root, monkeypatch):
    monkeypatch.chdir(demo_root)
