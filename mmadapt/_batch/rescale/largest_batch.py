"""The choice of ``full`` and ``safe``: the largest batch that is allowed and fits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mmengine.dist import get_world_size

from mmadapt._batch import report
from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.feeding import Feeder, Step
from mmadapt._batch.options import Options
from mmadapt._batch.plan.target import recipe_batch_of
from mmadapt._batch.probe import constraints
from mmadapt._batch.probe.trials import Trials, trials_for
from mmadapt._core import bounds
from mmadapt._core.errors import AdaptError
from mmadapt._core.pace import Cost
from mmadapt._core.plan import WHOLE
from mmadapt._core.recipe import configured_batch_size
from mmadapt._core.scaling import lr_factor, summed_lr_factor
from mmadapt._core.search import Trial, first_size, largest_fitting, search
from mmadapt._core.sizes import format_bytes
from mmadapt._engine.view import RunnerView
from mmadapt._memory.meters import Meter


def choose_largest_batch(run: RunnerView, meter: Meter, options: Options) -> Choice:
    configured = configured_batch_size(run.recipe)
    added = _added_accumulation(run, options)
    caps, requirements = constraints.size_limits(run, options, added)
    bounds.allowed_sizes(options.min_batch_size, caps, requirements)  # before any sample is loaded
    with trials_for(run, meter, options) as trials:
        caps += trials.queues.largest_sizes()
        sizes = bounds.allowed_sizes(options.min_batch_size, caps, requirements)
        trials.warm_up(first_size(sizes))
        report.log_header(run.logger)
        tried = search(
            trials.train,
            sizes,
            ceiling_bytes=trials.ceiling_bytes,
            baseline_bytes=trials.baseline_bytes,
            preferred=configured,
            activation_bytes=partial(_activation_bytes, trials),
        )
        best = largest_fitting(tried)
        if best is None:
            raise AdaptError(_explain_failure(trials, tried, options))
        size, trained = best.batch_size, constraints.trained_size(run, configured)
        if size == trained and configured in sizes:
            size = configured  # Its batches are the same, so the run stays as it is.
        scale = constraints.scale_at(run, options, size)
        factor = lr_factor(scale, options.lr_scaling)
        growth = constraints.trained_size(run, size) / trained
        if growth != 1 and options.lr_scaling != 'none':
            reduction = trials.loss_reduction(min(t.batch_size for t in tried if t.fits))
            if reduction == 'sum':
                factor = summed_lr_factor(scale, growth, options.lr_scaling, run.uses_sgd)
            report.log_loss_reduction(run.logger, reduction, growth, factor)
        before = trials.speed_at(configured) if size > configured else None
        validation = trials.validate()
        speed = trials.samples_per_second(best.batch_size)
        cost = Cost(1, trials.measurements[best.batch_size][0].busy_cores).times(1 / speed)
        feeder = Feeder(run, trials, Step(WHOLE, best.batch_size, 1, cost))
        feeding = feeder.as_configured(validates=bool(validation and validation['fits']))

    if added != 1:
        report.log_added_accumulation(run, added, scale)
    limited_by = bounds.lowest(caps).name
    if size != sizes[-1]:
        above = min((t.batch_size for t in tried if t.batch_size > size), default=None)
        too_large = above and any(each.too_large for each in trials.measurements[above])
        limited_by = 'size_limit' if too_large else 'memory'
    decision = Decision(
        mode=options.mode,
        configured_batch_size=configured,
        batch_size=size,
        scale=scale / added,
        lr_factor=factor,
        memory_limit_bytes=trials.limit_bytes,
        limited_by=limited_by,
        world_size=get_world_size(),
        trials=tried,
        ceiling_bytes=trials.ceiling_bytes,
        validation=validation,
    )
    return Choice(decision, speed, trials.batches_vary, {}, before, feeding)


def _activation_bytes(trials: Trials, trial: Trial) -> int | None:
    readings = [each.forward_bytes for each in trials.measurements[trial.batch_size]]
    added = max(filter(None, readings), default=0) - trials.baseline_bytes
    return added if added > 0 else None


def _added_accumulation(run: RunnerView, options: Options) -> float:
    """How many of this run's iterations an update takes for each of the recipe's."""
    if options.base_batch_size is None:
        return 1
    return run.accumulation / recipe_batch_of(run, options.base_batch_size).accumulation


def _explain_failure(trials: Trials, tried: Sequence[Trial], options: Options) -> str:
    runnable = [t for t in tried if not trials.measurements[t.batch_size][0].needs_two_samples]
    if not runnable:
        return (
            'The model cannot train on one sample (BatchNorm), and no other size is allowed. Raise '
            'batch_size or max_batch_size.'
        )
    smallest = min(runnable, key=lambda trial: trial.batch_size)
    if smallest.peak_bytes is None:
        reached = max(each.reached_bytes for each in trials.measurements[smallest.batch_size])
        need = f'more than {format_bytes(reached)}'
    else:
        need = format_bytes(smallest.peak_bytes)
    return report.nothing_fits(
        smallest.batch_size,
        need,
        trials.limit_bytes,
        trials.ceiling_bytes,
        options,
        len(runnable) < len(tried),
    )
