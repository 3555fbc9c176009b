"""The hook that keeps a run through signals, lost workers, NaN and damaged files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe import type_name
from mmadapt._engine.config import resolve
from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._faults.options import Options
from mmadapt._faults.supervisor import Supervisor
from mmadapt._resume.hook import Resumable, ResumeHook, has_known_loop
from mmadapt._resume.record import Record

_ROLLBACKS = 'rollbacks'


@HOOKS.register_module()
class FaultToleranceHook(Resumable):
    """Saves a run that is told to stop, replaces lost workers, and guards against NaN.

    SIGTERM, SIGUSR1 or a first Ctrl-C finishes the step, saves ``interrupted.pth``, and exits with
    128 plus the signal's number. A run in which nothing goes wrong keeps its results, bit for bit.

    Args:
        max_time: Save and exit with status 142 before the process is this old: ``'11h30m'``,
            ``'11:30:00'`` or seconds.
        on_nan: What to do when a step leaves non-finite values. ``'stop'`` names the iteration,
            the loss terms and the files. ``'skip'`` drops the update. ``'rollback'`` takes the last
            checkpoint's weights and goes on with the next batch. ``'ignore'`` checks nothing.
        max_bad_samples: How many unreadable training samples are replaced before the run stops.
        worker_timeout: How long to wait for a batch before the workers are replaced, written as
            ``max_time`` is. ``'auto'`` follows the run's own waits, and None waits for ever.

    Examples:
        >>> custom_hooks = [dict(type='mmadapt.FaultToleranceHook', max_time='11h30m')]
    """

    priority = 'LOWEST'
    saves_at_any_step = True
    batch_size_rules: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        *,
        max_time: float | str | None = None,
        on_nan: str = 'stop',
        max_bad_samples: int = 0,
        worker_timeout: float | str | None = 'auto',
    ) -> None:
        self._options = Options.parse(
            max_time=max_time,
            on_nan=on_nan,
            max_bad_samples=max_bad_samples,
            worker_timeout=worker_timeout,
        )
        self._supervisor: Supervisor | None = None
        self._patch: Patch | None = None

    def before_run(self, runner: Runner) -> None:
        if len(RunnerView(runner).hooks(FaultToleranceHook)) > 1:
            raise AdaptError('The config has FaultToleranceHook twice. Keep one.')
        super().before_run(runner)
        if isinstance(runner, Runner) and has_known_loop(runner) and self._patch is None:
            # No hook is called when an exception leaves the loop.
            loop = runner.train_loop
            self._patch = Patch(loop, 'run', partial(self._run, runner, loop.run))

    def _run(self, runner: Runner, run_loop: Callable[[], Any]) -> Any:
        try:
            self._supervisor = Supervisor(runner, self._options)
            return self._supervisor.run(run_loop)
        finally:
            if self._patch is not None:
                self._patch.undo()
            self._supervisor = self._patch = None

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        if self._supervisor is None:
            runner.logger.warning(
                "FaultToleranceHook does nothing here. It needs mmengine's Runner, and a loop "
                'that derives from EpochBasedTrainLoop or IterBasedTrainLoop.'
            )
            return
        self._supervisor.start()
        if guard := self._supervisor.nan_guard:
            guard.rollbacks = (ResumeHook.of(runner).resumed_parts or {}).get(_ROLLBACKS, 0)

    def before_train_epoch(self, runner: Runner) -> None:
        if self._supervisor is not None:
            self._supervisor.before_epoch()

    def before_val_epoch(self, runner: Runner) -> None:
        if self._supervisor is not None:  # Another hook may have replaced the loader by now.
            self._supervisor.before_validation()

    def before_loader_starts(self, loader: DataLoader) -> None:
        if self._supervisor is not None:
            self._supervisor.loaders.supervise(loader, is_training=True)

    def after_passed_batch(self, runner: Runner) -> None:
        if self._supervisor is not None:
            self._supervisor.between_steps(trains=False)

    def add_to_record(self, runner: Runner, record: Record) -> None:
        if self._supervisor is not None and (guard := self._supervisor.nan_guard):
            record.parts[_ROLLBACKS] = guard.rollbacks

    def check_record(self, runner: Runner, record: Record) -> None:
        if self._supervisor is not None and (guard := self._supervisor.nan_guard):
            guard.check_checkpoint(runner, record)


def add_fault_tolerance(runner: Runner, *, is_late: bool) -> None:
    """Give the run a FaultToleranceHook if it has none. ``is_late`` means after ``before_run``."""
    if not RunnerView(runner).hooks(FaultToleranceHook):
        runner.register_hook(hook := FaultToleranceHook())
        if is_late:
            hook.before_run(runner)


def is_fault_tolerance(spec: Mapping[str, Any]) -> bool:
    """Whether this entry of a config's hooks builds the hook, or a subclass."""
    is_subclass = FaultToleranceHook in getattr(resolve('hook', spec), '__mro__', ())
    return is_subclass or type_name(spec) == FaultToleranceHook.__name__
