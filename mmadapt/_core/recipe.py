"""Reading a training config that is given as plain dicts and lists."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from mmadapt._core import rules
from mmadapt._core.errors import AdaptError

Path = tuple[str | int, ...]
# Gives the names of the class that a spec builds and of its bases, nearest first.
# The first argument is 'scheduler', 'hook' or 'model'.
Lineage = Callable[[str, Mapping[str, Any]], Sequence[str]]

HOOK_NAME = 'AutoBatchSizeHook'
FROM_CONFIG = 'Build the Runner with Runner.from_cfg'


def type_name(spec: Mapping[str, Any]) -> str:
    """The class name in a spec's ``type``, which may be a dotted string or a class."""
    kind = spec.get('type', '')
    return getattr(kind, '__name__', str(kind)).rsplit('.', 1)[-1]


def dotted(path: Path) -> str:
    """The path as ``--cfg-options`` spells it."""
    return '.'.join(map(str, path))


def name_only(role: str, spec: Mapping[str, Any]) -> Sequence[str]:
    return [type_name(spec)]


def check_supported(config: Mapping[str, Any]) -> None:
    """Raise an AdaptError unless the whole of this recipe can be rescaled."""
    if 'Flexible' in str(config.get('runner_type')) or config.get('strategy'):
        refuse('FlexibleRunner builds the optimizer and the schedulers inside its strategy')
    for key in ('train_dataloader', 'train_cfg', 'optim_wrapper'):
        if not isinstance(config.get(key), Mapping):
            refuse(
                f'the config has no dict under {key!r}. {FROM_CONFIG}, from a config that '
                "describes the loader, the loop and the optimizer; or use mode='auto'"
            )
    if unknown := sorted(set(config['train_cfg']) - rules.LOOP_ARGUMENTS):
        refuse(f'train_cfg has arguments that may depend on the batch size: {", ".join(unknown)}')
    for path, loader in loader_specs(config):
        if not isinstance(loader_batch_size(loader), int):
            refuse(f'{path[0]} has batch_size={loader_batch_size(loader)!r}, not one whole number')
        for key in ('sampler', 'batch_sampler'):
            if not isinstance(loader.get(key) or {}, Mapping):
                refuse(f'the {key} in {path[0]} is a built object, not a dict')
    if not any('lr' in spec for _, spec in nested_dicts(config['optim_wrapper'])):
        refuse('optim_wrapper sets no lr. Write the learning rate into its optimizer dict')
    if not all(isinstance(spec, Mapping) for _, spec in scheduler_specs(config)):
        refuse('param_scheduler holds a built scheduler, not a dict')


def refuse(reason: str) -> NoReturn:
    raise AdaptError(f'{HOOK_NAME} cannot rescale this run: {reason}.')


def counts_iterations(config: Mapping[str, Any]) -> bool:
    return 'max_iters' in config['train_cfg']


def loader_batch_size(loader: Mapping[str, Any]) -> Any:
    """A loader's real batch size: one inside the batch sampler wins."""
    inner = loader.get('batch_sampler')
    if isinstance(inner, Mapping) and 'batch_size' in inner:
        return inner['batch_size']
    return loader.get('batch_size', 1)


def with_batch_size(loader: Mapping[str, Any], size: int) -> dict[str, Any]:
    """A loader's spec at another size, wherever it gives one."""
    resized = {**loader, 'batch_size': size}
    for key in ('sampler', 'batch_sampler'):
        if 'batch_size' in (loader.get(key) or {}):
            resized[key] = {**loader[key], 'batch_size': size}
    return resized


def configured_batch_size(config: Mapping[str, Any]) -> int:
    return loader_batch_size(config['train_dataloader'])


def loader_specs(config: Mapping[str, Any]) -> list[tuple[Path, Mapping[str, Any]]]:
    """The training loader, and those that mmaction2's multi-loader loop reads beside it."""
    others = enumerate(config['train_cfg'].get('other_loaders', ()))
    return [
        (('train_dataloader',), config['train_dataloader']),
        *((('train_cfg', 'other_loaders', index), loader) for index, loader in others),
    ]


def loader_batch_sizes(config: Mapping[str, Any], batch_size: int) -> list[int]:
    """The size of each of :func:`loader_specs`, in proportion to the first one's."""
    growth = batch_size / configured_batch_size(config)
    return [max(round(loader_batch_size(spec) * growth), 1) for _, spec in loader_specs(config)]


def scheduler_specs(config: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Every scheduler: alone, in a list, or under the name of its optimizer."""

    def walk(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if isinstance(node, (list, tuple)) or (isinstance(node, Mapping) and 'type' not in node):
            for key, child in _children(node):
                yield from walk(child, (*path, key))
        elif node is not None:
            yield path, node

    return walk(config.get('param_scheduler'), ('param_scheduler',))


def hook_specs(config: Mapping[str, Any]) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    for group in ('default_hooks', 'custom_hooks'):
        for key, spec in _children(config.get(group)):
            if isinstance(spec, Mapping):
                yield (group, key), spec


def lookup(node: Any, path: Sequence[str | int]) -> Any:
    for key in path:
        node = node[key]
    return node


def copy_tree(node: Any) -> Any:
    """Copy dicts, lists and tuples, and share every other object, such as a built data set."""
    if isinstance(node, Mapping):
        return {key: copy_tree(child) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(copy_tree(child) for child in node)
    return node


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, (list, tuple)) else []


def nested_dicts(node: Any, path: Path = ()) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    if isinstance(node, Mapping):
        yield path, node
    for key, child in _children(node):
        yield from nested_dicts(child, (*path, key))


def setting_of(config: Any, setting: str, default: Any = None) -> Any:
    """The value under a dotted name such as ``param_scheduler.0.end``."""
    for key in setting.split('.'):
        children = {str(name): child for name, child in _children(config)}
        if key not in children:
            return default
        config = children[key]
    return config


def parse_dumped_config(text: str) -> dict[str, Any]:
    """Read the config text in a checkpoint without running it. What is not a literal is None."""

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
            positional = value_of(node.args[0]) if node.args else {}
            return {**(positional or {}), **{kw.arg: value_of(kw.value) for kw in node.keywords}}
        if isinstance(node, (ast.List, ast.Tuple)):
            return (list if isinstance(node, ast.List) else tuple)(map(value_of, node.elts))
        with suppress(ValueError):
            return ast.literal_eval(node)
        return None

    with suppress(SyntaxError):
        assignments = (node for node in ast.parse(text).body if isinstance(node, ast.Assign))
        return {ast.unparse(node.targets[0]): value_of(node.value) for node in assignments}
    return {}
