"""The batch that a run's recipe was tuned for, and the one that the run takes."""

from __future__ import annotations

from mmengine.dist import all_gather_object, get_world_size
from mmengine.runner import Runner

from mmadapt._batch.decision import Decision
from mmadapt._batch.options import Options
from mmadapt._batch.plan.inheritance import layers_of
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import Target, choose_target, fine_tuning_target
from mmadapt._core.index import load_index
from mmadapt._core.origin import Layer, Origin, find_origin
from mmadapt._core.recipe_batch import CONFIGURED, RecipeBatch, find_recipe_batch, find_script_batch
from mmadapt._core.settings import BASE, ENABLED, settings_of
from mmadapt._engine.config import read_recipe
from mmadapt._engine.loader import index_sampler, is_stream
from mmadapt._engine.view import RunnerView, unwrap_model


def origin_of(runner: Runner, *, required: bool) -> Origin:
    """Unless the answer is ``required``, a config whose files fail counts as a flattened one."""
    try:
        layers = layers_of(runner.cfg)
    except Exception as error:
        if required:
            raise AdaptError(
                f'{runner.cfg.filename} cannot be run again to find what it was tuned for '
                f'({error!r}). Set base_batch_size.'
            ) from error
        layers = [Layer('', settings_of(read_recipe(runner.cfg)))]
    named = unwrap_model(runner.model).named_parameters()
    return find_origin(layers, load_index(), [name for name, p in named if p.requires_grad])


def agreed_origin(runner: Runner, *, required: bool) -> Origin:
    """The first rank's, since another machine may keep the config's files elsewhere."""
    return all_gather_object(origin_of(runner, required=required))[0]


def recipe_batch_of(run: RunnerView, base_batch_size: int | str | None) -> RecipeBatch:
    """What the run's recipe was tuned for, alike on every rank."""
    origin = agreed_origin(run.runner, required=False)
    return find_recipe_batch(origin, get_world_size(), base_batch_size)


def inherited_workers(run: RunnerView) -> set[str]:
    """The loops, ``'train'`` and ``'val'``, whose loaders have a published recipe's workers."""
    if run.is_scripted:
        return set()
    names = agreed_origin(run.runner, required=False).workers
    return {name.partition('_')[0] for name in names}


def new_batch(run: RunnerView, options: Options) -> tuple[RecipeBatch, Target]:
    world = get_world_size()
    base = CONFIGURED if options.keeps_configured else options.base_batch_size
    if run.is_scripted:  # Nothing can be rescaled, so the batch is kept whatever it is.
        batch = find_script_batch(run.recipe, world, base)
    else:
        origin = agreed_origin(run.runner, required=base is None)
        batch = find_recipe_batch(origin, world, base)
        if base is None:
            _warn_of_a_stale_base(run, origin)
    if options.mode == 'exact' or run.is_scripted:
        if batch.uneven:
            raise AdaptError(_cannot_be_split(batch))
        return batch, Target(batch.devices, batch.batch_size)
    samples = None
    if not run.counts_iterations and not run.recipe['train_dataloader'].get('num_batch_per_epoch'):
        samples = sum(all_gather_object(len(index_sampler(run.loader()))))
    if options.mode != 'finetune' or options.keeps_configured:
        return batch, choose_target(batch, samples, world)
    if samples is None and not is_stream(run.loader()):
        samples = len(run.loader().dataset)  # type: ignore[arg-type]
    return fine_tuning_target(batch, origin, samples, world)


def _warn_of_a_stale_base(run: RunnerView, origin: Origin) -> None:
    base = origin.values.get(BASE)
    if origin.values.get(ENABLED) and origin.claim.total not in (0, base):
        run.logger.warning(
            f'auto_scale_lr is enabled, so its base_batch_size={base} counts, but '
            f'{origin.claim.source} says {origin.claim.total}. If you did not set that base '
            'yourself, turn auto_scale_lr off.'
        )


def _cannot_be_split(batch: RecipeBatch) -> str:
    return (
        f'No equal batches of about {batch.batch_size} samples add up to the {batch.uneven} of '
        f'{batch.source}. Give the {batch.devices * batch.batch_size} that they do add up to, set '
        f"a batch_size that divides {batch.uneven}, or use mode='auto' with a config file."
    )


def resumed_batch(earlier: Decision) -> tuple[RecipeBatch, Target]:
    assert earlier.recipe and earlier.plan
    size = earlier.plan['recipe_batch_size']
    target = Target(earlier.plan['global_batch_size'] // size, size, earlier.limited_by)
    return RecipeBatch(**earlier.recipe), target
