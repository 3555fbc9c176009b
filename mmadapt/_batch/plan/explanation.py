"""What the ``auto`` and ``exact`` modes tell the user."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmadapt._batch import report
from mmadapt._batch.decision import Choice, Decision
from mmadapt._batch.options import Options
from mmadapt._batch.plan.fastest import PlanTrial
from mmadapt._batch.probe.traits import Traits
from mmadapt._batch.probe.trials import Trials
from mmadapt._core.global_batch import Target
from mmadapt._core.recipe_batch import CONFIGURED, RecipeBatch
from mmadapt._core.sizes import format_bytes
from mmadapt._engine.view import RunnerView

HEADER = f'{"micro-batches":>14} {"memory":>13} {"samples/s":>10}'


def describe_origin(batch: RecipeBatch) -> str:
    if batch.note == CONFIGURED:
        return f'The run keeps its configured batch of {batch}.'
    note = f' ({batch.note})' if batch.note else ''
    if batch.source:
        return f'The recipe was tuned for a batch of {batch}, according to {batch.source}{note}.'
    return (
        f'The LR is taken to belong to the configured batch of {batch}{note}. Set base_batch_size '
        'if it was tuned for another.'
    )


def describe_recipe(batch: RecipeBatch, target: Target, *, resumed: bool) -> str:
    if resumed:
        return f'The run resumes at its global batch of {target.global_batch_size}.'
    if target.reason == 'recipe':
        return describe_origin(batch)
    return (
        f'{describe_origin(batch)} But {target.explanation}, so the run takes '
        f'{target.global_batch_size}.'
    )


def describe_trial(plan: Mapping[str, Any], share: int, needs_two: bool = False) -> str:
    """One row under ``HEADER``, from the fields of a ``PlanTrial``."""
    pieces = f'{share // plan["piece_size"]} x {plan["piece_size"]}'
    speed = plan['iteration_seconds'] and share / plan['iteration_seconds']
    row = report.describe_trial(plan['peak_bytes'], speed, plan['fits'], needs_two)
    return f'{pieces:>14} {row}{_manner(plan)}'


def _manner(plan: Mapping[str, Any]) -> str:
    return ', in lockstep' * plan.get('lockstep', False) + _with(plan['remedies'])


def _with(remedies: Sequence[object]) -> str:
    return f', with {" and ".join(map(str, remedies))}' if remedies else ''


def describe_plan(choice: Choice) -> str:
    decision, plan = choice.decision, choice.decision.plan
    assert plan is not None
    size, pieces = plan['piece_size'], decision.batch_size // plan['piece_size']
    how = f'{pieces} micro-batches of {size}' if pieces > 1 else f'one batch of {size}'
    ranks = f' on each of {decision.world_size} ranks' if decision.world_size > 1 else ''
    total = plan['global_batch_size']
    accumulated = ' Their gradients are accumulated.' if pieces > 1 else ''
    return f'Each iteration takes {total} samples: {how}{ranks}{_manner(plan)}.{accumulated}'


def describe_choice(run: RunnerView, choice: Choice) -> list[list[str]]:
    """Sections of text, from the recipe's batch to the plan."""
    decision, plan = choice.decision, choice.decision.plan
    assert plan is not None
    lines = [describe_plan(choice)]
    if plan['piece_size'] > (size := plan['recipe_batch_size']):
        lines.append(
            f"The recipe's devices take {size} samples each. Here a larger micro-batch is padded "
            'as one batch, and BatchNorm sees all of it.'
        )
    if run.is_scripted:
        options = ', '.join(f'{name}={value!r}' for name, value in plan.items())
        lines.append(f'To repeat this run with no probe, use StepPlanHook({options}).')
    rows = [describe_trial(each, decision.batch_size) for each in decision.plans]
    return [[choice.origin], [HEADER, *rows], lines]


def warn_of_differences(run: RunnerView, decision: Decision) -> None:
    if decision.limited_by != 'recipe' and decision.mode != 'finetune':
        lengths = 'are not changed' if decision.limited_by == 'updates' else 'are divided by that'
        run.logger.warning(
            f"The global batch is {decision.scale:.4g} times the recipe's. Settings that count "
            f'iterations, such as the warmup, {lengths}, and the LR is multiplied by '
            f"{decision.lr_factor:.4g}. To keep the recipe's batch, use mode='exact'."
        )
    if decision.differences:
        run.logger.warning(f"Unlike on the recipe's devices, {'; '.join(decision.differences)}.")


def cannot_share(target: Target, world_size: int, *, resumed: bool) -> str:
    counts = ', '.join(str(n) for n in range(1, target.devices + 1) if target.devices % n == 0)
    other = 'start a new run with load_from' if resumed else "use mode='auto'"
    return (
        f'{world_size} ranks cannot share a global batch of {target.global_batch_size}. Run on '
        f'one of these numbers of ranks: {counts}; or {other}.'
    )


def not_exact(found: Sequence[str], target: Target) -> str:
    return (
        f"mode='exact' cannot reproduce this recipe here: {'; '.join(found)}. Run it on its "
        f"{target.devices} devices, or accept that with mode='auto'."
    )


def nothing_fits(
    tried: Sequence[PlanTrial], trials: Trials, options: Options, traits: Traits
) -> str:
    if not tried:
        return (
            f'The step cannot run in micro-batches, because {traits.unsplittable}, and '
            'max_batch_size, multiple_of or the model rule out the whole batch. Lift those '
            "options, or use mode='safe'."
        )
    last = tried[-1]
    if last.peak_bytes is None:
        reached = max(each.reached_bytes for each in trials.measurements[last.piece_size])
        need = f'more than {format_bytes(reached)}'
    else:
        need = format_bytes(last.peak_bytes)
    if last.lockstep:
        need += ", in lockstep with the micro-batches of the recipe's other devices"
    text = report.nothing_fits(
        last.piece_size,
        f'{need}{_with(last.remedies)}',
        trials.limit_bytes,
        trials.ceiling_bytes,
        options,
        trials.measurements[last.piece_size][0].needs_two_samples,
    )
    if options.mode == 'exact' and last.lockstep:
        calls = ', '.join(['SyncBatchNorm'] * traits.sync_norm + traits.collectives)
        text += (
            f' The micro-batches exchange values in {calls}, so all of them are in memory at once. '
            "Run it on more devices, or accept a difference with mode='auto'."
        )
    elif options.mode == 'exact' and not traits.unsplittable:
        text += " Smaller micro-batches would change the result; mode='auto' takes them."
    return text
