import gc

import pytest

pytest.register_assert_rewrite('tests.recovery.toy')


@pytest.fixture(autouse=True)
def cheap_collections():
    """Each recovery collects garbage. Leave what earlier tests imported out of that."""
    gc.freeze()
    yield
    gc.unfreeze()
