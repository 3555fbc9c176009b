"""Repairs for the toolboxes' last releases. Importing this module applies them.

Each repair acts only where its fault is present, can run twice, and changes no installed file.
None imports a toolbox. ``APPLIED`` describes the ones that apply to this environment.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.device import get_device
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler

from mmadapt._engine import repairs as engine
from mmadapt._engine.repairs import package_folder

__all__ = ['APPLIED']

_CAPPED_TOOLBOXES = ('mmdet', 'mmseg', 'mmaction')
_DRN_PACKAGE = 'mmaction.models.localizers.drn'


def _accept_mmcv_2_2() -> bool:
    """mmdet, mmseg and mmaction assert ``mmcv < 2.2.0`` at import, yet train on 2.2.0.

    Can go when all three have a release with a higher bound.
    """
    if package_folder('mmcv') is None or not any(map(package_folder, _CAPPED_TOOLBOXES)):
        return False
    # Measurement mmcv/version.py alone spares everyone the import of mmcv and OpenCV.
    spec = importlib.machinery.PathFinder.find_spec('version', [package_folder('mmcv') or ''])
    if spec is None or spec.loader is None:
        return False
    version = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(version)
    if version.__version__.partition('+')[0] != '2.2.0':
        return False
    _add_finder(_CappedToolboxFinder(), position=0)
    return True


class _CappedToolboxFinder:
    """Finds a toolbox as the other finders would, and gives it a ``_CappedToolboxLoader``."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _CAPPED_TOOLBOXES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, 'find_spec') else None
            if spec is not None:
                if spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
                    spec.loader = _CappedToolboxLoader(name, spec.origin)
                return spec
        return None


class _CappedToolboxLoader(importlib.machinery.SourceFileLoader):
    """Runs a toolbox's ``__init__`` again, as if on a pre-release, when it refuses mmcv."""

    def exec_module(self, module: ModuleType) -> None:
        mmcv = importlib.import_module('mmcv')
        try:
            return super().exec_module(module)
        except AssertionError as error:
            if not str(error).startswith('MMCV==2.2.0'):
                raise
        version, parsed_version = mmcv.__version__, module.mmcv_version
        vars(mmcv)['__version__'] = '2.2.0rc1'
        try:
            super().exec_module(module)
        finally:
            vars(mmcv)['__version__'] = version
            vars(module)['mmcv_version'] = parsed_version
        return None


def _stand_in_for_drn() -> bool:
    """mmaction2's wheel lacks ``models/localizers/drn``, which ``mmaction.models`` imports.

    Can go when mmaction2 has a release after 1.2.0.
    """
    folder = package_folder('mmaction')
    if folder is None or os.path.isdir(os.path.join(folder, 'models', 'localizers', 'drn')):
        return False
    # Last in line, so that real files always win.
    _add_finder(_DrnImporter(), position=len(sys.meta_path))
    return True


