"""From a command's arguments to a config, and from the config to a Runner."""

from __future__ import annotations

import argparse
import inspect
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.device import get_device
from mmengine.fileio.handlers import yaml_handler
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from mmengine.utils import import_modules_from_strings

from mmadapt._cli.mistakes import did_you_mean, is_disk_full
from mmadapt._cli.options import OptionsAction
from mmadapt._cli.paths import locate_config, toolbox_folder
from mmadapt._core.errors import AdaptError
from mmadapt._core.paths import expand_path
from mmadapt._engine.config import overridden_keys
from mmadapt._engine.patch import Patch

_NEEDED_KEYS = {
    'training': ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper'),
    'test': ('model', 'test_dataloader', 'test_cfg', 'test_evaluator'),
}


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
    path = locate_config(args.config)
    cfg = _read(path)
    imports_in_file = _imported_modules(cfg)
    # A config that a run dumped names that run's launcher.
    cfg.launcher = 'none'
    for key, value in (args.cfg_options or {}).items():
        _override(cfg, key, value)
    _run_custom_imports(cfg, imports_in_file)
    cfg.work_dir = expand_path(
        getattr(args, 'work_dir', None) or cfg.get('work_dir') or f'./work_dirs/{path.stem}'
    )
    if isinstance(cfg.get('load_from'), str):
        cfg.load_from = expand_path(cfg.load_from)
    if not isinstance(cfg.get('custom_hooks') or [], (list, tuple)):
        raise AdaptError(
            f'custom_hooks={cfg.custom_hooks!r} is not a list. Write custom_hooks=[dict(type=...)].'
        )
    if toolbox_of(cfg) == 'mmpretrain':
        _set_mmpretrain_loader_defaults(cfg)
    return cfg


def build_runner(cfg: Config, purpose: str = 'training') -> Any:
    """Build the Runner for ``'training'`` or a ``'test'``, of the class in ``runner_type``."""
    for key in _NEEDED_KEYS[purpose]:
        if cfg.get(key) is None:
            raise AdaptError(f'{cfg.filename} is not a {purpose} config: it has no {key}.')
    if (toolbox := toolbox_of(cfg)) in MODULE2PACKAGE:
        toolbox_folder(toolbox)
    return RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)


class _YamlLoader(yaml_handler.Loader):
    """Reads ``1e-2`` as a number, as YAML 1.2 does. PyYAML needs both a dot and a sign."""


_YamlLoader.add_implicit_resolver(
    'tag:yaml.org,2002:float',
    re.compile(r'[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$'),
    list('-+.0123456789'),
)


def _read(path: Path) -> Config:
    try:
        with Patch(yaml_handler, 'Loader', _YamlLoader):
            return Config.fromfile(str(path), import_custom_modules=False)
    except Exception as error:
        if is_disk_full(error):  # mmengine copies each config to the temporary folder.
            raise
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
    # mmengine would add a mistyped section to the config, where nothing reads it.
    section, sections = key.partition('.')[0], list(inspect.signature(Runner).parameters)
    is_new = section not in cfg and section not in sections
    if is_new and (hint := did_you_mean(section, sections, cutoff=0.85)):
        raise AdaptError(f'--cfg-options sets {key}, but the config has no {section}.{hint}')
    try:
        cfg.merge_from_dict({key: value})
        overridden_keys(cfg).append(key)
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


def toolbox_of(cfg: Config) -> str:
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
