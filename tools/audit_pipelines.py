"""Compare FastPipelineHook's samples with stock's, for every distinct upstream train pipeline.

Each pipeline reads 20 synthetic records, among them grey, palette and EXIF-rotated images, crowds
and images with no boxes. Every sample, and the state of the generators after it, must be equal bit
for bit. Pipelines that a hook switches to count too. Results are saved as they come, and a second
call goes on from there. Exits with 1 if any differs.

A step that needs a library which is not installed is left out, and the verdict says so.

Usage: python tools/audit_pipelines.py [--out FOLDER] [--toolbox NAME]
"""

from __future__ import annotations

import argparse
import copy
import hashlib
import importlib
import json
import pickle
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from image_data import Records, awkward_records
from mmengine import Config, DefaultScope
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, TRANSFORMS
from mmengine.runner import set_random_seed

import mmadapt.compat  # noqa: F401
from mmadapt._engine.datasets import walk_datasets
from mmadapt._engine.packages import package_folder
from mmadapt._loading.check import ERROR, Fingerprint, first_difference, read_sample
from mmadapt._loading.fast import pipeline

TOOLBOXES = ('mmpretrain', 'mmdet', 'mmseg', 'mmaction')
SAMPLES = 20
SIZES = [(640, 480), (333, 500), (427, 640), (501, 375), (97, 61), (612, 612), (640, 213)] * 3
# A data set's pipeline, then that of a MultiImageMixDataset around it and the types that it skips.
Stages = tuple[list, list | None, list | None]


def _configs(toolbox: str) -> Path:
    return Path(str(package_folder(toolbox))) / '.mim/configs'


def pipelines_of(toolbox: str) -> dict[str, tuple[Stages, list[str]]]:
    """Each distinct pipeline, with the configs that use it."""
    folder, found = _configs(toolbox), {}
    for path in sorted(folder.rglob('*.py')):
        try:
            config = Config.fromfile(path, import_custom_modules=False).to_dict()
        except Exception:
            continue
        for stages in _train_stages(config):
            key = hashlib.sha256(repr((toolbox, stages)).encode()).hexdigest()[:12]
            found.setdefault(key, (stages, []))[1].append(str(path.relative_to(folder)))
    return found


def _train_stages(config: dict) -> Iterator[Stages]:
    loader = config.get('train_dataloader')
    found = list(_stages(loader.get('dataset'))) if isinstance(loader, dict) else []
    yield from found
    for hook in config.get('custom_hooks') or []:
        later = [hook.get('switch_pipeline')]
        later += [step.get('train_pipeline') for step in hook.get('schedule', [])]
        yield from ((steps, None, None) for steps in later if steps)
        if hook.get('type') == 'YOLOXModeSwitchHook':
            skipped = list(hook.get('skip_type_keys', ['Mosaic', 'RandomAffine', 'MixUp']))
            yield from ((inner, outer, skipped) for inner, outer, _ in found if outer)


def _stages(spec: Any) -> Iterator[Stages]:
    if not isinstance(spec, dict):
        return
    inner = [
        stages for each in spec.get('datasets', [spec.get('dataset')]) for stages in _stages(each)
    ]
    if spec.get('type') == 'MultiImageMixDataset':
        yield from ((steps, spec['pipeline'], None) for steps, _, _ in inner)
    elif inner:
        yield from inner
    elif spec.get('pipeline'):
        yield spec['pipeline'], None, None


def build(stages: Stages, records: list[dict]) -> Any:
    inner, outer, skipped = copy.deepcopy(stages)
    dataset = Records(records, inner, max_refetch=30)
    if outer is None:
        return dataset
    scope = DefaultScope.get_current_instance().scope_name
    return DATASETS.get(f'{scope}.MultiImageMixDataset')(dataset, outer, skip_type_keys=skipped)


