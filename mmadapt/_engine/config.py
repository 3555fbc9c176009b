"""The config of a running Runner: reading it, resolving its types, and replacing it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config
from mmengine.registry import HOOKS, MODELS, PARAM_SCHEDULERS
from mmengine.runner import Runner

from mmadapt._core import rules
from mmadapt._core.origin import ORIGIN_KEY
from mmadapt._core.recipe import copy_tree, hook_specs, lookup, type_name
from mmadapt._core.rescale import Change

_REGISTRIES = {'scheduler': PARAM_SCHEDULERS, 'hook': HOOKS, 'model': MODELS}
# mmengine's error for a type that it cannot find begins with that type.
_NEEDS_MMADAPT = 'Install mmadapt to train this config, as it'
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
    return copy_tree({key: value for key, value in config.to_dict().items() if key != ORIGIN_KEY})


def overridden_keys(config: Config) -> list[str]:
    """Those that ``mmadapt``'s ``--cfg-options`` has set. Add to the list to note one."""
    return vars(config).setdefault('_mmadapt_options', [])


def config_text(recipe: Mapping[str, Any], formats: bool = True) -> str:
    """Python source that loads as the recipe."""
    return Config(_with_loadable_floats(dict(recipe)), format_python_code=formats).pretty_text


class _NotFinite(float):
    """mmengine would write a bare ``inf``."""

    def __str__(self) -> str:
        return f"float('{float(self)}')"


def _with_loadable_floats(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _with_loadable_floats(child) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(_with_loadable_floats, node))
    return _NotFinite(node) if isinstance(node, float) and not math.isfinite(node) else node


def buildable_recipe(config: Config, changes: Sequence[Change] = ()) -> dict[str, Any]:
    """The parts of the config that get rebuilt, with their imports resolved and changes made."""
    recipe = {key: copy_tree(config.get(key)) for key in _REBUILT_KEYS}
    for change in changes:
        if change.path[0] in recipe:
            lookup(recipe, change.path[:-1])[change.path[-1]] = change.new
    return recipe


def plain_changes(changes: Sequence[Change]) -> list[dict[str, Any]]:
    return [{'setting': each.setting, 'old': each.old, 'new': each.new} for each in changes]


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
    """Make the Runner, its checkpoints and its visualizer describe the run as it now is.

    The work directory's copy of the config stays the user's own.

    Returns:
        The config as Python source.
    """
    source = runner.cfg.filename
    formats = runner.cfg._format_python_code
    text = config_text(recipe, formats)
    runner.cfg = Config(dict(recipe), text, source, format_python_code=formats)
    runner.message_hub.update_info('cfg', text)
    runner.visualizer.add_config(_FormattedConfig(dict(recipe), text, source))
    return text


def fallback_without_mmadapt(recipe: Mapping[str, Any]) -> str:
    """Lines that end a config's text, if it has hooks that only mmadapt provides."""
    own = [
        (path, spec['type'])
        for path, spec in hook_specs(recipe)
        if getattr(resolve('hook', spec), '__module__', '').startswith('mmadapt.')
    ]
    if not own:
        return ''
    lines = [
        f'default_hooks.pop({path[1]!r}, None)' for path, _ in own if path[0] != 'custom_hooks'
    ]
    if kinds := [kind for path, kind in own if path[0] == 'custom_hooks']:
        lines.append(f"custom_hooks = [h for h in custom_hooks if h['type'] not in {kinds!r}]")
    if 'mmadapt' in str(recipe.get('custom_imports')):
        lines.append("custom_imports['allow_failed_imports'] = True")
    # Two keys, so that a config which inherits this one and replaces either still cannot train.
    lines += [
        f'train_cfg = dict(type={_NEEDS_MMADAPT!r})',
        f'optim_wrapper = dict(constructor={_NEEDS_MMADAPT!r})',
        'resume = False',
    ]
    # An import statement would make mmengine read the file as a pure-Python config.
    return (
        '\n\n# Where mmadapt is not installed, this config can be tested but not trained.\n'
        "if __import__('importlib.util').util.find_spec('mmadapt') is None:\n"
        + ''.join(f'    {line}\n' for line in lines)
    )


class _FormattedConfig(Config):
    """Formatting a large config takes a second, so this one brings its text along."""

    @property
    def pretty_text(self) -> str:
        return self.text
