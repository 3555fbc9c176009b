"""A part of audit_recipe_batches.py: a recipe stored in the ways in which users store one.

Every form has other data and another number of classes. It is right if the LR as written is taken
to belong to the recipe's batch, or, where the LR was changed too, to the configured one. A copy
whose new batch and LR make it another published recipe cannot be told from that, and counts as it.
"""

from __future__ import annotations

import copy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from mmengine import Config

from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._core.errors import AdaptError
from mmadapt._core.index import load_index
from mmadapt._core.origin import find_origin
from mmadapt._core.recipe import configured_batch_size
from mmadapt._core.recipe_batch import RecipeBatch, find_recipe_batch
from mmadapt._core.settings import BATCH_SIZES, walk_settings
from mmadapt._engine.config import config_text, overridden_keys

SECONDS: list[float] = []


def judge_forms(path: Path, recipe: dict[str, Any], tuned: RecipeBatch) -> dict[str, Any]:
    settings = [('.'.join(map(str, at)), name, value) for at, name, value in walk_settings(recipe)]
    size = configured_batch_size(recipe) // 2 or 2
    data = {
        key: 3 if name.endswith('num_classes') else 'data/mine'
        for key, name, _ in settings
        if name.startswith(('model.', 'train_dataloader.'))
        and name.endswith(('num_classes', 'data_root', 'ann_file'))
    }
    batch = {**data, 'train_dataloader.batch_size': size}
    batch.update({key: size for key, name, _ in settings if name in BATCH_SIZES})
    # Scaled linearly, as the toolboxes advise. That may well be the LR of a related recipe.
    share = size / tuned.global_batch_size if size != tuned.global_batch_size else 0.3
    lrs = [each for each in settings if each[1].startswith('optim_') and each[1].endswith('.lr')]
    both = {**batch, **{key: lr * share for key, _, lr in lrs}}

    total, own = tuned.global_batch_size * tuned.accumulation, size * tuned.accumulation
    if (recipe.get('auto_scale_lr') or {}).get('enable'):
        own = total
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        forms = {
            'as a child': (child(folder / 'child.py', path, data), total),
            'flattened': (flattened(folder / path.name, recipe, data), total),
            'renamed': (flattened(folder / 'mine.py', recipe, data), total),
            'with the batch changed': (
                flattened(folder / 'mine.py', recipe, batch),
                total if tuned.source else own,
            ),
            'with batch and LR changed': (flattened(folder / path.name, recipe, both), own),
            'as options': (with_options(path, both), own),
        }
        return {form: judge(*pair, 'changed' in form) for form, pair in forms.items()}


def child(path: Path, base: Path, edits: dict[str, Any]) -> Config:
    lines = [f'_base_ = {str(base)!r}']
    for key, value in edits.items():
        steps = (f'[{int(step) if step.isdigit() else step!r}]' for step in key.split('.'))
        lines.append(f'_base_{"".join(steps)} = {value!r}')
    path.write_text('\n'.join(lines))
    return Config.fromfile(path, import_custom_modules=False)


def flattened(path: Path, recipe: dict[str, Any], edits: dict[str, Any]) -> Config:
    edited = Config(copy.deepcopy(recipe))
    edited.merge_from_dict(edits)
    path.write_text(config_text(edited.to_dict(), formats=False))
    return Config.fromfile(path, import_custom_modules=False)


def with_options(path: Path, edits: dict[str, Any]) -> Config:
    config = Config.fromfile(path, import_custom_modules=False)
    config.merge_from_dict(edits)
    overridden_keys(config).extend(edits)
    return config


def judge(config: Config, expected: int, is_resized: bool) -> tuple[str, str]:
    start = time.process_time()
    origin = find_origin(layers_of(config), load_index())
    SECONDS.append(time.process_time() - start)
    try:
        found = find_recipe_batch(origin, 1)
    except AdaptError as error:
        return 'stated', ' '.join(str(error).split())
    if found.global_batch_size * found.accumulation == expected:
        return 'right', ''
    if origin.recipe and not (origin.own_batch or origin.own_lr) and is_resized:
        return 'right', f'with this batch and LR, it is the published {origin.recipe}'
    return 'wrong', f'{found} by {found.source or found.note}, not {expected}'


def recognition_times() -> str:
    start = time.process_time()
    load_index.__wrapped__()
    loading = f'{time.process_time() - start:.3f} s to load the index'
    if len(SECONDS) < 2:
        return loading
    median, high = statistics.median(SECONDS), statistics.quantiles(SECONDS, n=100)[-1]
    return f'{median:.3f} s of CPU, {high:.3f} s at the 99th percentile, and {loading}'
