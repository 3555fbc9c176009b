"""``mmadapt doctor``: what a bug report needs to say about the machine."""

from __future__ import annotations

import argparse
import importlib
import platform
import sys
from typing import Any

import torch
from mmengine.device import get_device

from mmadapt import compat
from mmadapt._core.sizes import format_bytes
from mmadapt._engine.packages import package_folder
from mmadapt._memory.meters import meter_for

_TOOLBOXES = ('mmpretrain', 'mmdet', 'mmseg', 'mmaction', 'mmpose', 'mmyolo')
# Each is really imported, down to the parts that a run needs.
_PACKAGES: dict[str, tuple[str, ...]] = {
    'mmadapt': (),
    'torch': (),
    'numpy': (),
    'mmengine': ('runner',),
    'mmcv': ('transforms',),
    **dict.fromkeys(_TOOLBOXES, ('models', 'datasets', 'engine')),
    'av': (),
    'decord': (),
    'matplotlib': (),
}


def add_parser(subparsers: Any) -> None:
    summary = 'print versions, device, memory and the repairs that apply'
    subparsers.add_parser('doctor', help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Print the report. The exit status is 1 if an installed package does not import."""
    _print_section('Device', _describe_device())
    versions = {name: _describe_package(name, parts) for name, parts in _PACKAGES.items()}
    if not versions['mmcv'].startswith(('not installed', 'broken')):
        versions['mmcv ops'] = _describe_mmcv_ops()
    _print_section('Versions', {'python': platform.python_version(), **versions})
    print('Repairs', *(compat.APPLIED or ['none needed']), sep='\n  ')
    return int(any(version.startswith('broken') for version in versions.values()))


def _print_section(title: str, rows: dict[str, str]) -> None:
    print(title, *(f'{name:<12}{value}' for name, value in rows.items()), sep='\n  ', flush=True)


def _describe_package(name: str, parts: tuple[str, ...]) -> str:
    if package_folder(name) is None:
        return 'not installed'
    for module in (name, *(f'{name}.{part}' for part in parts)):
        if failure := _import_failure(module):
            return failure
    return str(sys.modules[name].__version__)


def _describe_mmcv_ops() -> str:
    if package_folder('mmcv._ext') is None:
        return 'not installed (mmdet and mmseg need them)'
    return _import_failure('mmcv.ops') or 'compiled'


def _import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        return ' '.join(f'broken: {type(error).__name__}: {error} (importing {module})'.split())
    return None


def _describe_device() -> dict[str, str]:
    device = get_device()
    rows = {'type': device, 'system': f'{platform.system()} {platform.machine()}'}
    if device == 'cuda':
        rows['name'] = f'{torch.cuda.device_count()} x {torch.cuda.get_device_name()}'
        rows['CUDA'] = str(torch.version.cuda)
    rows['threads'] = str(torch.get_num_threads())
    rows['memory'] = _describe_memory(device)
    return rows


def _describe_memory(device: str) -> str:
    name = f'cuda:{torch.cuda.current_device()}' if device == 'cuda' else device
    meter = meter_for(torch.device(name))
    if meter is None:
        return 'cannot be measured, so AutoBatchSizeHook leaves runs alone'
    return f'{format_bytes(meter.available_bytes())} available to this process'
