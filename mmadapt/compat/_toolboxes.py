"""The repairs that ``mmadapt.compat`` makes to a toolbox while it is being imported."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

import numpy as np

from mmadapt._engine.packages import package_folder

# The first mmcv that each toolbox's last release refuses.
_MMCV_BOUNDS = {'mmdet': '2.2.0', 'mmseg': '2.2.0', 'mmaction': '2.2.0', 'mmyolo': '2.1.0'}
_TRIED_MMCV: dict[str, tuple[str, ...]] = dict.fromkeys(_MMCV_BOUNDS, ('2.1.0', '2.2.0'))
_TRIED_MMCV['mmaction'] += ('2.3.6',)  # OneDL's, which has forks of the others
_DRN_PACKAGE = 'mmaction.models.localizers.drn'
_COLOR_JITTER_MODULE = 'mmaction.datasets.transforms.processing'


def accept_mmcv() -> bool:
    """mmdet, mmseg and mmaction assert ``mmcv < 2.2.0`` at import, and mmyolo ``mmcv < 2.1.0``.

    Can go when each has a release with a higher bound.
    """
    folder = package_folder('mmcv')
    # Reading mmcv/version.py alone spares everyone the import of mmcv and OpenCV.
    spec = importlib.machinery.PathFinder.find_spec('version', [folder]) if folder else None
    if spec is None or spec.loader is None:
        return False
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    version = module.__version__.partition('+')[0]
    # Those whose bound shuts out an mmcv that has been tried with them.
    toolboxes = [
        name
        for name, bound in _MMCV_BOUNDS.items()
        if version in _TRIED_MMCV[name] and version >= bound and package_folder(name)
    ]
    for toolbox in toolboxes:
        _load_with(_MmcvBoundLoader, toolbox)
    return bool(toolboxes)


def repair_color_jitter() -> bool:
    """mmaction's ``ColorJitter`` adds a negative int to bytes, which NumPy 2 refuses.

    Can go when mmaction2 has a release for NumPy 2.
    """
    if np.__version__.startswith('1.') or package_folder('mmaction') is None:
        return False
    _load_with(_ColorJitterLoader, _COLOR_JITTER_MODULE)
    if _COLOR_JITTER_MODULE in sys.modules:
        _replace_hue_shift(sys.modules[_COLOR_JITTER_MODULE])
    return True


def stand_in_for_drn() -> bool:
    """mmaction2's wheel lacks ``models/localizers/drn``, which ``mmaction.models`` imports.

    Can go when mmaction2 has a release after 1.2.0.
    """
    folder = package_folder('mmaction')
    if folder is None or os.path.isdir(os.path.join(folder, 'models', 'localizers', 'drn')):
        return False
    if _DRN_IMPORTER not in sys.meta_path:
        sys.meta_path.append(_DRN_IMPORTER)  # Last in line, so that real files always win.
    return True


def _load_with(loader: type, module: str) -> None:
    _FINDER.loaders[module] = loader
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Finds a module as the other finders would, and gives it the loader that repairs it."""

    def __init__(self) -> None:
        self.loaders: dict[str, type] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.loaders:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, 'find_spec') else None
            if spec is not None:
                if spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
                    spec.loader = self.loaders[name](name, spec.origin)
                return spec
        return None


class _MmcvBoundLoader(importlib.machinery.SourceFileLoader):
    """Runs a toolbox's ``__init__`` again, as if just under its bound, when it refuses mmcv."""

    def exec_module(self, module: ModuleType) -> None:
        mmcv = importlib.import_module('mmcv')
        version = mmcv.__version__
        try:
            return super().exec_module(module)
        except AssertionError as error:
            bound = _MMCV_BOUNDS[self.name]
            # A release with another bound is another release, which nobody has tried.
            is_known = bound in map(vars(module).get, ('mmcv_maximum_version', 'MMCV_MAX'))
            is_tried = version.partition('+')[0] in _TRIED_MMCV[self.name]
            if not (is_known and is_tried and str(error).startswith('MMCV==')):
                raise
        parsed_version = module.mmcv_version
        vars(mmcv)['__version__'] = f'{bound}rc1'
        try:
            super().exec_module(module)
        finally:
            vars(mmcv)['__version__'] = version
            vars(module)['mmcv_version'] = parsed_version
        return None


class _ColorJitterLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _replace_hue_shift(module)


def _replace_hue_shift(module: ModuleType) -> None:
    try:
        module.ColorJitter.adjust_hue(np.zeros((1, 1, 3)), -0.1)
    except OverflowError:
        module.ColorJitter.adjust_hue = staticmethod(functools.partial(_shift_hue, module.cv2))


def _shift_hue(cv2: Any, img: np.ndarray, factor: float) -> np.ndarray:
    """The pixels that NumPy 1 gives, where a Python int takes the smallest type that holds it."""
    shift = int(factor * 255)
    hue, *others = cv2.split(cv2.cvtColor(img.clip(0, 255).astype(np.uint8), cv2.COLOR_RGB2HSV))
    hue = (hue + np.array(shift, np.min_scalar_type(shift))) % 180
    shifted = cv2.merge([hue.astype(np.uint8), *others])
    return cv2.cvtColor(shifted, cv2.COLOR_HSV2RGB).astype(np.float32)


class _DrnImporter(importlib.abc.Loader):
    """Provides the missing modules, with a ``DRN`` that says why it cannot be built."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (_DRN_PACKAGE, f'{_DRN_PACKAGE}.drn'):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name == _DRN_PACKAGE)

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


_FINDER, _DRN_IMPORTER = _Finder(), _DrnImporter()
