import gc
import logging
import os

import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer

import mmadapt.compat  # noqa: F401
from tests.softgpu import card
from tests.stack import HAS_OPS

if card.IS_SOFTWARE and (worker := os.environ.get('PYTEST_XDIST_WORKER')):
    os.environ['SOFTGPU_HOLDERS'] += worker  # The tests fill their card, so each worker has one.

# Earlier tests leave process groups as garbage, and a forked worker that collects one aborts.
os.register_at_fork(after_in_child=gc.freeze)


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')
    if item.get_closest_marker('ops') and not HAS_OPS:
        pytest.skip("needs mmcv's compiled ops")
    # Each data set and trial collects garbage, which takes a second with all toolboxes in sight.
    gc.collect()
    gc.freeze()


@pytest.fixture
def without_values():
    """On the software device, large tensors take their memory and nothing is computed in them."""
    with card.without_values():
        yield


def isolate_mmengine_globals():
    """Forget the scope, message hub, logger and visualizer that a Runner made current."""
    managers = (DefaultScope, MessageHub, MMLogger, Visualizer)
    before = {manager: manager._instance_dict.copy() for manager in managers}
    yield
    for name, logger in MMLogger._instance_dict.items():
        if name not in before[MMLogger]:
            for handler in logger.handlers:
                if isinstance(handler, logging.FileHandler):
                    handler.close()
    for manager, instances in before.items():
        manager._instance_dict.clear()
        manager._instance_dict.update(instances)
    # Each toolbox's visualizer class keeps instances of its own, all under the same name.
    subclasses = Visualizer.__subclasses__()
    while subclasses:
        subclass = subclasses.pop()
        subclass._instance_dict.clear()
        subclasses += subclass.__subclasses__()


@pytest.fixture(autouse=True)
def isolate_test():
    yield from isolate_mmengine_globals()


@pytest.fixture(autouse=True, scope='module')
def isolate_module():
    """The same for Runners that a module's shared fixtures build."""
    yield from isolate_mmengine_globals()


@pytest.fixture(autouse=True, scope='session')
def quick_runners():
    """Describing the machine for the log takes longer than most of these runs do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr('mmengine.runner.runner.collect_env', dict)
        yield
