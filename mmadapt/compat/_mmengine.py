"""The replacements that ``mmadapt.compat`` puts inside mmengine."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Any

import mmengine.config.config
import mmengine.dist.utils
import mmengine.hub.hub
import mmengine.utils.package_utils
import torch
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.device import get_device
from mmengine.logging import HistoryBuffer
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.optim import OneCycleParamScheduler
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.nn.parallel import DistributedDataParallel

from mmadapt._engine.packages import package_folder
from mmadapt._resume.skip import advances_on_resume, skip_trained_batches


def _is_installed(package: str) -> bool:
    return package_folder(package) is not None


def _get_installed_path(package: str) -> str:
    folder = package_folder(package)
    if folder is None:
        raise ModuleNotFoundError(f'{package} is not installed', name=package)
    return folder


@functools.cache  # The look-up is replaced afterwards.
def _package_lookup_lacks_pkg_resources() -> bool:
    try:
        mmengine.utils.package_utils.is_installed('mmengine')
    except ModuleNotFoundError as error:
        return error.name == 'pkg_resources'
    return False


def find_without_pkg_resources() -> bool:
    """mmengine resolves ``mmdet::...`` with ``pkg_resources``, which setuptools has dropped.

    Can go when mmengine has a release that uses ``importlib``.
    """
    if package_folder('pkg_resources') or not _package_lookup_lacks_pkg_resources():
        return False
    _replace_package_lookup()
    return True


def find_forks() -> bool:
    """mmengine resolves ``mmseg::...`` by the name ``mmsegmentation``, which OneDL's fork lacks.

    Can go when mmengine looks for the module.
    """
    if renamed := any(
        module != name and package_folder(module) and not any(distributions(name=name))
        for module, name in MODULE2PACKAGE.items()
    ):
        _replace_package_lookup()
    return renamed


def _replace_package_lookup() -> None:
    """Replace the two look-ups in every module of mmengine that has imported them by name."""
    holders = mmengine.utils.package_utils, mmengine.utils, mmengine.config.config, mmengine.hub.hub
    for module in holders:
        for name, lookup in (
            ('is_installed', _is_installed),
            ('get_installed_path', _get_installed_path),
        ):
            if hasattr(module, name):
                setattr(module, name, lookup)


def launch_on_cpu() -> bool:
    """``--launcher pytorch`` assumes CUDA: it sets a device, uses nccl and keeps SyncBN.

    Can go when mmengine supports several ranks on the CPU.
    """
    if get_device() != 'cpu':
        return False
    _wrap_once(mmengine.dist.utils, '_init_dist_pytorch', _init_gloo)
    _wrap_once(Runner, 'wrap_model', _wrap_cpu_model)
    return True


def resume_without_loading() -> bool:
    """To resume an iteration-based run, mmengine loads and drops every batch that it has trained.

    Can go when mmengine skips the indices of any loader.
    """
    if not advances_on_resume(IterBasedTrainLoop):
        return False
    _wrap_once(IterBasedTrainLoop, 'run', _run_skipping)
    return True


def _run_skipping(original: Callable[..., Any], loop: IterBasedTrainLoop) -> Any:
    if loop.iter > 0 and loop.runner.train_loop is loop:
        skip_trained_batches(loop.runner)
    return original(loop)


def _wrap_once(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Route calls of ``owner.name`` to ``replacement``, which gets the original first."""
    original = getattr(owner, name)
    if getattr(original, 'repaired_by_mmadapt', False):
        return

    @functools.wraps(original)
    def repaired(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    repaired.repaired_by_mmadapt = True  # type: ignore[attr-defined]
    setattr(owner, name, repaired)


def _init_gloo(
    original: Callable[..., None], backend: str, init_backend: str = 'torch', **options: Any
) -> None:
    if init_backend != 'torch':
        original(backend, init_backend=init_backend, **options)
        return
    # Every upstream config names nccl, which needs CUDA.
    torch.distributed.init_process_group('gloo' if backend == 'nccl' else backend, **options)


def _wrap_cpu_model(
    original: Callable[..., Any], runner: Runner, model_wrapper_cfg: dict | None, model: Any
) -> Any:
    if not runner.distributed or is_model_wrapper(model):
        return original(runner, model_wrapper_cfg, model)
    runner.logger.warning(
        'No accelerator is visible, so the ranks train on the CPU. SyncBatchNorm does not run '
        'there: any such layer becomes a plain BatchNorm, with statistics per rank.'
    )
    if model_wrapper_cfg is None:
        unused = runner.cfg.get('find_unused_parameters', False)
        model_wrapper_cfg = dict(broadcast_buffers=False, find_unused_parameters=unused)
    wrapper_cfg = {'type': 'MMDistributedDataParallel', **model_wrapper_cfg}
    kind = wrapper_cfg['type']
    wrapper = MODEL_WRAPPERS.get(kind) if isinstance(kind, str) else kind
    if isinstance(wrapper, type) and issubclass(wrapper, DistributedDataParallel):
        wrapper_cfg['device_ids'] = None
    module = revert_sync_batchnorm(model)
    return MODEL_WRAPPERS.build(wrapper_cfg, default_args=dict(module=module))


class OneCycleCurves:
    """Stands in for the scheduler's class, which a checkpoint names only to reach its curve."""

    _annealing_cos = staticmethod(OneCycleParamScheduler._annealing_cos)
    _annealing_linear = staticmethod(OneCycleParamScheduler._annealing_linear)


def checkpoint_getattr(owner: object, name: str) -> Any:
    """Stand in for ``getattr``, which pickle uses to name a method and which reaches anything.

    OneDL's mmengine allows the real one too, and torch picks either by its hash. So a checkpoint
    must load with both, and the error must be the one on which that loader falls back.
    """
    if owner is HistoryBuffer and name in ('min', 'max', 'mean', 'current'):
        return getattr(owner, name)
    if owner is OneCycleCurves and name in ('_annealing_cos', '_annealing_linear'):
        return getattr(owner, name)
    raise pickle.UnpicklingError(f'Safe loading does not allow reading {name!r} of {owner!r}.')
