"""Warnings for a ``full`` or ``safe`` run that is likely not what the user wants."""

from __future__ import annotations

from mmadapt._batch.decision import Choice
from mmadapt._batch.options import Options
from mmadapt._batch.plan.target import recipe_batch_of
from mmadapt._core.errors import AdaptError
from mmadapt._core.global_batch import FEWEST_UPDATES
from mmadapt._engine.view import RunnerView

_WORTHWHILE_SPEED_UP = 1.05
DEFAULT_MODE = (
    "No mode is set, so mode='full' fills the device with a larger batch and rescales the LR. To "
    "reproduce a recipe, set mode='auto'; to train it on your own data, mode='finetune'."
)


def warn_of_another_base(run: RunnerView, options: Options) -> None:
    """Call it before the run is rescaled."""
    scales_itself = (run.runner.auto_scale_lr or {}).get('enable')
    if options.base_batch_size or options.keeps_configured or scales_itself:
        return
    try:
        batch = recipe_batch_of(run, None)
    except AdaptError:  # These modes start from the configured batch, whatever the evidence.
        return
    tuned, configured = batch.global_batch_size * batch.accumulation, run.global_batch_size
    if batch.source and tuned != configured:
        run.logger.warning(
            f'This config was tuned for a global batch of {tuned}, according to {batch.source}, '
            f"but mode='{options.mode}' scales its LR and schedule from the configured "
            f"{configured}. mode='auto' trains it as it was tuned; base_batch_size={tuned} scales "
            'from there.'
        )


def warn_of_a_poor_trade(run: RunnerView, choice: Choice) -> None:
    """Call it after the run is rescaled."""
    decision = choice.decision
    old, new = decision.configured_batch_size, decision.batch_size
    if new <= old:
        return
    if run.updates < FEWEST_UPDATES:
        run.logger.warning(
            f'At batch size {new} the run makes only {run.updates} updates, which is likely to '
            "cost accuracy. Lower max_scale, or use mode='auto'."
        )
    before = choice.configured_samples_per_second
    if before and choice.samples_per_second < _WORTHWHILE_SPEED_UP * before:
        run.logger.warning(
            f'A batch of {new} measured no faster than one of {old}: '
            f'{choice.samples_per_second:.1f} against {before:.1f} samples/s. '
            "mode='auto' or mode='safe' keeps the recipe's updates in the same time."
        )
