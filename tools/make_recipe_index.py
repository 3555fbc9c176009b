"""Write the index of published recipes that ships in the package.

It needs all six toolboxes, which the classic stack has. A recipe's batch is what its authors state,
in its name or as ``auto_scale_lr.base_batch_size``; the clue nearest to the recipe wins.

Usage: .envs/classic/bin/python tools/make_recipe_index.py
"""

from __future__ import annotations

import gzip
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine import Config

import mmadapt.compat
from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._core.index import FILE_NAME, RecipeIndex, features_of
from mmadapt._core.origin import Layer, find_origin
from mmadapt._core.recipe_batch import find_recipe_batch
from mmadapt._core.settings import is_complete, is_tracked
from mmadapt._engine.packages import package_folder

TOOLBOXES = ('mmpretrain', 'mmdet', 'mmseg', 'mmaction', 'mmyolo', 'mmpose')


def published_recipes() -> Iterator[tuple[str, list[Layer]]]:
    for toolbox in TOOLBOXES:
        if (package := package_folder(toolbox)) is None:
            sys.exit(f'{toolbox} is not installed. Run this on the classic stack.')
        folder = Path(package, '.mim/configs')
        for path in sorted(folder.rglob('*.py')):
            try:
                config = Config.fromfile(path, import_custom_modules=False)
            except Exception as error:
                print(f'Left out, as mmengine cannot read it: {path.name} ({error!r})')
                continue
            *files, _ = layers_of(config)
            if '_base_' not in path.parts and 'model' in config and is_complete(files[-1].settings):
                yield f'{toolbox}::{path.relative_to(folder).as_posix()}', files


def make_index(recipes: list[tuple[str, list[Layer]]]) -> dict[str, Any]:
    names = {files[-1].path: name for name, files in recipes}
    features = sorted({each for _, files in recipes for each in features_of(files[-1].settings)})
    places = {feature: at for at, feature in enumerate(features)}
    parts: dict[tuple[int, ...], int] = {}
    rows, empty = [], RecipeIndex([], [], [])
    for name, files in recipes:
        *bases, own = files
        groups = defaultdict(list)
        for feature in features_of(own.settings):
            section, *rest = feature.partition('=')[0].split('.')
            groups[section, rest[0] if len(rest) > 1 else ''].append(places[feature])
        batch = find_recipe_batch(find_origin(files, empty), 1)
        assigns = {n.partition('.')[0] for n in own.assigned if is_tracked(n, own.settings[n])}
        rows.append(
            [
                name,
                names.get(bases[-1].path, '') if bases else '',
                sorted(assigns),
                *((batch.devices, batch.batch_size) if batch.source else (0, 0)),
                sorted(parts.setdefault(tuple(sorted(ids)), len(parts)) for ids in groups.values()),
            ]
        )
    return dict(features=features, parts=[*map(list, parts)], recipes=rows)


def main() -> None:
    warnings.simplefilter('ignore')
    index = make_index([*published_recipes()])
    path = Path(mmadapt.__file__).parent / '_core' / FILE_NAME
    path.write_bytes(gzip.compress(json.dumps(index, separators=(',', ':')).encode(), mtime=0))
    print(f'{len(index["recipes"])} recipes, {path.stat().st_size / 1000:.0f} KB.')


if __name__ == '__main__':
    main()
