"""Finding the files that a command names, also as ``mmdet::...``."""

from __future__ import annotations

from pathlib import Path

from mmengine.config.utils import MODULE2PACKAGE

from mmadapt._cli.mistakes import did_you_mean
from mmadapt._core.errors import AdaptError
from mmadapt._core.paths import expand_path
from mmadapt._engine.packages import package_folder


def locate(name: str, kind: str, *, inside: str = '') -> Path:
    """Find a file of the user's, or ``toolbox::path`` under ``inside`` in that toolbox's .mim."""
    toolbox, separator, relative = name.partition('::')
    if separator:
        folder = toolbox_folder(toolbox) / '.mim' / inside
        path = folder / relative
        prefix, others = toolbox + separator, folder.rglob('*.py')
    else:
        path = Path(expand_path(name))
        folder, relative = path.parent, path.name
        prefix, others = name.removesuffix(relative), folder.glob('*')
    if path.is_file():
        return path
    names = [str(other.relative_to(folder)) for other in others if other.is_file()]
    hint = did_you_mean(relative, {other: prefix + other for other in names})
    raise AdaptError(f'There is no {kind} {name}.{hint}')


def locate_config(name: str) -> Path:
    return locate(name, 'config file', inside='configs')


def toolbox_folder(toolbox: str) -> Path:
    folder = package_folder(toolbox) if toolbox.isidentifier() else None
    if folder is not None:
        return Path(folder)
    if toolbox in MODULE2PACKAGE:
        raise AdaptError(f'This needs {MODULE2PACKAGE[toolbox]}, which is not installed.')
    raise AdaptError(f'{toolbox!r} is not a toolbox. Try mmpretrain, mmdet, mmseg or mmaction.')