def audit(stages: Stages, records: list[dict]) -> tuple[str, str]:
    """A verdict and its reason."""
    inner, outer, skipped = stages
    missing = [step for step in (*inner, *(outer or ())) if not _can_build(step)]
    inner, outer = (steps and [s for s in steps if s not in missing] for steps in (inner, outer))
    records = [record | _expected_by(inner, record) for record in records]
    stock, fast = (build((inner, outer, skipped), records) for _ in range(2))
    holders = [each for each in map(pipeline.holder_of, walk_datasets(fast)) if each is not None]
    if not pipeline.sort_transforms(holders)[0]:
        return 'untouched', ''
    with pipeline.sped_up(holders):
        theirs, ours = _read(stock), _read(fast)
    for index, pair in enumerate(zip(theirs, ours)):
        if part := first_difference(*pair):
            return 'differs', f'{part} of sample {index}: {[each.get(part) for each in pair]}'
    errors = [sample[ERROR] for sample in theirs if ERROR in sample]
    if len(theirs) - len(errors) < SAMPLES:
        return 'needs other data', f'{len(errors)} times {errors[0]}, in stock and with the hook'
    if missing:
        return 'equal without a step', ', '.join(str(step['type']) for step in missing)
    return 'equal', ''


def _expected_by(steps: list[dict], record: dict) -> dict:
    """What the pipeline's own data set would have put into a record."""
    kinds = [str(step['type']) for step in steps]
    fields: dict = dict(reduce_zero_label=any(step.get('reduce_zero_label') for step in steps))
    if 'LoadProposals' in kinds:
        fields['proposals'] = dict(bboxes=np.float32([[1, 2, 30, 40]]), scores=np.float32([1]))
    if not any('LoadImage' in kind for kind in kinds):  # as with CIFAR
        fields['img'] = cv2.imread(record['img_path'])
    return fields


def _can_build(step: dict) -> bool:
    try:
        TRANSFORMS.build(copy.deepcopy(step))
    except Exception:
        return False
    return True


def _read(dataset: Any) -> list[Fingerprint]:
    """Go on past the samples on which the pipeline raises, unless it does on most."""
    set_random_seed(0)
    read: list[Fingerprint] = []
    while (good := sum(ERROR not in each for each in read)) < SAMPLES and len(read) < 2 * good + 8:
        read.append(read_sample(dataset, len(read) % len(dataset)))
    return read


def records_for(toolbox: str, folder: Path) -> list[dict]:
    records = awkward_records(folder, SIZES)
    words = ('zero', 'one', 'two', 'three')
    for record in records:
        if toolbox == 'mmdet':  # for the grounding recipes
            record.update(text=words, custom_entities=True, dataset_mode='OD')
        if toolbox == 'mmpretrain':  # for the multimodal ones
            record.update(text='a picture', gt_caption='a picture', question='what is it?')
            record.update(gt_answer='a picture', gt_answer_weight=[1.0], chat_content='hello')
    return records


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--out', type=Path, default=Path('work_dirs/audit_pipelines'))
    parser.add_argument('--toolbox', choices=TOOLBOXES, action='append')
    options = parser.parse_args()
    warnings.simplefilter('ignore')
    MMLogger.get_instance('audit', log_level='ERROR')
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    results_file = options.out / 'results.jsonl'
    results_file.touch()
    results = {row['key']: row for row in map(json.loads, results_file.read_text().splitlines())}
    for toolbox in options.toolbox or TOOLBOXES:
        listing = options.out / f'{toolbox}.pickle'
        if not listing.exists():
            listing.write_bytes(pickle.dumps(pipelines_of(toolbox)))
        importlib.import_module(f'{toolbox}.datasets')
        records = records_for(toolbox, options.out / 'images')
        for key, (stages, configs) in pickle.loads(listing.read_bytes()).items():
            if key not in results:
                config = Config.fromfile(
                    _configs(toolbox) / configs[0], import_custom_modules=False
                )
                with DefaultScope.overwrite_default_scope(config.get('default_scope') or toolbox):
                    verdict, reason = audit(stages, records)
                row = dict(
                    key=key, toolbox=toolbox, verdict=verdict, reason=reason, configs=configs
                )
                results[key] = row
                with results_file.open('a') as file:
                    print(json.dumps(row), file=file)
    counts = Counter((row['toolbox'], row['verdict']) for row in results.values())
    for (toolbox, verdict), count in sorted(counts.items()):
        print(f'{toolbox}: {count} {verdict}')
    wrong = [row for row in results.values() if row['verdict'] == 'differs']
    for row in wrong:
        print(f'{row["toolbox"]}::{row["configs"][0]}: {row["reason"]}')
    return 1 if wrong else 0


if __name__ == '__main__':
    sys.exit(main())
