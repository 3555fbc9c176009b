"""The files that a config inherits from. A loaded ``Config`` has lost which of them set what.

It still has their text, so they are run again from that, and not from files that may have changed.
"""

from __future__ import annotations

import ast
import io
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.config import ConfigDict

from mmadapt._core.origin import ORIGIN_KEY, Layer
from mmadapt._core.settings import lrs_of, settings_of, walk_settings
from mmadapt._engine.config import overridden_keys
from mmadapt._engine.patch import Patch

# The functions through which mmengine reads each file, in its two styles of config.
_READERS = ('_file2dict', '_parse_lazy_import')
_HEADER = re.compile(r'^((?:/|[A-Za-z]:\\|\\\\).*\.(?:py|json|ya?ml))\n', re.MULTILINE)
_FILES = '_mmadapt_files'


class _InheritedInt(int):
    """A number that a base has set. Whatever a file assigns is a plain one, though it be equal."""


class _InheritedFloat(float):
    pass


_INHERITED = {int: _InheritedInt, float: _InheritedFloat}


def layers_of(config: Config) -> list[Layer]:
    """The files through which a config inherits its optimizer, and last its options."""
    if _FILES not in vars(config):
        vars(config)[_FILES] = _replay(config) if config.filename else []
    recipe = config.to_dict()
    record = recipe.pop(ORIGIN_KEY, None)
    keys = [key.split('.') for key in overridden_keys(config) or _keys_in(sys.argv)]
    assigned = {
        name
        for path, name, _ in walk_settings(recipe)
        if any([*map(str, path[: len(key)])] == key for key in keys)
    }
    return [*vars(config)[_FILES], Layer('', settings_of(recipe), assigned, record=record)]


def _keys_in(arguments: list[str]) -> list[str]:
    """Those that a toolbox's own train.py was given."""
    given = itertools.dropwhile(lambda each: not each.startswith('--cfg-options'), arguments)
    pairs = [each.removeprefix('--cfg-options').lstrip('=') for each in given]
    pairs = [*itertools.takewhile(lambda each: not each.startswith('--'), pairs)]
    return [each.partition('=')[0] for each in pairs if '=' in each]


def texts_of(config: Config) -> dict[str, str]:
    """The text of each file as it was loaded, by its path. The config's own comes last."""
    own = _absolute(config.filename)
    before, *pieces = _HEADER.split(config.text)
    if before or not pieces:  # A pure-Python config keeps only its own text.
        return {own: config.text}
    files: list[tuple[str, str]] = []
    for path, text in zip(pieces[::2], pieces[1::2]):
        if files and files[-1][0].endswith('.py') and not _is_python(files[-1][1]):
            last, begun = files.pop()  # That was no header, but a line in a string.
            path, text = last, f'{begun}{path}\n{text}'
        files.append((path, text))
    return dict(files)


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def _replay(config: Config) -> list[Layer]:
    texts, stock_path = texts_of(config), Config._get_cfg_path
    chains: list[list[Layer]] = [[]]

    def open_as_loaded(filename: str, mode: str = 'r', **options: Any) -> Any:
        text = texts.get(_absolute(filename)) if mode == 'r' else None
        return open(filename, mode, **options) if text is None else io.StringIO(text)

    def find_base(base: str, filename: str) -> tuple[str, str | None]:
        """For ``mmdet::...``, mmengine would read all of the toolbox's model index."""
        scope, _, relative = base.rpartition('::')
        known = [path for path in texts if scope and path.endswith(f'/configs/{relative}')]
        return (known[0], scope) if known else stock_path(base, filename)

    def noting(read: Callable[..., Any]) -> Any:
        def read_and_note(filename: str, *args: Any, **kwargs: Any) -> Any:
            chains.append([])
            result = read(filename, *args, **kwargs)
            chain = [*chains.pop(), _layer_of(_absolute(filename), result[0])]
            if lrs_of(chain[-1].settings) or len(chains) == 1:
                chains[-1] = chain
            _mark_inherited(result[0])
            return result

        return staticmethod(read_and_note)

    module = sys.modules[Config.__module__]
    with ExitStack() as stack:
        for name in _READERS:
            stack.enter_context(Patch(Config, name, noting(getattr(Config, name))))
        stack.enter_context(Patch(Config, '_get_cfg_path', staticmethod(find_base)))
        stack.enter_context(Patch(module, 'open', open_as_loaded))
        stack.enter_context(Patch(module, 'check_file_exist', lambda filename: None))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter('ignore')  # The user saw them when the config was first loaded.
        Config.fromfile([*texts][-1], import_custom_modules=False)
    return chains[0]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _layer_of(path: str, loaded: Any) -> Layer:
    recipe = ConfigDict(loaded).to_dict()
    record = recipe.pop(ORIGIN_KEY, None)
    assigned = {name for _, name, value in walk_settings(recipe) if _is_assigned(value)}
    return Layer(path, settings_of(recipe), assigned, _is_published(Path(path)), record)


def _is_assigned(value: Any) -> bool:
    is_list = isinstance(value, (list, tuple))
    return any(map(_is_assigned, value)) if is_list else type(value) in _INHERITED


def _mark_inherited(node: Any) -> Any:
    if isinstance(node, dict):
        for key, child in [*dict.items(node)]:
            dict.__setitem__(node, key, _mark_inherited(child))
    elif type(node) in (list, tuple):
        return type(node)(map(_mark_inherited, node))
    return _INHERITED[type(node)](node) if type(node) in _INHERITED else node


def _is_published(file: Path) -> bool:
    """Whether the file came in a toolbox's wheel, or is in the model index of a clone."""
    file = file.resolve()
    if {'site-packages', 'dist-packages'}.intersection(file.parts):
        return True
    return any(
        f'{folder.name}/{file.relative_to(folder).as_posix()}' in index.read_text(encoding='utf-8')
        for folder in file.parents[:2]
        for index in folder.glob('metafile.y*ml')
    )
