"""A run's settings against its length: fitting them in ``finetune``, and warning in all modes."""

from __future__ import annotations

from typing import Any

from mmengine.runner import Runner

from mmadapt._batch.adapt.class_facts import facts_of_spec
from mmadapt._batch.decision import Decision
from mmadapt._batch.plan.target import agreed_origin
from mmadapt._core.fit_length import fit_length
from mmadapt._core.global_batch import FEWEST_UPDATES
from mmadapt._core.recipe import counts_iterations, dotted
from mmadapt._core.rescale import Rescaled
from mmadapt._core.rulebook import RuleBook, describe_gaps
from mmadapt._core.settings import lrs_of, settings_of, walk_settings
from mmadapt._core.timing import Length, out_of_reach, timed_parts
from mmadapt._engine.config import buildable_recipe
from mmadapt._engine.loader import rebuild_loader
from mmadapt._engine.view import RunnerView


def fit_to_run(runner: Runner, recipe: Rescaled) -> None:
    """Make what ``recipe`` has inherited follow its length. The Runner is not changed."""
    length = Length(None, runner.max_iters)
    if not counts_iterations(recipe.config):
        spec = buildable_recipe(runner.cfg, recipe.changes)['train_dataloader']
        epoch = len(rebuild_loader(runner, spec, runner.train_dataloader))
        length = Length(runner.max_epochs, runner.max_epochs * epoch)
    origin = agreed_origin(runner, required=True)
    fit_length(recipe, [*timed_parts(recipe.config, recipe.book, facts_of_spec)], origin, length)
    if (
        recipe.fitted
        and recipe.gaps
        and (gaps := describe_gaps(recipe.gaps)) not in recipe.warnings
    ):
        recipe.warnings.append(gaps)


def describe_fitted(decision: Decision, recipe: Rescaled, lr_scaling: str) -> list[str]:
    """The table of what ``finetune`` has changed, and why."""
    assert decision.plan is not None
    total = decision.plan['global_batch_size']
    reasons = dict(
        configured='you have set it',
        updates='it suits the size of the data set',
        ranks='the ranks can share it',
        pieces='equal micro-batches add up to it',
    )
    why = reasons.get(decision.limited_by, 'the LR belongs to it')
    rows: list[tuple[str, ...]] = [
        ('global batch', _show(total / decision.scale), _show(total), why)
    ]
    before = {change.path: change.old for change in recipe.changes}
    lrs = lrs_of(settings_of(recipe.config))
    why = f'{lr_scaling} scaling to this batch' if decision.lr_factor != 1 else 'as it is written'
    rows += [
        (dotted(path), _show(before.get(path, lr)), _show(lr), why)
        for path, name, lr in walk_settings(recipe.config)
        if name in lrs
    ]
    rows += [
        (each.setting, *map(_show, (each.old, each.new), each.units), each.reason)
        for each in recipe.fitted
    ]
    rows.insert(0, ('setting', 'before', 'after', 'reason'))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ('  '.join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return ["mode='finetune' fits the recipe to this run:", *(f'  {line}' for line in lines)]


def _show(value: Any, unit: str = '') -> str:
    if isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value)):
        value = [*value] if isinstance(value, dict) else [a.get('action_epoch') for a in value]
    text = f'{value:.4g}' if isinstance(value, float) and value % 1 else str(value)
    text = text.removesuffix('.0')
    return f'{text} {unit.removesuffix("s") if text == "1" else unit}'.strip()


def warn_of_a_poor_fit(run: RunnerView, decision: Decision) -> None:
    """Call it once the run is adapted."""
    length = Length(None if run.counts_iterations else run.runner.max_epochs, run.runner.max_iters)
    book = RuleBook(decision.rules or {}, run.counts_iterations)
    if found := out_of_reach([*timed_parts(run.recipe, book, facts_of_spec)], length):
        epochs = f'{length.epochs} epochs, or ' if length.epochs else ''
        way = "mode='finetune' fits what a config inherits to its run"
        if decision.mode == 'finetune':
            way = "mode='finetune' changes only what a config inherits"
        lines = [f'The run has {epochs}{length.iterations} iterations, and these do not fit it:']
        run.logger.warning('\n  '.join([*lines, *found, f'Edit them, or train longer. {way}.']))
    if length.epochs and run.updates < FEWEST_UPDATES:
        run.logger.warning(
            f'The run makes only {run.updates} updates. Raise train_cfg.max_epochs if it does not '
            'converge.'
        )
