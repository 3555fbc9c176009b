"""A config as a flat dict of settings, which is alike however the config was stored."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from mmadapt._core.recipe import Path, type_name
from mmadapt._core.rules import LOOKS_BATCH_DEPENDENT

# By names such as 'param_scheduler.LinearLR.end', in which a list's item is named by its type.
Settings = Mapping[str, Any]

BASE = 'auto_scale_lr.base_batch_size'
ENABLED = 'auto_scale_lr.enable'
BATCH_SIZES = ('train_dataloader.batch_sampler.batch_size', 'train_dataloader.batch_size')
WORKERS = ('train_dataloader.num_workers', 'val_dataloader.num_workers')
LENGTHS = ('train_cfg.max_epochs', 'train_cfg.max_iters')
_MULTIPLIER = re.compile(r'optim_wrapper\..*custom_keys\.(.*)\.lr_mult')
# PyYAML reads these as text.
_EXPONENT = re.compile(r'[-+]?[\d.]*\d[eE][-+]?\d{1,2}')


def walk_settings(node: Any, path: Path = (), name: str = '') -> Iterator[tuple[Path, str, Any]]:
    """The path, the name and the value of each setting. A list of plain values is one setting."""
    if path == ('param_scheduler',) and isinstance(node, Mapping) and 'type' in node:
        name += f'.{type_name(node)}'
    if isinstance(node, Mapping):
        for key, child in node.items():
            if key == 'type' and child is not None:
                yield (*path, key), f'{name}.type', type_name(node)
            elif key not in ('_scope_', '_delete_'):
                yield from walk_settings(child, (*path, key), f'{name}.{key}' if path else str(key))
    elif isinstance(node, (list, tuple)) and _holds_a_dict(node):
        seen: Counter[str] = Counter()
        for index, child in enumerate(node):
            kind = type_name(child) if isinstance(child, Mapping) else ''
            seen[kind] += 1
            label = kind if kind and seen[kind] == 1 else f'{kind}#{seen[kind]}'
            yield from walk_settings(child, (*path, index), f'{name}.{label}')
    else:
        yield path, name, node


def _holds_a_dict(node: Any) -> bool:
    is_list = isinstance(node, (list, tuple))
    return any(map(_holds_a_dict, node)) if is_list else isinstance(node, Mapping)


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    default = {BATCH_SIZES[-1]: 1} if isinstance(config.get('train_dataloader'), Mapping) else {}
    return {**default, **{name: _plain(value) for _, name, value in walk_settings(config)}}


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [*map(_plain, value)]
    if isinstance(value, str) and _EXPONENT.fullmatch(value):
        value = float(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(f'{float(value):.12g}')
        return int(number) if number.is_integer() else number
    return value if isinstance(value, (str, bool, type(None))) else type(value).__name__


def is_tracked(name: str, value: Any) -> bool:
    """Whether it may decide the batch, the LR, or when something happens in the run."""
    section, *parts = name.split('.')
    last = parts[-1] if parts else ''
    if section in ('param_scheduler', 'auto_scale_lr') or name in BATCH_SIZES:
        return True
    if section == 'optim_wrapper':
        return last in ('lr', 'lr_mult', 'accumulative_counts')
    is_number = isinstance(value, (int, float, list)) and not isinstance(value, bool)
    if section == 'model':
        return is_number and bool('epoch' in last or LOOKS_BATCH_DEPENDENT.search(last))
    if section in ('default_hooks', 'custom_hooks'):
        if len(parts) != 2:
            return 'epoch' in name and 'pipeline' not in name
        return is_number or last == 'save_last' or (last == 'type' and section == 'custom_hooks')
    return section == 'train_cfg' and is_number and len(parts) == 1


def tracked(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if is_tracked(name, value)}


def whole(value: Any) -> int | None:
    return value if type(value) is int and value >= 1 else None


def batch_size_of(settings: Settings) -> int | None:
    return whole(next((settings[name] for name in BATCH_SIZES if name in settings), None))


def accumulation_of(settings: Settings) -> int:
    counts = (v for name, v in settings.items() if name.endswith('.accumulative_counts'))
    return max(filter(whole, counts), default=1)


def length_of(settings: Settings) -> list[Any]:
    """The run's length with its unit, as in ``[12, 'epochs']``. Empty if there is none."""
    units = zip(LENGTHS, ('epochs', 'iterations'))
    return next(([settings[name], unit] for name, unit in units if settings.get(name)), [])


def is_complete(settings: Settings) -> bool:
    """Whether it could train, unlike a file that holds only a schedule or a model."""
    return bool(batch_size_of(settings) and lrs_of(settings) and length_of(settings))


def lrs_of(settings: Settings) -> dict[str, Any]:
    """The settings that give the peak LR: the optimizer's, and a scheduler's that replaces it."""
    found = {}
    for name, value in settings.items():
        owner, _, last = name.rpartition('.')
        if name.startswith('optim_wrapper.') and last == 'lr':
            found[name] = value
        elif name.startswith('param_scheduler.') and 'LR' in owner:
            start = settings.get(f'{owner}.start_factor', 1 / 3)
            stays = last == 'factor' and 'Constant' in owner and f'{owner}.end' not in settings
            rises_to = last == 'end_factor' and value > start and not settings.get(f'{owner}.begin')
            if last == 'eta_max' or ((stays or rises_to) and value != 1):
                found[name] = value
    return found


def multiplies_every_lr(names: Sequence[str], parameters: Sequence[str]) -> bool:
    """Whether the ``lr_mult`` settings among ``names`` leave no parameter at its old LR."""
    keys = [match[1] for match in map(_MULTIPLIER.fullmatch, names) if match]
    return bool(keys) and all(any(key in each for key in keys) for each in parameters or [''])
