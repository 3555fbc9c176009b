"""AutoBatchSizeHook."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmadapt._batch import report, resume
from mmadapt._batch.adapt import rebuild
from mmadapt._batch.class_check import check_classes
from mmadapt._batch.decision import Choice, Decision, units_of
from mmadapt._batch.early import join_runners_with
from mmadapt._batch.estimate import Estimate, estimate_run
from mmadapt._batch.options import RECIPE_MODES, Options
from mmadapt._batch.plan import explanation, run_length
from mmadapt._batch.plan.choice import choose_plan
from mmadapt._batch.plan.hook import StepPlanHook
from mmadapt._batch.plan.planned_recipe import planned_recipe
from mmadapt._batch.rescale import advice
from mmadapt._batch.rescale.largest_batch import choose_largest_batch
from mmadapt._batch.work_folder import write_decision
from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import configured_batch_size
from mmadapt._core.rescale import Rescaled
from mmadapt._engine.config import fallback_without_mmadapt, plain_changes, publish_config
from mmadapt._engine.view import RunnerView
from mmadapt._faults.hook import add_fault_tolerance
from mmadapt._memory import host
from mmadapt._memory.limit import trim_heap
from mmadapt._memory.meters import CpuMeter, Meter, meter_for
from mmadapt._recovery.hook import add_recovery
from mmadapt._resume.edits import MARK_KEY
from mmadapt._resume.hook import Resumable, resumed_record, review
from mmadapt._resume.record import DECISION_KEY, Record, read_record
from mmadapt._resume.skip import skip_trained_batches
from mmadapt._state.rng import preserve_rng

# On the CPU, malloc keeps freed memory in pieces that a step of another shape cannot use, and a run
# would creep past its limit. The heap is trimmed when it holds this share of the ceiling.
_HEAP_SHARE_OF_VARYING_STEPS = 0.8
# What planning again needs, when a run resumes without the hook that planned it.
_PLAN_OPTIONS = (
    'memory_limit',
    'memory_fraction',
    'min_batch_size',
    'max_batch_size',
    'multiple_of',
    'num_workers',
)


class _Default(str):
    """Equal to its text, and told from the same text in a config."""


_FULL = _Default('full')


@HOOKS.register_module()
class AutoBatchSizeHook(Resumable):
    """Measure memory before training, and fit the run to the device.

    Training then equals, bit for bit, training the ``adapted_config.py`` that the hook writes into
    the work directory. A resumed run takes its global batch from its checkpoint.

    Args:
        mode: ``'auto'`` trains at the global batch that the recipe was tuned for, in the fastest
            micro-batches that keep its behaviour. ``'exact'`` computes the updates of the recipe's
            own devices, or stops. ``'finetune'`` keeps the batch and LR that you have set, and fits
            the inherited schedule to the run's length. ``'full'``, the default, grows or shrinks
            the batch and rescales the recipe, and ``'safe'`` only shrinks it. ``'none'`` or
            ``None`` turns the probe off.
        memory_limit: The memory of each rank, in bytes or as in ``'8GiB'``. By default, what the
            process can really get.
        memory_fraction: The share of the limit that a training step may take.
        min_batch_size: The fewest samples in a forward pass.
        max_batch_size: The most samples in a forward pass.
        multiple_of: What their number must be a multiple of.
        max_scale: The largest k, the new global batch over the base one. ``None`` lifts it.
        lr_scaling: Multiply learning rates by sqrt(k) (``'sqrt'``), k (``'linear'``) or 1
            (``'none'``).
        base_batch_size: The global batch that the recipe was tuned for, over all ranks and
            accumulation steps, or ``'configured'`` for the one that the config has. By default,
            ``'full'`` and ``'safe'`` take the latter, and the other modes look the recipe up.
        num_workers: In ``'auto'``, ``'exact'`` and ``'finetune'``, the workers of the training and
            validation loaders. ``'auto'`` takes the fewest that keep the device busy, unless you
            have written a number in your config. ``'configured'`` always keeps the config's.
        rules: How the settings of classes that you cannot edit follow the batch size, as in
            ``dict(UnfreezeHook=dict(unfreeze_iter='iterations'))``.
    """

    # Before hooks that read the loader or the length of the run in their own before_train.
    priority = 'VERY_HIGH'

    def __init__(
        self,
        *,
        mode: str | None = _FULL,
        memory_limit: float | str | None = None,
        memory_fraction: float = 0.9,
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        multiple_of: int = 1,
        max_scale: float | None = 8,
        lr_scaling: str | None = 'sqrt',
        base_batch_size: int | str | None = None,
        rules: Mapping[str, Mapping[str, str]] | None = None,
        num_workers: int | str | None = 'auto',
    ) -> None:
        self._options = Options.parse(
            mode=mode,
            memory_limit=memory_limit,
            memory_fraction=memory_fraction,
            min_batch_size=min_batch_size,
            max_batch_size=max_batch_size,
            multiple_of=multiple_of,
            max_scale=max_scale,
            lr_scaling=lr_scaling,
            base_batch_size=base_batch_size,
            rules=rules,
            num_workers=num_workers,
        )
        self._has_no_mode = mode is _FULL
        self._is_off = self._options.mode == 'none'
        self._decision: Decision | None = None
        self.choice: Choice | None = None
        self.estimate: Estimate | None = None
        self.summary: list[list[str]] = []
        self._has_logged_summary = False
        self._trim_above_bytes: float | None = None
        self.fits_schedule = self._options.mode == 'finetune'
        join_runners_with(AutoBatchSizeHook)

    def before_run(self, runner: Runner) -> None:
        if not self._is_off:
            super().before_run(runner)
        if self._options.mode in RECIPE_MODES:
            add_recovery(runner, self._options.remedy, self._options.memory_limit, is_late=False)
            add_fault_tolerance(runner, is_late=False)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        run, record = RunnerView(runner), read_record(runner, checkpoint)
        earlier = self._earlier(run, record) if run.is_resumed else None
        if earlier and not isinstance(runner, Runner):
            rebuild.check_runner(runner, rescales=True)
        if earlier and earlier.mode in RECIPE_MODES:
            options = self._options_after(earlier)
            add_recovery(runner, options.remedy, options.memory_limit, is_late=True)
            add_fault_tolerance(runner, is_late=True)
        # Turned off, the hook takes part only in a run that was adapted.
        if not self._is_off or DECISION_KEY in record.meta or self._earlier(run, record):
            super().after_load_checkpoint(runner, checkpoint)

    def before_train(self, runner: Runner) -> None:
        run, record = RunnerView(runner), resumed_record(runner)
        earlier = self._earlier(run, record) if record else None
        if self._decision is not None or (self._is_off and not earlier):
            skip_trained_batches(runner)
            return
        super().before_train(runner)
        if len(run.hooks(AutoBatchSizeHook)) > 1:
            raise AdaptError('AutoBatchSizeHook is in the config twice. Keep one.')
        mode = earlier.mode if earlier else self._options.mode
        rebuild.check_runner(runner, rescales=mode not in ('auto', 'exact'))
        if record is None:
            check_classes(run)
        with preserve_rng():
            self._adapt(run, earlier, record)
            if self.choice is not None:
                self.estimate = estimate_run(run, self.choice)
                speed = [*report.describe_workers(self.choice), *self.estimate.describe()]
                self.summary += [[report.describe_lr(run)], speed]

    def before_train_epoch(self, runner: Runner) -> None:
        if self.summary and not self._has_logged_summary:
            self._has_logged_summary = True
            lines = (line for section in self.summary for line in section)
            runner.logger.info('\n  '.join(['AutoBatchSizeHook has set up this run:', *lines]))

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._trim_above_bytes and host.resident_bytes() > self._trim_above_bytes:
            trim_heap()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._decision is not None:
            checkpoint['meta'][DECISION_KEY] = self._decision.to_plain()

    def _earlier(self, run: RunnerView, record: Record) -> Decision | None:
        return resume.earlier_decision(run, record, is_off=self._is_off)

    def _options_after(self, earlier: Decision) -> Options:
        kept = earlier.options if self._is_off else {}
        return replace(self._options, mode=earlier.mode, **kept)

    def _adapt(self, run: RunnerView, earlier: Decision | None, record: Record | None) -> None:
        runner = run.runner
        options = self._options_after(earlier) if earlier else self._options
        is_adapted = earlier is not None and resume.is_adapted(run.recipe, earlier)
        if run.hooks(StepPlanHook):
            if options.mode not in RECIPE_MODES:
                raise AdaptError(
                    f'StepPlanHook fixes the batch, so mode={options.mode!r} cannot change it. Use '
                    'the config from which this one was adapted.'
                )
            run.logger.info('AutoBatchSizeHook leaves the run to the StepPlanHook in its config.')
            if earlier is not None and run.is_scripted:
                self._publish(runner, earlier, None)
            elif earlier is not None:
                size = configured_batch_size(run.recipe)
                self._publish(runner, *resume.follow_adapted(runner, earlier, size, ()))
        elif options.mode in RECIPE_MODES:
            if is_adapted:
                raise AdaptError(
                    'This adapted config has lost its StepPlanHook. Put that back, or resume from '
                    'the config from which it was adapted.'
                )
            self._plan(run, options, earlier)
        elif earlier is not None:
            self._apply(runner, *resume.follow_decision(runner, earlier, is_adapted))
        elif record is not None:
            decision, rescaled = resume.follow_plain_checkpoint(runner, record, options.mode)
            self._apply(runner, self._completed(run, decision), rescaled)
        else:
            self._resize(run)

    def _completed(self, run: RunnerView, decision: Decision) -> Decision:
        """Note in a new decision what it was made from."""
        decision.rules = self._options.rules or None
        decision.source = units_of(run.recipe.get(MARK_KEY))
        return decision

    def _plan(self, run: RunnerView, options: Options, earlier: Decision | None) -> None:
        runner, record = run.runner, resumed_record(run.runner)
        if (meter := _meter_of(run)) is None:
            raise AdaptError(
                f'mode={options.mode!r} cannot measure memory on {run.device.type!r} here. It '
                'supports CUDA, and the CPU under Linux. Elsewhere, give StepPlanHook a plan.'
            )
        if record is None and not run.is_scripted:
            rebuild.check_optimizers(runner)
        self.choice = choice = choose_plan(run, meter, options, earlier)
        decision = self._completed(run, choice.decision)
        decision.options = {name: getattr(options, name) for name in _PLAN_OPTIONS}
        if earlier is not None:
            decision.rules = earlier.rules
            decision.configured_batch_size = earlier.configured_batch_size
        if run.is_scripted:
            rescaled = None
            self._publish(runner, decision, None)
        else:
            rescaled = planned_recipe(runner, choice, options)
            if record is not None and earlier is None:
                resume.check_plan_continues(decision, rescaled)
            review(runner, rescaled, earlier.changes if earlier else ())
            self._apply(runner, decision, rescaled)
        hook = StepPlanHook(**decision.plan or {})
        runner.register_hook(hook)
        hook.install(runner, **choice.loader_options)
        rebuild.change_val_loader(runner, choice.val_loader_options)
        self.summary = explanation.describe_choice(run, choice)
        if rescaled and options.mode == 'finetune':
            self.summary.append(run_length.describe_fitted(decision, rescaled, options.lr_scaling))
        else:
            self.summary.append(report.describe_changes(decision))
        explanation.warn_of_differences(run, decision)
        run_length.warn_of_a_poor_fit(run, decision)

    def _resize(self, run: RunnerView) -> None:
        runner, options = run.runner, self._options
        if options.base_batch_size and (runner.auto_scale_lr or {}).get('enable'):
            raise AdaptError(
                f'base_batch_size={options.base_batch_size} and auto_scale_lr would both '
                'scale the LR from a base batch. Remove one of them.'
            )
        if options.base_batch_size not in (None, run.global_batch_size) and MARK_KEY in run.recipe:
            raise AdaptError(
                f'This config is adapted already, and base_batch_size={options.base_batch_size} '
                'would rescale it a second time. Remove that option, or use the original config.'
            )
        if (meter := _meter_of(run)) is None:
            run.logger.warning(
                f'AutoBatchSizeHook cannot measure memory on {run.device.type!r} here, and leaves '
                'the run as it is configured. It supports CUDA, and the CPU under Linux.'
            )
            return
        rebuild.check_optimizers(runner)
        if isinstance(options.num_workers, int):
            run.logger.warning(
                f"mode={options.mode!r} keeps the config's workers, so the hook's num_workers="
                f'{options.num_workers} has no effect. Set train_dataloader.num_workers instead.'
            )
        advice.warn_of_another_base(run, options)
        self.choice = choose_largest_batch(run, meter, options)
        decision = self._completed(run, self.choice.decision)
        rescaled = rebuild.rescale_run(
            runner, decision.batch_size, decision.scale, decision.lr_factor, rules=options.rules
        )
        self._apply(runner, decision, rescaled)
        lines = report.describe_decision(run, decision, options.lr_scaling)
        self.summary = [[advice.DEFAULT_MODE] * self._has_no_mode + lines]
        self.summary.append(report.describe_changes(decision))
        advice.warn_of_a_poor_trade(run, self.choice)

    def _apply(self, runner: Runner, decision: Decision, rescaled: Rescaled) -> None:
        rebuild.adapt_runner(runner, rescaled)
        decision.changes = decision.changes or plain_changes(rescaled.changes)
        self._publish(runner, decision, rescaled)

    def _publish(self, runner: Runner, decision: Decision, rescaled: Rescaled | None) -> None:
        """Record the decision, and the config that it gives if the run has one."""
        config_text = None
        if rescaled is not None:
            config = {**rescaled.config, MARK_KEY: decision.to_mark()}
            config_text = publish_config(runner, config) + fallback_without_mmadapt(config)
        self._decision = decision
        if decision.ceiling_bytes and isinstance(meter_for(RunnerView(runner).device), CpuMeter):
            vary = self.choice is None or self.choice.batches_vary
            share = _HEAP_SHARE_OF_VARYING_STEPS if vary else 1
            self._trim_above_bytes = share * decision.ceiling_bytes
        for warning in rescaled.warnings if rescaled else ():
            runner.logger.warning(warning)
        write_decision(runner, decision, config_text)


def _meter_of(run: RunnerView) -> Meter | None:
    """The device's meter, if every rank has one."""
    with suppress(ImportError):
        import_module('matplotlib.figure')  # now, so that the trials count its memory
    meter = meter_for(run.device)
    return meter if all(all_gather_object(meter is not None)) else None
