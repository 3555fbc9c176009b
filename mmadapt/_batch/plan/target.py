"""The batch that a run's recipe was tuned for, and the one that the run takes."""

from __future__ import annotations

import os

from mmengine.dist import all_gather_object, get_world_size

from mmadapt._batch.decision import Decision
from mmadapt._batch.options import Options
from mmadapt._batch.plan.inheritance import read_inheritance
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import Target, choose_target
from mmadapt._core.origin import RecipeBatch, find_recipe_batch, find_script_batch
from mmadapt._engine.loader import index_sampler
from mmadapt._engine.view import RunnerView


def recipe_batch_of(
    run: RunnerView, base_batch_size: int | None, *, required: bool = False
) -> RecipeBatch:
    """What the run's recipe was tuned for, alike on every rank.

    Unless the answer is ``required``, files that no longer load are left out of it.
    """
    path, file = run.runner.cfg.filename, None
    try:
        file = read_inheritance(path) if path and os.path.isfile(path) else None
    except Exception as error:
        if required and base_batch_size is None:
            raise AdaptError(
                f'{path} cannot be read again to find what it was tuned for ({error!r}). Set '
                'base_batch_size.'
            ) from error
    found = find_recipe_batch(run.recipe, file, get_world_size(), base_batch_size)
    return all_gather_object(found)[0]


def new_batch(run: RunnerView, options: Options) -> tuple[RecipeBatch, Target]:
    if run.is_scripted:  # Nothing can be rescaled, so the batch is kept whatever it is.
        batch = find_script_batch(run.recipe, get_world_size(), options.base_batch_size)
    else:
        batch = recipe_batch_of(run, options.base_batch_size, required=True)
    if options.mode == 'exact' or run.is_scripted:
        return batch, Target(batch.devices, batch.batch_size)
    samples = None
    if not run.counts_iterations and not run.recipe['train_dataloader'].get('num_batch_per_epoch'):
        samples = sum(all_gather_object(len(index_sampler(run.loader()))))
    return batch, choose_target(batch, run.recipe, samples, get_world_size())


def resumed_batch(earlier: Decision) -> tuple[RecipeBatch, Target]:
    assert earlier.recipe and earlier.plan
    size = earlier.plan['recipe_batch_size']
    target = Target(earlier.plan['global_batch_size'] // size, size, earlier.limited_by)
    return RecipeBatch(**earlier.recipe), target
