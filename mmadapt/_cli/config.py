"""From a command's arguments to a config, and from the config to a Runner."""

from __future__ import annotations

import argparse
import difflib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.device import get_device
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from mmengine.utils import import_modules_from_strings

from mmadapt._cli.options import OptionsAction
from mmadapt._core.errors import AdaptError
from mmadapt._engine.repairs import package_folder


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``CONFIG`` and ``--cfg-options``."""
    parser.add_argument(
        'config',
        metavar='CONFIG',
        help="a config file, or one of a toolbox's own: mmdet::yolox/yolox_s_8xb8-300e_coco.py",
    )
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=OptionsAction,
        metavar='KEY=VALUE',
        help='override settings, as in train_cfg.max_epochs=3 or '
        '"custom_hooks=[dict(type=mmadapt.AutoBatchSizeHook, mode=safe)]"',
    )


def load_config(args: argparse.Namespace) -> Config:
    """Load ``args.config`` as the toolboxes' train.py would, and run its ``custom_imports``.

    ``work_dir`` is always set: from ``--work-dir`` if the command has it, else from the config,
    else from the file's name.
    """
    path = _locate(args.config)
    cfg = _read(path)
    imports_in_file = _imported_modules(cfg)
    # A config that a run dumped names that run's launcher.
    cfg.launcher = 'none'
    for key, value in (args.cfg_options or {}).items():
        _override(cfg, key, value)
    _run_custom_imports(cfg, imports_in_file)
    cfg.work_dir = (
        getattr(args, 'work_dir', None) or cfg.get('work_dir') or f'./work_dirs/{path.stem}'
    )
    if not isinstance(cfg.get('custom_hooks') or [], (list, tuple)):
        raise AdaptError(
            f'custom_hooks={cfg.custom_hooks!r} is not a list. Write custom_hooks=[dict(type=...)].'
        )
    if _toolbox(cfg) == 'mmpretrain':
        _set_mmpretrain_loader_defaults(cfg)
    return cfg


def build_runner(cfg: Config) -> Any:
    """Build the Runner of a training config, or the class that its ``runner_type`` names."""
    for key in ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper'):
        if cfg.get(key) is None:
            raise AdaptError(f'{cfg.filename} is not a training config: it has no {key}.')
    if (toolbox := _toolbox(cfg)) in MODULE2PACKAGE:
        _toolbox_folder(toolbox)
    return RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)


def _locate(name: str) -> Path:
    toolbox, separator, relative = name.partition('::')
    if separator:
        folder = _toolbox_folder(toolbox) / '.mim' / 'configs'
        path = folder / relative
        candidates = (str(other.relative_to(folder)) for other in folder.rglob('*.py'))
    else:
        path, relative = Path(os.path.expanduser(name)), name
        candidates = (str(other) for other in path.parent.glob('*.py'))
    if path.is_file():
        return path
    closest = difflib.get_close_matches(relative, list(candidates), n=1, cutoff=0.8)
    prefix = toolbox + separator if separator else ''
    hint = f' Did you mean {prefix}{closest[0]}?' if closest else ''
    raise AdaptError(f'There is no config file {name}.{hint}')


def _toolbox_folder(toolbox: str) -> Path:
    folder = package_folder(toolbox) if toolbox.isidentifier() else None
    if folder is not None:
        return Path(folder)
    if toolbox in MODULE2PACKAGE:
        raise AdaptError(f'The config needs {MODULE2PACKAGE[toolbox]}, which is not installed.')
    raise AdaptError(f'{toolbox!r} is not a toolbox. Try mmpretrain, mmdet, mmseg or mmaction.')


def _read(path: Path) -> Config:
    try:
        return Config.fromfile(str(path), import_custom_modules=False)
    except Exception as error:
        raise AdaptError(f'Cannot read {path}: {_explain(error, path)}') from error


def _explain(error: Exception, path: Path) -> str:
    if isinstance(error, UnicodeDecodeError) or 'U+FEFF' in str(error):
        return 'mmengine needs it, and its bases, saved as UTF-8 without a byte-order mark.'
    if isinstance(error, SyntaxError) and error.lineno:
        return f'{error.msg}, on line {error.lineno}: {(error.text or "").strip()}'
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == os.path.abspath(path)]
    return f'{type(error).__name__}: {error}' + (f', on line {lines[-1]}' if lines else '')


def _override(cfg: Config, key: str, value: Any) -> None:
    try:
        cfg.merge_from_dict({key: value})
    except (AttributeError, KeyError, TypeError) as error:
        raise AdaptError(f'--cfg-options cannot set {key}: {error.args[0]}') from error


def _imported_modules(cfg: Config) -> list[str]:
    setting = cfg.get('custom_imports') or {}
    names = setting.get('imports', []) if isinstance(setting, dict) else None
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise AdaptError(
            f'custom_imports={setting!r} names no modules. '
            "Write custom_imports=dict(imports=['my_module']), or custom_imports.imports=my_module."
        )
    return list(names)


def _run_custom_imports(cfg: Config, imports_in_file: list[str]) -> None:
    names = list(dict.fromkeys(imports_in_file + _imported_modules(cfg)))
    if not names:
        return
    # The file's modules load upstream whatever the options say, so a dumped config needs both.
    cfg.custom_imports = {**(cfg.get('custom_imports') or {}), 'imports': names}
    # `python -m mmadapt` searches the current folder; so must the other ways to run it.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if cfg.custom_imports.get('allow_failed_imports'):
        import_modules_from_strings(names, allow_failed_imports=True)
        return
    for name in names:
        try:
            __import__(name)
        except ModuleNotFoundError as error:
            raise AdaptError(
                f'custom_imports cannot import {name}: {error}. '
                'Install it, or add its folder to PYTHONPATH.'
            ) from error


def _toolbox(cfg: Config) -> str:
    if cfg.get('default_scope'):
        return str(cfg.default_scope)
    # A pure-Python config has no scope, and gives its model's class.
    model = cfg.get('model')
    kind = model.get('type') if isinstance(model, dict) else None
    return kind.__module__.partition('.')[0] if isinstance(kind, type) else ''


def _set_mmpretrain_loader_defaults(cfg: Config) -> None:
    """mmpretrain's configs count on these from its train.py.

    Without ``default_collate``, a self-supervised model would take a batch for a list of views.
    """
    for key in ('train_dataloader', 'val_dataloader', 'test_dataloader'):
        loader = cfg.get(key)
        if isinstance(loader, dict):
            loader.setdefault('collate_fn', ConfigDict(type='default_collate'))
            if get_device() != 'cpu':
                loader.setdefault('pin_memory', True)
            if loader.get('num_workers'):
                loader.setdefault('persistent_workers', True)
