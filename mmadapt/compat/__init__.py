"""Repairs for the toolboxes' last releases. Importing this module applies them.

Each repair acts only where its fault is present, can run twice, and changes no installed file.
None imports a toolbox. ``APPLIED`` describes the ones that apply to this environment.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler

from mmadapt._engine.packages import package_folder
from mmadapt.compat import _mmengine, _toolboxes

__all__ = ['APPLIED']


def _allow_checkpoint_contents() -> bool:
    """From torch 2.6, ``torch.load`` refuses the logged history in every mmengine checkpoint.

    Safe loading stays on; only what mmengine writes is allowed. Can go when mmengine saves plain
    values and no older checkpoint matters.
    """
    if torch.__version__ < '2.6.0.dev0':  # torch's version string compares as a version
        return False
    classes: list[type] = [HistoryBuffer, ConfigDict, np.ndarray, np.dtype]
    # Numbers, booleans and text: every dtype but those that hold Python objects.
    classes += [type(np.dtype(code)) for code in '?bhilqBHILQefdFDSU']
    # As pairs, since OneDL's mmengine takes the bare classes off the list after each of its loads.
    allowed: list[Any] = [(each, f'{each.__module__}.{each.__qualname__}') for each in classes]
    for constructor in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]):
        # NumPy 1 and NumPy 2 write different module names.
        for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):
            allowed.append((constructor, f'{module}.{constructor.__name__}'))  # type: ignore[union-attr]
    one_cycle = f'{OneCycleParamScheduler.__module__}.{OneCycleParamScheduler.__name__}'
    allowed.append((_mmengine.OneCycleCurves, one_cycle))
    allowed.append((_mmengine.checkpoint_getattr, 'builtins.getattr'))
    torch.serialization.add_safe_globals(allowed)
    return True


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


_REPAIRS: dict[str, Callable[[], bool]] = {
    'the toolboxes import with an mmcv above their bound': _toolboxes.accept_mmcv,
    'mmaction.models imports without its missing DRN files': _toolboxes.stand_in_for_drn,
    'mmdet::... paths resolve without pkg_resources': _mmengine.find_without_pkg_resources,
    'mmseg::... paths resolve in a fork of another name': _mmengine.find_forks,
    "mmengine's checkpoints pass torch's safe loading": _allow_checkpoint_contents,
    'np.Inf, np.trapz and np.in1d exist on NumPy 2': _restore_numpy_names,
    "mmaction's ColorJitter shifts hues on NumPy 2": _toolboxes.repair_color_jitter,
    'an iteration-based run resumes without loading past batches': _mmengine.resume_without_loading,
    '--launcher pytorch runs on the CPU, over gloo': _mmengine.launch_on_cpu,
}


class ImportOnUnpickling:
    """Pickles as a reference to this module, so that unpickling it applies the repairs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ImportOnUnpickling, ()


APPLIED = tuple(summary for summary, repair in _REPAIRS.items() if repair())

# A spawned loader worker imports the toolbox afresh, as it unpickles its dataset. It unpickles
# this inherited table first, which brings the repairs along.
vars(multiprocessing.current_process())['_config'][__name__] = ImportOnUnpickling()
