"""The choice of ``auto`` and ``exact``: the recipe's global batch, under a plan that fits."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

from mmengine.dist import get_world_size

from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.feeding import Feeder, Step
from mmadapt._batch.options import Options
from mmadapt._batch.plan import differences, explanation
from mmadapt._batch.plan.fastest import PlanSearch, PlanTrial, Remedies, faster
from mmadapt._batch.plan.hook import PER_DEVICE
from mmadapt._batch.plan.target import inherited_workers, new_batch, resumed_batch
from mmadapt._batch.probe import constraints
from mmadapt._batch.probe.traits import Traits
from mmadapt._batch.probe.trials import Trials, trials_for
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import Target
from mmadapt._core.pace import Cost
from mmadapt._core.plan import StepPlan
from mmadapt._core.recipe import configured_batch_size
from mmadapt._core.scaling import lr_factor
from mmadapt._core.search import first_size
from mmadapt._engine.loader import workers_options
from mmadapt._engine.view import RunnerView
from mmadapt._memory.meters import Meter
from mmadapt._step.remedies import exact_remedies, parse_remedy, without_recomputing
from mmadapt._step.virtual_ranks.lockstep import lockstep_obstacle

_NEEDS_TWO = 'A BatchNorm of the model cannot train on one sample'


def choose_plan(
    run: RunnerView, meter: Meter, options: Options, earlier: Decision | None = None
) -> Choice:
    """Plan the run. A resumed one keeps the batch of its ``earlier`` decision."""
    world = get_world_size()
    batch, target = resumed_batch(earlier) if earlier else new_batch(run, options)
    origin = explanation.describe_recipe(batch, target, resumed=earlier is not None)
    run.logger.info(origin)
    if target.global_batch_size % world:
        raise AdaptError(explanation.cannot_share(target, world, resumed=earlier is not None))
    share = target.global_batch_size // world
    sizes = allowed = constraints.piece_sizes(run, options, share)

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
                "or use mode='auto', which takes larger micro-batches."
            )
        loader_options = trials.queues.make_room_for(share, target.batch_size)
        run.logger.info(explanation.HEADER)
        planner = _Planner(run, trials, traits, target, allowed, sizes)
        best = planner.exact() if options.mode == 'exact' else planner.fastest(earlier)
        if best is None:
            raise AdaptError(explanation.nothing_fits(planner.tried, trials, options, traits))
        step = planner.step_of(best)
        validation = trials.validate()
        feeder = Feeder(run, trials, step)
        feeding = feeder.as_configured(validates=bool(validation and validation['fits']))
        feeding = feeder.choose(feeding, options, inherited_workers(run), earlier)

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
        plans=[{**vars(t), 'remedies': [*map(str, t.remedies)]} for t in planner.tried],
        differences=planner.differences(best),
        loading=feeding.to_plain(),
    )
    if feeding.train:
        loader_options = {**workers_options(run.loader(), feeding.train.workers), **loader_options}
    for_val = workers_options(run.loader('val'), feeding.val.workers) if feeding.val else {}
    return Choice(
        decision,
        1 / step.heaviest.seconds,
        trials.batches_vary,
        loader_options,
        feeding=feeding,
        val_loader_options=for_val,
        origin=origin,
    )


def _needs_two(share: int) -> str:
    if share == 1:
        return (
            f'{_NEEDS_TWO}, and the global batch gives each rank no more. Raise batch_size or '
            'base_batch_size.'
        )
    return f'{_NEEDS_TWO}, and max_batch_size or the model rules out a larger micro-batch.'


class _Planner:
    """Chooses how a rank runs its share of the global batch. ``None`` means that nothing fits.

    Args:
        allowed: The sizes of piece that the options and the model allow.
        sizes: Those on which the model can also train with no other piece beside it.
    """

    def __init__(
        self,
        run: RunnerView,
        trials: Trials,
        traits: Traits,
        target: Target,
        allowed: list[int],
        sizes: list[int],
    ) -> None:
        self._run, self._trials, self._traits, self._target = run, trials, traits, target
        self._allowed, self._sizes, self._world = allowed, sizes, get_world_size()
        self._share = target.global_batch_size // self._world
        self.tried: list[PlanTrial] = []
        self._search = self._new_search(lockstep=False)
        with without_recomputing():
            self._lockstep_search = self._new_search(lockstep=True)
        self._lockstep_helps = differences.lockstep_helps(
            traits, target, self._share, self._world
        ) and not lockstep_obstacle(run.runner)

    def _new_search(self, lockstep: bool) -> PlanSearch:
        try_plan, ladder = partial(self._try_plan, lockstep), exact_remedies(self._run.device)
        return PlanSearch(try_plan, ladder, self._trials.ceiling_bytes, self._trials.baseline_bytes)

    def _try_plan(self, lockstep: bool, size: int, remedies: Remedies) -> PlanTrial:
        trials, pieces = self._trials, self._share // size
        train = trials.train_lockstep if lockstep else trials.train_piece
        trial = train(size, StepPlan(piece_size=size, remedies=remedies), pieces)
        seconds = None
        if trial.peak_bytes is not None:
            steps = 1 if lockstep else pieces
            first_pass = self._traits.shared_normalizers and steps > 1
            seconds = max(m.iteration_seconds(steps, first_pass) for m in trials.measurements[size])
        measured = PlanTrial(size, remedies, trial.fits, trial.peak_bytes, seconds, lockstep)
        needs_two = trials.measurements[size][0].needs_two_samples
        self._run.logger.info(explanation.describe_trial(vars(measured), self._share, needs_two))
        self.tried.append(measured)
        return measured

    def exact(self) -> PlanTrial | None:
        traits, target = self._traits, self._target
        if self._lockstep_helps:
            search, size, sizes = self._lockstep_search, target.batch_size, self._allowed
        else:
            search, sizes = self._search, self._sizes
            size = differences.exact_piece_size(traits, target, self._share)
            if found := differences.differences(traits, target, size, self._world, exact=True):
                raise AdaptError(explanation.not_exact(found, target))
        if size not in sizes:
            raise AdaptError(
                f"mode='exact' needs micro-batches of {size} samples, which min_batch_size, "
                'max_batch_size, multiple_of or the model rule out. They allow '
                f'{", ".join(map(str, sizes))}.'
            )
        return search.fit(size)

    def fastest(self, earlier: Decision | None) -> PlanTrial | None:
        traits, target, share = self._traits, self._target, self._share
        if best := self._as_before(earlier):
            return best
        ways = [self._faithful, self._in_lockstep]
        if not differences.whole_share_serves(traits, target, share, self._world):
            ways.reverse()
        best = ways[0]() or ways[1]()
        if traits.unsplittable:
            return best
        faithful = differences.faithful_sizes(traits, target, share, self._sizes)
        smaller = [size for size in self._sizes if not faithful or size < faithful[0]]
        if traits.batch_norm or traits.sync_norm:
            smaller = [size for size in smaller if size > 1] or smaller
        is_harmless = differences.smaller_is_harmless(traits)
        if best is None or (best.remedies and is_harmless):
            return faster(best, self._search.largest(smaller, at_any_cost=not is_harmless))
        return best

    def _faithful(self) -> PlanTrial | None:
        sizes = differences.faithful_sizes(self._traits, self._target, self._share, self._sizes)
        return self._search.fastest(sizes) if sizes else None

    def _in_lockstep(self) -> PlanTrial | None:
        size = self._target.batch_size
        is_possible = self._lockstep_helps and size in self._allowed
        return self._lockstep_search.fit(size) if is_possible else None

    def _as_before(self, earlier: Decision | None) -> PlanTrial | None:
        """Other pieces would change a resumed run a little, so the old ones stay while they can."""
        if earlier is None or earlier.plan is None or earlier.world_size != self._world:
            return None
        plan = earlier.plan
        has_begun_to_talk = self._traits.collectives and plan['per_device_state']
        if self._lockstep_helps and has_begun_to_talk:
            return self._in_lockstep()
        if earlier.differences and plan['piece_size'] < self._share:
            grew = self._trials.ceiling_bytes > 1.2 * (earlier.ceiling_bytes or 0)
            if grew:  # It may have been short of memory, and now there is more.
                return None
        search = self._lockstep_search if plan.get('lockstep') else self._search
        size, remedies = plan['piece_size'], plan['remedies']
        trial = search.measure(size, tuple(map(parse_remedy, remedies)))
        return trial if trial.fits and not remedies else search.fit(size)

    def step_of(self, best: PlanTrial) -> Step:
        size, pieces = best.piece_size, self._share // best.piece_size
        seconds = (best.iteration_seconds or 0) / self._share
        cost = Cost(seconds, seconds * self._trials.measurements[size][0].busy_cores)
        plan = StepPlan(piece_size=size, remedies=best.remedies)
        first_pass = self._traits.shared_normalizers and pieces > 1
        return Step(plan, size, pieces, cost, first_pass, best.lockstep)

    def differences(self, best: PlanTrial) -> list[str]:
        if best.lockstep:
            return []
        found = differences.differences(
            self._traits, self._target, best.piece_size, self._world, exact=False
        )
        if self._lockstep_search.tried:
            size = self._target.batch_size
            found.insert(0, f'the micro-batches of {size} do not fit in memory side by side')
            if len(found) == 1:
                found.append('the loss is computed for all of them at once')
        return found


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
        per_device_state=best.lockstep or not traits.collectives,
        lockstep=best.lockstep,
    )
