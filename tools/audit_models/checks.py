"""The checks. Each gives a verdict, and what speaks for it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from mmadapt._batch import hook as batch_hook
from mmadapt._batch import work_folder
from mmadapt._batch.probe.sandbox import Measurement
from mmadapt._step import offload, recompute
from tools.audit_models.distance import distance, has_same_bits, is_sound
from tools.audit_models.processes import ChildError, in_child
from tools.audit_models.recipe import by_iterations, changed
from tools.audit_models.runs import Conditions, Run, train
from tools.audit_models.samples import BATCH_SIZE, DEVICES, STEPS
from tools.audit_models.subject import Subject

TOLERANCE = 1e-5
GLOBAL_BATCH = DEVICES * BATCH_SIZE
PASSES = ('agrees', 'stops', 'says so', 'same bits', 'sqrt(k)', 'sum')
Result = dict[str, Any]

_MERGES = 'a larger micro-batch is padded as one batch, and BatchNorm sees all of it'
_GOES_BACK = re.compile(r"At iteration (\d+),.* the run takes the recipe's micro-batches")
_ADMITS = re.compile(r"WARNING - (Unlike on the recipe's devices.*)")


def check_exact(subject: Subject) -> Result:
    """``exact`` in one process, against real ranks."""

    def compare(float64: bool) -> Result:
        conditions = Conditions(float64, 'same')
        reference = _reference(subject, subject.recipe, conditions)
        run = _with_hook(subject.recipe, conditions, mode='exact', base_batch_size=GLOBAL_BATCH)
        return dict(_compared(run, reference), plan=run.decision['plan'])

    # Under SyncBatchNorm the sums have another order, which small batches magnify.
    syncs = re.search('SyncBN|RTMDet|YOLODetector', repr(subject.recipe))
    return _in_enough_precision(compare, starts_in_float64=bool(syncs))


def check_auto(subject: Subject) -> Result:
    """``auto``'s largest piece, against real ranks that differ in just what its log says."""
    recipe = by_iterations(changed(subject.recipe, train_dataloader__dataset__pads_alike=True))

    def compare(float64: bool) -> Result:
        conditions = Conditions(float64, 'alike')
        # A simulated clock, on which a piece of any size takes the same time.
        with mock.patch.object(Measurement, 'iteration_seconds', lambda _, pieces, *__: pieces):
            run = _with_hook(recipe, conditions, mode='auto', base_batch_size=GLOBAL_BATCH)
        goes_back = _GOES_BACK.search(run.log)
        merged = range(int(goes_back[1]) - 1 if goes_back else STEPS) if _MERGES in run.log else ()
        result = _compared(run, _reference(subject, recipe, conditions, merged))
        if result['verdict'] == 'differs' and (admission := _ADMITS.search(run.log)):
            result.update(verdict='says so', reason=admission[1])
        return dict(result, piece_size=run.decision['plan']['piece_size'], merged_steps=len(merged))

    return _in_enough_precision(compare, starts_in_float64=True)


def check_remedies(subject: Subject) -> Result:
    """Each remedy, as the plan's hook applies it, against a run with no hook."""
    return in_child(partial(_compare_remedies, subject.recipe))


def _compare_remedies(recipe: dict) -> Result:
    plain, calls, counts = train(recipe, Conditions()), _count_remedies(), {}
    for remedy in ('recompute', 'offload'):
        plan = dict(global_batch_size=BATCH_SIZE, piece_size=BATCH_SIZE, remedies=remedy)
        calls.clear()
        run = train(changed(recipe, hooks=(dict(plan, type='mmadapt.StepPlanHook'),)), Conditions())
        counts[remedy] = calls.total()
        if not has_same_bits(run, plain):
            error, where = distance(run, plain)
            return dict(verdict='differs', reason=f'{remedy}: {error:.0e} in {where}')
        if not counts[remedy]:
            return dict(verdict='idle', reason=f'{remedy} found nothing to do')
    return dict(verdict='same bits', **counts)


