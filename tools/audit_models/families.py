"""One training config from each config folder of the toolboxes."""

from __future__ import annotations

import re
from pathlib import Path

from mmengine import Config

from mmadapt._engine.packages import package_folder
from tools.audit_models.special import special_of

TOOLBOXES = ('mmpretrain', 'mmdet', 'mmseg', 'mmaction', 'mmyolo')
# The words in a file's name that mark a small model, from the smallest.
_SMALL = 'atto nano n xxsmall tiny t b0 400mf hr18s w18 s12 l1 small s r50 resnet50 r18 base b'
_TO_TRAIN = ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper')


class NotAuditedError(Exception):
    """Says why a family cannot be trained here."""


def folders() -> dict[str, Path]:
    """The families of the installed toolboxes, by names such as ``mmdet/fcos``."""
    found = {}
    for toolbox in filter(package_folder, TOOLBOXES):
        root = Path(str(package_folder(toolbox))) / '.mim/configs'
        for folder in sorted(root.glob('*/*' if toolbox == 'mmaction' else '*')):
            if folder.is_dir() and not {'_base_', '__pycache__'} & {*folder.parts}:
                found[f'{toolbox}/{folder.relative_to(root)}'] = folder
    return found


def config_of(family: str) -> tuple[str, dict]:
    """The name and the settings of the family's smallest config that trains."""
    if reason := special_of(family).left_out:
        raise NotAuditedError(reason)
    folder = folders()[family]

    def size(path: Path) -> tuple:
        words = re.split(r'[-_.]', path.stem)
        rank = next((at for at, word in enumerate(_SMALL.split()) if word in words), 99)
        return len(path.parts), rank, len(path.stem), path.stem

    for path in sorted(folder.rglob(special_of(family).config), key=size):
        try:
            config = Config.fromfile(path, import_custom_modules=False)
        except (ImportError, KeyError, OSError, RuntimeError):  # mmengine cannot read it here.
            continue
        if all(config.get(key) for key in _TO_TRAIN):
            return str(path.relative_to(folder)), config.to_dict()
    raise NotAuditedError('No config in the folder trains a model')
