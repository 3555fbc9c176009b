import gc

import pytest
import torch

from mmadapt._step.offload import end_offloading
from tests.recovery.conftest import demo_root, in_data_folder  # noqa: F401


@pytest.fixture(autouse=True)
def clean_device():
    gc.unfreeze()  # Earlier tests' Runners are among what conftest.py has frozen.
    gc.collect()
    gc.freeze()
    torch.cuda.empty_cache()
    yield
    end_offloading()
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = False
    torch.use_deterministic_algorithms(False)
