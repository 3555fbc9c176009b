"""What the stack under test has."""

from importlib.metadata import distributions
from importlib.util import find_spec

import pytest

HAS_OPS = find_spec('mmcv') is not None and find_spec('mmcv._ext') is not None
IS_ONEDL = any(distributions(name='onedl-mmengine'))


def needs(*packages):
    missing = [name for name in packages if find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f'needs {missing}')
