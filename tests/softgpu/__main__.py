"""Run a command, and all processes that it starts, on the software device.

Usage: python -m tests.softgpu COMMAND [ARGUMENT ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.softgpu.build import BUILT, RUNTIME, build

HERE = Path(__file__).parent


def prepended(name, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))


if len(sys.argv) < 2:
    sys.exit(__doc__)
build()
with tempfile.TemporaryDirectory(prefix='softgpu-') as folder:
    environment = dict(
        os.environ,
        LD_PRELOAD=prepended('LD_PRELOAD', RUNTIME),
        LD_LIBRARY_PATH=prepended('LD_LIBRARY_PATH', BUILT),
        PYTHONPATH=prepended('PYTHONPATH', HERE / 'site', HERE.parents[1]),
        SOFTGPU_HOLDERS=f'{folder}/holders',
        # The older interface of cuDNN is far smaller to stand in for.
        TORCH_CUDNN_V8_API_DISABLED='1',
        # cuBLAS refuses deterministic mode without it.
        CUBLAS_WORKSPACE_CONFIG=':4096:8',
    )
    sys.exit(subprocess.run(sys.argv[1:], env=environment).returncode)
