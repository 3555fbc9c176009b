"""The choice of ``full`` and ``safe``: the largest batch that is allowed and fits."""

from __future__ import annotations

from collections.abc import Sequence

from mmengine.dist import get_world_size

from mmadapt._batch import constraints, report
from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.options import Options
from mmadapt._batch.trials import Trials, trials_for
from mmadapt._core import bounds
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size
from mmadapt._core.scaling import lr_factor
from mmadapt._core.search import Trial, first_size, largest_fitting, search
from mmadapt._core.sizes import format_bytes
from mmadapt._engine.view import RunnerView
from mmadapt._memory.meters import Meter


def choose_largest_batch(run: RunnerView, meter: Meter, options: Options) -> Choice:
    configured = configured_batch_size(run.recipe)
    caps, requirements = constraints.size_limits(run, options)
    bounds.allowed_sizes(options.min_batch_size, caps, requirements)  # before any sample is loaded
    with trials_for(run, meter, options) as trials:
        caps += trials.host_caps
        sizes = bounds.allowed_sizes(options.min_batch_size, caps, requirements)
        trials.warm_up(first_size(sizes))
        report.log_header(run.logger)
        tried = search(
            trials.train,
            sizes,
            ceiling_bytes=trials.ceiling_bytes,
            baseline_bytes=trials.baseline_bytes,
            preferred=configured,
        )
        best = largest_fitting(tried)
        if best is None:
            raise AdaptError(_explain_failure(trials, tried, options))
        before = trials.speed_at(configured) if best.batch_size > configured else None
        validation = trials.validate()

    scale = constraints.scale_at(run, options, best.batch_size)
    decision = Decision(
        mode=options.mode,
        configured_batch_size=configured,
        batch_size=best.batch_size,
        scale=scale,
        lr_factor=lr_factor(scale, options.lr_scaling),
        memory_limit_bytes=trials.limit_bytes,
        limited_by=bounds.lowest(caps).name if best.batch_size == sizes[-1] else 'memory',
        world_size=get_world_size(),
        trials=tried,
        ceiling_bytes=trials.ceiling_bytes,
        validation=validation,
    )
    speed = trials.samples_per_second(best.batch_size)
    return Choice(decision, speed, trials.batches_vary, configured_samples_per_second=before)


def _explain_failure(trials: Trials, tried: Sequence[Trial], options: Options) -> str:
    runnable = [t for t in tried if not trials.measurements[t.batch_size][0].needs_two_samples]
    if not runnable:
        return 'The model cannot train on one sample (BatchNorm), and no other size is allowed.'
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
