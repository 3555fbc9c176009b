"""A part of audit_recipe_batches.py: a recipe at a tenth and a hundredth of its length.

Under ``finetune`` it is right if no setting lies beyond the run, the LR reaches its peak, and from
the end of the warmup on it is the recipe's at the same share of the run. That is within 1% of the
peak, two steps of the short run, and one epoch of the recipe, many of which step once an epoch.

Where an epoch-based recipe begins its decay after so many iterations, its share of the run depends
on the data set. Both curves are then compared from the end of their own warmup.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from mmengine import Config
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from mmadapt._batch.adapt.class_facts import facts_of_spec
from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._core.fit_length import fit_length
from mmadapt._core.index import load_index
from mmadapt._core.origin import find_origin
from mmadapt._core.rescale import Rescaled
from mmadapt._core.rulebook import RuleBook
from mmadapt._core.scaling import Scaler
from mmadapt._core.timing import Length, Part, out_of_reach, timed_parts
from mmadapt._engine.config import read_recipe
from tools.audit_recipes import trace

# The iterations that an epoch-based recipe is given here, and its shortened run.
RECIPE_ITERATIONS, RUN_ITERATIONS = 30_000, 400


def judge_lengths(config: Config) -> dict[str, tuple[str, str]]:
    problems = {f'finetune at 1/{n}': problem_at(config, n) for n in (10, 100)}
    return {case: ('wrong' if why else 'right', why) for case, why in problems.items()}


def problem_at(config: Config, divisor: int) -> str:
    recipe, short = read_recipe(config), copy.deepcopy(config)
    key = 'max_iters' if 'max_iters' in recipe['train_cfg'] else 'max_epochs'
    old = int(recipe['train_cfg'][key])
    new = short.train_cfg[key] = max(round(old / divisor), 1)
    old_epoch, new_epoch = math.ceil(RECIPE_ITERATIONS / old), math.ceil(RUN_ITERATIONS / new)
    by_epoch = key == 'max_epochs'
    old_run = Length(old, old * old_epoch) if by_epoch else Length(None, old)
    run = Length(new, new * new_epoch) if by_epoch else Length(None, new)

    def parts_of(plain: dict[str, Any]) -> list[Part]:
        return [*timed_parts(plain, RuleBook({}, not by_epoch), facts_of_spec)]

    fitted = Rescaled(read_recipe(short), Scaler(1, 1))
    fit_length(fitted, parts_of(fitted.config), find_origin(layers_of(short), load_index()), run)
    before, after = parts_of(recipe), parts_of(fitted.config)
    # What the recipe itself never reaches keeps its share, and so stays out of reach.
    idle = {text.partition('=')[0] for text in out_of_reach(before, old_run)}
    if beyond := [t for t in out_of_reach(after, run) if t.partition('=')[0] not in idle]:
        return '; '.join(beyond)
    shares = warmup_share(before, old_run), warmup_share(after, run)
    schedulers = (part for part in before if part.role == 'scheduler' and not part.by_epoch)
    is_chained = by_epoch and any(part.values.get('begin') for part in schedulers)
    for name, original in trace(recipe, old_epoch, 1).items():
        lrs = trace(fitted.config, new_epoch, 1)[name]
        start = 0 if is_chained else max(shares)
        if is_chained:
            original, lrs = (v[round(at * len(v)) :] for v, at in zip((original, lrs), shares))
        if why := difference(original, lrs, start, old_epoch if by_epoch else 0):
            return why
    return ''


def warmup_share(parts: list[Part], run: Length) -> float:
    warmups = (part for part in parts if part.is_warmup)
    return max((p.values['end'] / (run.of(p.unit('end')) or 1) for p in warmups), default=0)


def difference(original: np.ndarray, lrs: np.ndarray, start: float, epoch: int) -> str:
    stride, peak = len(original) / len(lrs), original.max()
    window = 2 * (math.ceil(2 * stride) + epoch) + 1
    places = (np.arange(len(lrs)) * stride).astype(int)
    low = minimum_filter1d(original, window, mode='nearest')[places] - 0.01 * peak
    high = maximum_filter1d(original, window, mode='nearest')[places] + 0.01 * peak
    low[places >= len(original) - epoch] = 0  # A curve in steps of an epoch stops one short.
    off = ~((low <= lrs) & (lrs <= high))
    off[: math.ceil(start * len(lrs))] = False
    if off.any():
        step = int(off.argmax())
        return f'step {step} of {len(lrs)} has LR {lrs[step]:.4g}, not {original[places[step]]:.4g}'
    return '' if lrs.max() >= 0.95 * peak else f'the LR reaches {lrs.max():.4g}, not {peak:.4g}'