class _DrnImporter:
    """Provides the missing modules, with a ``DRN`` that says why it cannot be built."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (_DRN_PACKAGE, f'{_DRN_PACKAGE}.drn'):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name == _DRN_PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _DRN_PACKAGE:
            return

        class DRN:
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                raise RuntimeError(
                    "DRN cannot be built: mmaction2's wheel lacks mmaction/models/localizers/drn. "
                    'Install mmaction2 from a clone of its repository with `pip install -e .`.'
                )

        importlib.import_module('mmaction.registry').MODELS.register_module(module=DRN, force=True)
        vars(module)['DRN'] = DRN


def _add_finder(finder: Any, position: int) -> None:
    # By name, because reloading this module defines the classes anew.
    if not any(type(other).__name__ == type(finder).__name__ for other in sys.meta_path):
        sys.meta_path.insert(position, finder)


def _find_packages_without_pkg_resources() -> bool:
    """mmengine resolves ``mmdet::...`` with ``pkg_resources``, which setuptools has dropped.

    Can go when mmengine has a release that uses ``importlib``.
    """
    if package_folder('pkg_resources') or not engine.package_lookup_needs_pkg_resources():
        return False
    engine.replace_package_lookup()
    return True


def _allow_checkpoint_contents() -> bool:
    """From torch 2.6, ``torch.load`` refuses the logged history in every mmengine checkpoint.

    Safe loading stays on; only what mmengine writes is allowed. Can go when mmengine saves plain
    values and no older checkpoint matters.
    """
    if torch.__version__ < '2.6.0.dev0':  # torch's version string compares as a version
        return False
    allowed: list[Any] = [HistoryBuffer, ConfigDict, np.ndarray, np.dtype]
    # Numbers, booleans and text: every dtype but those that hold Python objects.
    allowed += [type(np.dtype(code)) for code in '?bhilqBHILQefdFDSU']
    for constructor in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]):
        # NumPy 1 and NumPy 2 write different module names.
        for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):
            allowed.append((constructor, f'{module}.{constructor.__name__}'))  # type: ignore[union-attr]
    one_cycle = f'{OneCycleParamScheduler.__module__}.{OneCycleParamScheduler.__name__}'
    allowed.append((_OneCycleCurves, one_cycle))
    allowed.append((_checkpoint_getattr, 'builtins.getattr'))
    torch.serialization.add_safe_globals(allowed)
    return True


class _OneCycleCurves:
    """Stands in for the scheduler's class, which a checkpoint names only to reach its curve."""


def _checkpoint_getattr(owner: object, name: str) -> Any:
    """Stand in for ``getattr``, which pickle uses to name a method and which reaches anything."""
    if owner is HistoryBuffer and name in ('min', 'max', 'mean', 'current'):
        return getattr(owner, name)
    if owner is _OneCycleCurves and name in ('_annealing_cos', '_annealing_linear'):
        return getattr(OneCycleParamScheduler, name)
    raise RuntimeError(f'Safe loading does not allow a checkpoint to read {name!r} of {owner!r}.')


def _restore_numpy_names() -> bool:
    """mmaction and mmpretrain use names that NumPy 2 removed, in pose transforms and metrics.

    Can go when both have a release for NumPy 2.
    """
    if np.__version__.startswith('1.') or not any(map(package_folder, ('mmaction', 'mmpretrain'))):
        return False
    for name, value in (('Inf', np.inf), ('trapz', vars(np)['trapezoid']), ('in1d', _in1d)):
        vars(np).setdefault(name, value)
    return True


def _in1d(values: Any, *args: Any, **kwargs: Any) -> Any:
    return np.isin(np.ravel(values), *args, **kwargs)


def _launch_on_cpu() -> bool:
    """``--launcher pytorch`` assumes CUDA: it sets a device, uses nccl and keeps SyncBN.

    Can go when mmengine supports several ranks on the CPU.
    """
    if get_device() != 'cpu':
        return False
    engine.launch_on_cpu()
    return True


_REPAIRS: dict[str, Callable[[], bool]] = {
    'mmdet, mmseg and mmaction import with mmcv 2.2.0': _accept_mmcv_2_2,
    'mmaction.models imports without its missing DRN files': _stand_in_for_drn,
    'mmdet::... paths resolve without pkg_resources': _find_packages_without_pkg_resources,
    "mmengine's checkpoints pass torch's safe loading": _allow_checkpoint_contents,
    'np.Inf, np.trapz and np.in1d exist on NumPy 2': _restore_numpy_names,
    '--launcher pytorch runs on the CPU, over gloo': _launch_on_cpu,
}


class _ImportOnUnpickling:
    """Pickles as a reference to this module, so that unpickling it applies the repairs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _ImportOnUnpickling, ()


APPLIED = tuple(summary for summary, repair in _REPAIRS.items() if repair())

# A spawned loader worker imports the toolbox afresh, as it unpickles its dataset. It unpickles
# this inherited table first, which brings the repairs along.
vars(multiprocessing.current_process())['_config'][__name__] = _ImportOnUnpickling()
