"""The flags that add AutoBatchSizeHook to a config, or set its options."""

from __future__ import annotations

import argparse

from mmengine.config import Config, ConfigDict

from mmadapt import AutoBatchSizeHook
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import type_name
from mmadapt._core.sizes import is_unset

_HOOK = 'mmadapt.AutoBatchSizeHook'


def add_batch_size_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--auto-adapt-batch-size',
        type=str.capitalize,
        choices=['None', 'Safe', 'Full', 'Auto', 'Exact', 'Finetune'],
        help="add AutoBatchSizeHook or set its mode: Auto and Exact keep the recipe's global "
        "batch, Finetune fits the recipe to your data and the run's length, Safe only shrinks the "
        'batch, Full also grows it, None turns the hook off (default: as the config says)',
    )
    parser.add_argument(
        '--base-batch-size',
        metavar='{N,configured}',
        help="the global batch that the recipe was tuned for, or 'configured' for the config's",
    )
    parser.add_argument(
        '--memory-limit', metavar='SIZE', help='the memory of each rank, such as 8GiB'
    )


def apply_batch_size_arguments(
    cfg: Config, args: argparse.Namespace, default_mode: str | None = None
) -> None:
    """``default_mode`` is for a config whose hook is missing or off."""
    if args.auto_adapt_batch_size is not None:
        set_hook_mode(cfg, args.auto_adapt_batch_size.lower())
    elif default_mode and all(is_unset(hook.get('mode', 'full')) for hook in batch_size_hooks(cfg)):
        set_hook_mode(cfg, default_mode, is_default=True)
    hooks = [hook for hook in batch_size_hooks(cfg) if not is_unset(hook.get('mode', 'full'))]
    for option in ('base_batch_size', 'memory_limit'):
        if (value := getattr(args, option)) is None:
            continue
        if not hooks:
            raise AdaptError(
                f'--{option.replace("_", "-")} is an option of AutoBatchSizeHook, which is not '
                'on. Add --auto-adapt-batch-size Auto.'
            )
        for hook in hooks:
            hook[option] = value


def batch_size_hooks(cfg: Config) -> list[ConfigDict]:
    """The config's AutoBatchSizeHook entries, in any of their spellings and places."""
    hooks = [*(cfg.get('default_hooks') or {}).values(), *(cfg.get('custom_hooks') or [])]
    return [hook for hook in hooks if isinstance(hook, dict) and _is_ours(hook.get('type'))]


def set_hook_mode(cfg: Config, mode: str, is_default: bool = False) -> None:
    """Set the mode of the config's AutoBatchSizeHook, or add one after the other hooks."""
    hooks = batch_size_hooks(cfg)
    for hook in hooks:
        hook['mode'] = mode
    if not hooks and mode != 'none':
        said = {} if is_default else dict(mode=mode)
        cfg.custom_hooks = [*(cfg.get('custom_hooks') or []), dict(type=_HOOK, **said)]


def _is_ours(kind: object) -> bool:
    if isinstance(kind, type):
        return issubclass(kind, AutoBatchSizeHook)
    return type_name({'type': kind}) == AutoBatchSizeHook.__name__
