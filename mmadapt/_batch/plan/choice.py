"""The choice of ``auto`` and ``exact``: the recipe's global batch, under a plan that fits."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from mmengine.dist import get_world_size

from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.options import Options
from mmadapt._batch.plan import differences, explanation
from mmadapt._batch.plan.fastest import PlanSearch, PlanTrial, Remedies, faster
from mmadapt._batch.plan.hook import PER_DEVICE
from mmadapt._batch.plan.target import new_batch, resumed_batch
from mmadapt._batch.probe import constraints
from mmadapt._batch.probe.traits import Traits
from mmadapt._batch.probe.trials import Trials, trials_for
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import Target
from mmadapt._core.plan import StepPlan
from mmadapt._core.recipe import configured_batch_size
from mmadapt._core.scaling import lr_factor
from mmadapt._core.search import first_size
from mmadapt._engine.view import RunnerView
from mmadapt._memory.meters import Meter
from mmadapt._step.remedies import exact_remedies, parse_remedy

_NEEDS_TWO = 'A BatchNorm of the model cannot train on one sample'


def choose_plan(
    run: RunnerView, meter: Meter, options: Options, earlier: Decision | None = None
) -> Choice:
    """Plan the run. A resumed one keeps the batch of its ``earlier`` decision."""
    world = get_world_size()
    batch, target = resumed_batch(earlier) if earlier else new_batch(run, options)
    run.logger.info(explanation.describe_recipe(batch, target, resumed=earlier is not None))
    if target.global_batch_size % world:
        raise AdaptError(explanation.cannot_share(target, world, resumed=earlier is not None))
    share = target.global_batch_size // world
    sizes = constraints.piece_sizes(run, options, share)

    with trials_for(run, meter, options) as trials:
        smallest = first_size([n for n in sizes if n <= target.batch_size] or sizes)
        if refuses_one := smallest == 1 and trials.needs_two_samples():
            if not (sizes := sizes[1:]):
                raise AdaptError(_needs_two(share))
            smallest = sizes[0]
        trials.warm_up(smallest)
        traits = trials.examine(smallest)
        if refuses_one and options.mode == 'exact' and not traits.sync_norm:
            raise AdaptError(
                f"{_NEEDS_TWO}, which is what each of the recipe's devices has. Raise batch_size, "
                "or use mode='auto', which takes larger pieces."
            )
        loader_options = trials.hold_batches_of(share)
        run.logger.info(explanation.HEADER)
        search = _search(run, trials, traits, share)
        best = _earlier_plan(search, earlier, world)
        if best is not None and options.mode == 'exact':  # The model may have changed its ways.
            _check_exact(traits, target, best.piece_size)
        if best is None:
            choose = _choose_exact if options.mode == 'exact' else _choose_fastest
            best = choose(search, traits, target, share, sizes)
        if best is None:
            tried = list(search.tried.values())
            raise AdaptError(explanation.nothing_fits(tried, trials, options, traits))
        validation = trials.validate()

    scale = target.global_batch_size / batch.global_batch_size
    decision = Decision(
        mode=options.mode,
        configured_batch_size=configured_batch_size(run.recipe),
        batch_size=share,
        scale=scale,
        lr_factor=earlier.lr_factor if earlier else lr_factor(scale, options.lr_scaling),
        memory_limit_bytes=trials.limit_bytes,
        limited_by=target.reason,
        world_size=world,
        trials=trials.history,
        ceiling_bytes=trials.ceiling_bytes,
        validation=validation,
        recipe=asdict(batch),
        plan=_hook_options(best, traits, target, share),
        plans=[{**vars(t), 'remedies': [*map(str, t.remedies)]} for t in search.tried.values()],
        differences=differences.differences(traits, target, best.piece_size, world, exact=False),
    )
    speed = share / (best.iteration_seconds or float('inf'))
    return Choice(decision, speed, trials.batches_vary, loader_options)


def _needs_two(share: int) -> str:
    if share == 1:
        return (
            f'{_NEEDS_TWO}, and the global batch gives each rank no more. Raise batch_size or '
            'base_batch_size.'
        )
    return f'{_NEEDS_TWO}, and max_batch_size or the model rules out a larger piece.'


def _search(run: RunnerView, trials: Trials, traits: Traits, share: int) -> PlanSearch:
    def try_plan(size: int, remedies: Remedies) -> PlanTrial:
        pieces = share // size
        trial = trials.train_piece(size, StepPlan(piece_size=size, remedies=remedies), pieces)
        seconds = None
        if trial.peak_bytes is not None:
            first_pass = traits.shared_normalizers and pieces > 1
            seconds = max(
                m.iteration_seconds(pieces, first_pass) for m in trials.measurements[size]
            )
        measured = PlanTrial(size, remedies, trial.fits, trial.peak_bytes, seconds)
        needs_two = trials.measurements[size][0].needs_two_samples
        run.logger.info(explanation.describe_trial(vars(measured), share, needs_two))
        return measured

    ladder = exact_remedies(run.device)
    return PlanSearch(try_plan, ladder, trials.ceiling_bytes, trials.baseline_bytes)


def _earlier_plan(search: PlanSearch, earlier: Decision | None, world: int) -> PlanTrial | None:
    """Another size of piece would change the run a little, so the old one stays while it can."""
    if earlier is None or earlier.plan is None or earlier.world_size != world:
        return None
    if (
        earlier.differences
        and earlier.plan['piece_size'] * world < earlier.plan['global_batch_size']
    ):
        grew = search.ceiling_bytes > 1.2 * (earlier.ceiling_bytes or 0)
        if grew:  # It may have been short of memory, and now there is more.
            return None
    size, remedies = earlier.plan['piece_size'], earlier.plan['remedies']
    trial = search.measure(size, tuple(map(parse_remedy, remedies)))
    return trial if trial.fits and not remedies else search.fit(size)


def _check_exact(traits: Traits, target: Target, size: int) -> None:
    if found := differences.differences(traits, target, size, get_world_size(), exact=True):
        raise AdaptError(explanation.not_exact(found, target))


def _choose_exact(
    search: PlanSearch, traits: Traits, target: Target, share: int, sizes: list[int]
) -> PlanTrial | None:
    size = differences.exact_piece_size(traits, target, share)
    _check_exact(traits, target, size)
    if size not in sizes:
        raise AdaptError(
            f"mode='exact' needs pieces of {size} samples, which min_batch_size, max_batch_size, "
            f'multiple_of or the model rule out. They allow {", ".join(map(str, sizes))}.'
        )
    return search.fit(size)


def _choose_fastest(
    search: PlanSearch, traits: Traits, target: Target, share: int, sizes: list[int]
) -> PlanTrial | None:
    faithful = differences.faithful_sizes(traits, target, share, sizes)
    best = search.fastest(faithful) if faithful else None
    if traits.unsplittable:
        return best
    smaller = [size for size in sizes if not faithful or size < faithful[0]]
    if traits.batch_norm or traits.sync_norm:
        smaller = [size for size in smaller if size > 1] or smaller
    is_harmless = differences.smaller_is_harmless(traits)
    if best is None or (best.remedies and is_harmless):
        return faster(best, search.largest(smaller, at_any_cost=not is_harmless))
    return best


def _hook_options(best: PlanTrial, traits: Traits, target: Target, share: int) -> dict[str, Any]:
    """The arguments of StepPlanHook."""
    shared: bool | str = traits.shared_normalizers and best.piece_size < share
    if traits.divides_by_normalizers and best.piece_size != target.batch_size:
        shared = PER_DEVICE
    return dict(
        global_batch_size=target.global_batch_size,
        piece_size=best.piece_size,
        recipe_batch_size=target.batch_size,
        remedies=[str(remedy) for remedy in best.remedies],
        loss_weight=differences.loss_weight(traits, target, best.piece_size),
        loss_counts_ranks=traits.loss_counts_ranks,
        shared_normalizers=shared,
        per_device_state=not traits.collectives,
    )
