"""Compile the device for this interpreter's torch. It takes gcc, g++ and nm, but no nvcc."""

import hashlib
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.softgpu import stubs

SOURCES = Path(__file__).with_name('native')
BUILT = Path(sys.prefix, 'softgpu')
RUNTIME, VALUES = BUILT / 'libcuda.so.1', BUILT / 'values.so'


def build():
    """Does nothing if the sources and torch are those of the last build."""
    digest = hashlib.sha256(version('torch').encode())
    for path in (*sorted(SOURCES.iterdir()), Path(__file__), Path(stubs.__file__)):
        digest.update(path.read_bytes())
    stamp = BUILT / 'stamp'
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return
    print(f'Building the software device in {BUILT}', flush=True)
    BUILT.mkdir(exist_ok=True)
    stamp.unlink(missing_ok=True)
    torch = Path(find_spec('torch').origin).parent
    _build_runtime(torch)
    _build_values(torch)
    # mmcv's ops need the stack's C++ library, which is newer than the system's.
    _link('libstdc++.so.6', Path(sys.prefix, 'lib/libstdc++.so.6'))
    _link('libnvidia-ml.so.1', RUNTIME)
    stamp.write_text(digest.hexdigest())


def _build_runtime(torch):
    # CUDA's headers include some of nvcc's, which of torch's dependencies only triton has.
    headers = ('nvidia/cuda_runtime/include', 'triton/backends/nvidia/include')
    gcc = ['gcc', '-O1', '-g', '-shared', '-fPIC', f'-Wl,-soname,{RUNTIME.name}', '-o', RUNTIME]
    gcc += [*(f'-I{torch.parent / each}' for each in headers), *SOURCES.glob('*.c')]
    subprocess.run(gcc, check=True)
    users = ('c10_cuda', 'torch_cuda', 'torch_python', 'caffe2_nvrtc')
    needed = _symbols('--undefined-only', *(torch / f'lib/lib{name}.so' for name in users))
    (BUILT / 'stubs.c').write_text(stubs.source(needed, _symbols('--defined-only', RUNTIME)))
    subprocess.run([*gcc, BUILT / 'stubs.c'], check=True)


def _build_values(torch):
    command = ['g++', '-std=c++17', '-shared', '-fPIC', '-fvisibility-inlines-hidden', '-o', VALUES]
    command += [SOURCES / 'values.cpp', '-isystem', torch / 'include', f'-L{torch}/lib']
    command += ['-isystem', torch / 'include/torch/csrc/api/include']
    subprocess.run([*command, '-ltorch_cpu', '-lc10', '-lc10_cuda'], check=True)


def _symbols(kind, *libraries):
    command = ['nm', '--dynamic', '--format=just-symbols', kind, *libraries]
    return {each.partition('@')[0] for each in subprocess.check_output(command, text=True).split()}


def _link(name, target):
    (BUILT / name).unlink(missing_ok=True)
    (BUILT / name).symlink_to(target)