def check_full(subject: Subject) -> Result:
    """``full`` at the initial weights. Commit 8c495af multiplied every LR by sqrt(k)."""
    run = _with_hook(subject.initial, Conditions(), mode='full', max_scale=2)
    scale = run.decision['batch_size'] / BATCH_SIZE
    factors = [lr / old for lr, old in zip(run.lrs, subject.configured_lrs, strict=True) if old]
    # A summed loss's gradient has grown by k already.
    expected = 1 if subject.special.summed else math.sqrt(scale)
    verdict = 'sum' if subject.special.summed else 'sqrt(k)'
    if scale == 1 or not all(math.isclose(factor, expected) for factor in factors):
        return dict(
            verdict='differs', reason=f'the LR is multiplied by {factors[0]:.3g} at k = {scale:g}'
        )
    return dict(verdict=verdict, reason=subject.special.summed)


def check_accumulation(subject: Subject) -> Result:
    """A control, with no hook: plain accumulation over the devices' batches, against real ranks."""
    recipe = changed(
        subject.recipe,
        optim_wrapper__accumulative_counts=DEVICES,
        train_dataloader__dataset__device_by_device=True,
    )
    conditions = Conditions(draws='same')
    reference = _reference(subject, subject.recipe, conditions)
    return _compared(in_child(partial(train, recipe, conditions)), reference)


def check_merging(subject: Subject) -> Result:
    """A control, with no hook: the global batch as one, under the conditions of ``check_auto``."""
    recipe = by_iterations(changed(subject.recipe, train_dataloader__dataset__pads_alike=True))
    conditions = Conditions(True, 'alike')
    reference = _reference(subject, recipe, conditions, range(STEPS))
    merged = changed(recipe, train_dataloader__batch_size=GLOBAL_BATCH)
    return _compared(in_child(partial(train, merged, conditions)), reference)


CHECKS = dict(exact=check_exact, auto=check_auto, remedies=check_remedies, full=check_full)
CONTROLS = dict(accumulation=check_accumulation, merging=check_merging)


class NoReferenceError(Exception):
    """The stock run itself fails on real ranks."""


def _reference(subject: Subject, *arguments: Any) -> Run:
    try:
        reference = subject.reference(*arguments)
    except ChildError as error:
        raise NoReferenceError(str(error)) from error
    if not is_sound(reference):
        raise NoReferenceError('its gradients are zero or not finite')
    return reference


def _with_hook(recipe: dict, conditions: Conditions, **options: Any) -> Run:
    hook = dict(type='mmadapt.AutoBatchSizeHook', **options)
    # Drawing the trials takes longer than they do.
    with (
        mock.patch.object(work_folder, 'plot_trials', lambda *_: None),
        mock.patch.object(batch_hook, 'import_module', lambda _: None),
    ):
        return in_child(partial(train, changed(recipe, hooks=(hook,)), conditions))


def _compared(run: Run, reference: Run) -> Result:
    error, where = distance(run, reference)
    if error <= TOLERANCE:
        return dict(verdict='agrees', error=error)
    return dict(verdict='differs', error=error, reason=f'{error:.0e} in {where}')


def _in_enough_precision(compare: Callable[[bool], Result], starts_in_float64: bool) -> Result:
    """What float32 cannot show to agree, float64 decides, if the model runs in it."""
    result = None
    if not starts_in_float64 and (result := compare(False))['verdict'] == 'agrees':
        return result
    try:
        return dict(compare(True), float64=True)
    except (ChildError, NoReferenceError) as error:
        if not re.search('Double|double|dtype', str(error)):
            raise
        return dict(result or compare(False), float64_error=str(error))


def _count_remedies() -> Counter[str]:
    """Have them act on small tensors, and count the blocks that run again and what comes back."""
    calls: Counter[str] = Counter()
    for module in (recompute, offload):
        module.SMALLEST_BYTES = 2**10

    def count(kind: type, name: str) -> None:
        method = getattr(kind, name)
        setattr(kind, name, lambda *args: calls.update([name]) or method(*args))

    count(recompute._Call, 'repeat')
    count(offload.Offloading, 'fetch')
    return calls
