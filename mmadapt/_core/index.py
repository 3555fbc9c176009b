"""The toolboxes' published recipes, and which of them a config is a copy of.

``tools/make_recipe_index.py`` writes the file. To keep it small, each distinct setting is stored
once, as is each distinct part of a config, such as a backbone or a pipeline.
"""

from __future__ import annotations

import functools
import gzip
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from mmadapt._core.settings import WORKERS, Settings, is_tracked, tracked

FILE_NAME = 'recipes.json.gz'
# These say nothing of the training, or are set by whatever starts the run.
_IGNORED = ('val_', 'test_', 'tta_', 'vis', 'work_dir', 'launcher', 'load_from', 'resume')
_LONGEST_VALUE = 24
# A user may have replaced any part, so it counts for more what a config has kept of a recipe.
# The data set is replaced most often of all.
_COST_OF_A_LOSS, _COST_OF_LOST_DATA = 0.5, 1 / 64
# A recipe whose file name the config has is taken even if it needs so much more editing.
_WORTH_OF_A_NAME = 4


@dataclass(frozen=True)
class Published:
    """One recipe.

    Attributes:
        name: As in ``'mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py'``.
        parent: The recipe that it inherits from, if any.
        assigns: The sections, such as ``'optim_wrapper'``, in which its own file sets numbers.
        devices, batch_size: What it was tuned for. Both are 0 if nothing says.
        parts: Its places in the index's list of parts.
    """

    name: str
    parent: str
    assigns: Sequence[str]
    devices: int
    batch_size: int
    parts: Sequence[int]

    @property
    def file_name(self) -> str:
        return file_name_of(self.name)


def file_name_of(recipe: str) -> str:
    return recipe.rpartition(':')[2].rpartition('/')[2]


def features_of(settings: Settings) -> list[str]:
    """Each setting as ``name=value``. A long value is replaced by its checksum."""
    features = []
    for name, value in settings.items():
        if not name.startswith(_IGNORED):
            text = json.dumps(value)
            if len(text) > _LONGEST_VALUE and not is_tracked(name, value):
                text = f'"{zlib.crc32(text.encode()) % 2**20:x}"'
            features.append(f'{name}={text}')
    return features


class RecipeIndex:
    def __init__(self, features: list[str], parts: list[list[int]], recipes: list[Any]) -> None:
        self._features, self._parts = features, parts
        is_data = (features[part[0]].startswith('train_dataloader.dataset.') for part in parts)
        self._costs = [_COST_OF_LOST_DATA if each else _COST_OF_A_LOSS for each in is_data]
        self.recipes = {row[0]: Published(*row) for row in recipes}

    def features(self, recipe: Published) -> list[str]:
        return [self._features[at] for part in recipe.parts for at in self._parts[part]]

    def settings(self, recipe: Published) -> dict[str, Any]:
        """Those that are tracked."""
        pairs = (feature.split('=', 1) for feature in self.features(recipe))
        return tracked({name: json.loads(text) for name, text in pairs})

    def workers(self, recipe: Published) -> Any:
        """Those of its training loader."""
        pairs = dict(feature.split('=', 1) for feature in self.features(recipe))
        return json.loads(pairs.get(WORKERS[0], '0'))

    def at_path(self, path: str) -> Published | None:
        """The recipe that a toolbox keeps in this file."""
        folder, _, relative = path.replace('\\', '/').rpartition('/configs/')
        found = [each for name, each in self.recipes.items() if name.endswith(f'::{relative}')]
        return max(found, key=lambda each: each.name.partition('::')[0] in folder, default=None)

    def recognise(self, settings: Settings, file_name: str = '') -> list[Published]:
        """The recipes that a config has most in common with, if it is a copy of any."""
        held = {*features_of(settings)}
        is_held = [*map(held.__contains__, self._features)]
        kept = (sum(map(is_held.__getitem__, part)) for part in self._parts)
        by_part = [n - c * (len(part) - n) for n, part, c in zip(kept, self._parts, self._costs)]
        scores = [
            sum(map(by_part.__getitem__, each.parts))
            + _WORTH_OF_A_NAME * (each.file_name == file_name)
            for each in self.recipes.values()
        ]
        best = max(scores, default=0)
        nearest = [each for each, score in zip(self.recipes.values(), scores) if score == best]
        return [each for each in nearest if _is_copy(held, self.features(each))]


def _is_copy(held: set[str], features: list[str]) -> bool:
    """Any config has much of some recipe's boilerplate, and a copy may have another model."""

    def share(*sections: str) -> float:
        within = [each in held for each in features if each.startswith(sections)]
        return sum(within) / max(len(within), 1)

    training = share('optim_wrapper.', 'param_scheduler.', 'train_cfg.', 'auto_scale_lr.')
    return share('') >= 0.7 or (share('') >= 0.45 and share('model.') >= 0.5 and training >= 0.3)


@functools.lru_cache(maxsize=1)
def load_index() -> RecipeIndex:
    packed = files(__package__).joinpath(FILE_NAME).read_bytes()
    return RecipeIndex(**json.loads(gzip.decompress(packed)))
