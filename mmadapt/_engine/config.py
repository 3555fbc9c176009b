"""The config of a running Runner: reading it, resolving its types, and replacing it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.registry import HOOKS, MODELS, PARAM_SCHEDULERS
from mmengine.runner import Runner

from mmadapt._core import rules
from mmadapt._core.recipe import copy_tree, lookup, type_name
from mmadapt._core.rescale import Change

_REGISTRIES = {'scheduler': PARAM_SCHEDULERS, 'hook': HOOKS, 'model': MODELS}
_REBUILT_KEYS = (
    'train_dataloader',
    'train_cfg',
    'optim_wrapper',
    'auto_scale_lr',
    'param_scheduler',
    'default_hooks',
    'custom_hooks',
)


def read_recipe(config: Config) -> dict[str, Any]:
    """The config as plain values, with the imports of a pure-Python config as dotted names."""
    return copy_tree(config.to_dict())


def buildable_recipe(config: Config, changes: Sequence[Change] = ()) -> dict[str, Any]:
    """The parts of the config that get rebuilt, with their imports resolved and changes made."""
    recipe = {key: copy_tree(config.get(key)) for key in _REBUILT_KEYS}
    for change in changes:
        if change.path[0] in recipe:
            lookup(recipe, change.path[:-1])[change.path[-1]] = change.new
    return recipe


def class_names(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__]


def resolve(role: str, spec: Mapping[str, Any]) -> Any:
    """What a spec's ``type`` names, as mmengine would find it; ``None`` if nothing."""
    kind = spec.get('type')
    if not isinstance(kind, str):
        return kind
    with _REGISTRIES[role].switch_scope_and_registry(spec.get('_scope_')) as registry:
        return registry.get(kind)


def lineage(role: str, spec: Mapping[str, Any]) -> Sequence[str]:
    """The names of the class that a spec builds and of its bases, nearest first."""
    try:
        cls = resolve(role, spec)
    except RuntimeError:
        # A model's dicts also name things from other registries, such as 'nn.ReLU'.
        if role != 'model' or type_name(spec) in rules.MODELS:
            raise
        cls = None
    return class_names(cls) if isinstance(cls, type) else [type_name(spec)]


def publish_config(runner: Runner, recipe: Mapping[str, Any]) -> str:
    """Make the Runner, its checkpoints and its dumped configs describe the run as it now is.

    Returns:
        The config as Python source.
    """
    source = runner.cfg.filename
    formats = runner.cfg._format_python_code
    text = Config(dict(recipe), format_python_code=formats).pretty_text
    runner.cfg = Config(dict(recipe), text, source, format_python_code=formats)
    formatted = _FormattedConfig(dict(recipe), text, source)
    runner.message_hub.update_info('cfg', text)
    runner.visualizer.add_config(formatted)
    dumped = os.path.join(runner.work_dir, os.path.basename(source or f'{runner.timestamp}.py'))
    # A config that lives in the work directory is the user's only copy of the recipe.
    if is_main_process() and os.path.realpath(dumped) != os.path.realpath(source or ''):
        formatted.dump(dumped)
    return text


class _FormattedConfig(Config):
    """Formatting a large config takes a second, so this one brings its text along."""

    @property
    def pretty_text(self) -> str:
        return self.text
