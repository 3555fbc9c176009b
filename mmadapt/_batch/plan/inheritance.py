"""The files that a config inherits from. A loaded ``Config`` has lost which of them set what."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine import Config

from mmadapt._core.origin import ConfigFile, Settings
from mmadapt._engine.patch import Patch

# The functions through which mmengine reads each file, in its two styles of config.
_READERS = ('_file2dict', '_parse_lazy_import')


def read_inheritance(path: str) -> ConfigFile:
    """Load a config again, and note the settings as they stand after each of its files."""
    bases: list[list[ConfigFile]] = [[]]

    def noting(read: Callable[..., Any]) -> Any:
        def read_and_note(filename: str, *args: Any, **kwargs: Any) -> Any:
            bases.append([])
            result = read(filename, *args, **kwargs)
            file = Path(os.path.abspath(os.path.expanduser(filename)))
            own_bases = tuple(bases.pop())
            settings = Settings.of(result[0])
            bases[-1].append(
                ConfigFile(
                    str(file), settings, own_bases, _declares_base(file), _is_published(file)
                )
            )
            return result

        return staticmethod(read_and_note)

    first, second = (Patch(Config, name, noting(getattr(Config, name))) for name in _READERS)
    with first, second, warnings.catch_warnings():
        warnings.simplefilter('ignore')  # The user saw them when the config was first loaded.
        Config.fromfile(path, import_custom_modules=False)
    return bases[0][0]


def _declares_base(file: Path) -> bool:
    """Whether the file itself writes ``base_batch_size``, even if with the value it inherits."""
    text = file.read_text(encoding='utf-8')
    if 'base_batch_size' not in text:
        return False
    if file.suffix != '.py':
        return True
    return any(
        isinstance(node, (ast.Assign, ast.Expr))
        and all(word in ast.unparse(node) for word in ('auto_scale_lr', 'base_batch_size'))
        for node in ast.parse(text).body
    )


def _is_published(file: Path) -> bool:
    """Whether the file came in a toolbox's wheel, or is in the model index of a clone."""
    file = file.resolve()
    if {'site-packages', 'dist-packages'}.intersection(file.parts):
        return True
    return any(
        f'/{file.name}' in index.read_text(encoding='utf-8')
        for folder in file.parents[:2]
        for index in folder.glob('metafile.y*ml')
    )
