"""Watching over one call of a training loop, and stopping it between two steps."""

from __future__ import annotations

import atexit
import gc
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import barrier, get_world_size, is_main_process
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.runner import Runner

from mmadapt._engine.patch import Patch
from mmadapt._engine.view import RunnerView
from mmadapt._faults.agreement import Agreement
from mmadapt._faults.deadline import Deadline
from mmadapt._faults.errors import FaultError, Stop
from mmadapt._faults.host_memory import HostMemory
from mmadapt._faults.loading.bad_samples import LIST_NAME
from mmadapt._faults.loading.loaders import Loaders
from mmadapt._faults.nan import NanGuard
from mmadapt._faults.options import Options
from mmadapt._faults.report import describe_batch
from mmadapt._faults.signals import StopSignals
from mmadapt._recovery.report import describe_samples, warn
from mmadapt._resume.hook import ResumeHook

CHECKPOINT_NAME = 'interrupted.pth'
_MIDWAY = ('before_train_iter', 'after_train_iter', 'after_train_epoch')
# Exit statuses. A signal's is 128 plus its number, and max_time takes that of SIGALRM.
_SHORT_OF_MEMORY, _OUT_OF_TIME = 1, 142


class Supervisor:
    """All that it changes is undone when ``run`` ends."""

    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._options = runner, options
        self._resume = ResumeHook.of(runner)
        self._stack = ExitStack()
        self._signals: StopSignals | None = None
        self._deadline = Deadline(options.max_time)
        self._loop = 'train'
        self._status = self._broken_off = 0
        self._has_stepped = False
        # Set while hooks finish a step or an epoch. One of them may load batches, or validate.
        self._is_midway = False
        self._step_end: float | None = None
        self._longest_step = 0.0
        self._agreement = Agreement(self._own_status)
        self._stack.callback(self._agreement.close)
        self.loaders = Loaders(runner, options, self._interrupt)
        self._stack.callback(self.loaders.close)
        self.nan_guard: NanGuard | None = None
        if options.on_nan != 'ignore':
            model = RunnerView(runner).bare_model
            self.nan_guard = NanGuard(model, options.on_nan, self._describe_batch)
            runner.register_hook(self.nan_guard)
            self._stack.callback(runner.hooks.remove, self.nan_guard)

    def run(self, run_loop: Callable[[], Any]) -> Any:
        with self._stack:
            try:
                return run_loop()
            except Stop as stop:
                raise self._save_for(stop) from stop.__cause__
            except BaseException:
                self.loaders.kill_workers()  # The interpreter's exit would wait for a hung one.
                raise

    def start(self) -> None:
        """Call it when the model and the loaders are those that will train."""
        runner, enter = self._runner, self._stack.enter_context
        if is_main_process() and self._resume.resumed_parts is None:
            Path(runner.work_dir, LIST_NAME).unlink(missing_ok=True)
        self._signals = StopSignals(for_threads=get_world_size() > 1)
        self._stack.callback(self._signals.close)
        # The weights and the optimizer are copied to the host, and mmengine serializes them there.
        weights = sum(each.nbytes for each in runner.model.parameters())
        self._memory = HostMemory(6 * weights, self.loaders.worker_pids)
        if self.nan_guard:
            self.nan_guard.start(runner, self._stack)
        enter(Patch(runner, 'call_hook', partial(self._call_hook, runner.call_hook)))
        for loop in filter(None, (runner.train_loop, runner.val_loop)):
            if hasattr(loop, 'run_iter'):
                enter(Patch(loop, 'run_iter', partial(self._run_step, loop.run_iter)))
        if (loop := runner.val_loop) is not None:
            enter(Patch(loop, 'run', partial(self._validate, loop.run)))
            if (evaluator := getattr(loop, 'evaluator', None)) is not None:
                enter(Patch(evaluator, 'evaluate', partial(self._evaluate, evaluator.evaluate)))

    def before_epoch(self) -> None:
        for loader in RunnerView(self._runner).train_loaders:
            self.loaders.supervise(loader, is_training=True)
        if self._runner.iter == 0:  # A resumed loop has yet to pass over its past batches.
            self.loaders.adopt_running()

    def before_validation(self) -> None:
        loader = getattr(self._runner.val_loop, 'dataloader', None)
        self.loaders.supervise(loader, is_training=False)

    def between_steps(self, *, trains: bool) -> None:
        if self._is_midway:
            return
        now = time.monotonic()
        if self._step_end is not None:
            self._longest_step = max(self._longest_step, now - self._step_end)
        self._step_end = now
        status = self._agreement.after_step(trains=trains)
        if status and self._loop == 'val':
            status = self._agreement.leave_validation(status)
        self._stop_for(status)

    def _call_hook(self, call_hook: Callable[..., None], fn_name: str, **kwargs: Any) -> None:
        if fn_name not in _MIDWAY:
            return call_hook(fn_name, **kwargs)
        self._is_midway = True
        call_hook(fn_name, **kwargs)
        self._is_midway = False  # It stays set for an exception, which leaves the work half done.
        return None

    def _run_step(self, run_iter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._loop == 'train' and not self._has_stepped:
            self._has_stepped = True
            self.loaders.adopt_running()  # if it was not replaced on resuming
        result = run_iter(*args, **kwargs)
        if self._has_stepped:  # Before that, the run has not reached its normal size.
            self._watch_memory()
        self.between_steps(trains=self._loop == 'train')
        return result

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._loop = 'val'
        self._agreement.begin_stretch()
        metrics = run()
        self._agreement.begin_stretch()
        self._loop = 'train'
        return metrics

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._loop != 'val' or self._is_midway:
            return evaluate(*args, **kwargs)
        self._stop_for(self._agreement.leave_validation())
        self._broken_off = 0
        with ExitStack() as stack:
            if get_world_size() == 1:
                evaluate = partial(self._unless_stopping, evaluate)
            else:
                for metric in _computed_on_one_rank(self._runner.val_evaluator):
                    compute = partial(self._unless_stopping, metric.compute_metrics)
                    stack.enter_context(Patch(metric, 'compute_metrics', compute))
            metrics = evaluate(*args, **kwargs)
        self._stop_for(self._agreement.leave_validation(self._broken_off))
        return metrics

    def _unless_stopping(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A metric can take minutes, and changes nothing that is saved."""
        if not self._agreement.status():
            with self.loaders.watchdog.breaking_off(self._agreement.status):
                return compute(*args, **kwargs)
        self._broken_off = self._agreement.status()
        return {}

    def _interrupt(self) -> None:
        """A lone rank need not wait for a batch. Others would wait for this one."""
        if get_world_size() == 1 and self._signals is not None and not self._is_midway:
            self._stop_for(self._own_status())

    def _watch_memory(self) -> None:
        if self._status or not (shortage := self._memory.shortage()):
            return
        if shortage.is_of_workers and self.loaders.restart_workers():
            warn(self._runner, f'{shortage.description} The workers were replaced.')
        else:
            self._runner.logger.error(shortage.description)
            self._status = _SHORT_OF_MEMORY

    def _own_status(self) -> int:
        if self._signals is not None and (number := self._signals.number):
            return 128 + number
        save_seconds = self._resume.writer.longest_seconds if self._resume.writer else 0.0
        is_late = self._deadline.is_near(self._longest_step, save_seconds)
        return _OUT_OF_TIME if is_late else self._status

    def _stop_for(self, status: int) -> None:
        if status:  # On the way out of the loop, torch would wait 5 s for each busy worker.
            self.loaders.kill_workers()
        if status == _SHORT_OF_MEMORY:
            raise Stop('Host memory is running out. Fewer loader workers need less.', status)
        if status == _OUT_OF_TIME:
            limit = timedelta(seconds=round(self._options.max_time))
            raise Stop(f'max_time ({limit}) is nearly over.', status)
        if status:
            raise Stop(f'Received {signal.Signals(status - 128).name}.', status)

    def _save_for(self, stop: Stop) -> BaseException:
        """Save the run, and return what to raise."""
        runner, together = self._runner, stop.status is not None
        self._agreement.close()
        self.loaders.kill_workers()
        if self._is_midway:
            saved = 'No checkpoint was saved, because a hook was in the middle of its work.'
        else:
            saved = self._resume.save_now(runner, CHECKPOINT_NAME, self._loop, together=together)
        where = 'in validation, ' if self._loop == 'val' else ''
        text = f'{stop} The run stops {where}after {runner.iter} iterations. {saved}'.strip()
        if not together:
            runner.logger.error(text)
            return FaultError(text)
        runner.logger.warning(text)
        barrier()  # A launcher kills all ranks when the first one exits.
        runner.visualizer.close()
        atexit.register(gc.freeze)  # The last collection takes a second, of a short grace period.
        return FaultError(text) if stop.status == _SHORT_OF_MEMORY else SystemExit(stop.status)

    def _describe_batch(self, batch: Any, batch_idx: int) -> str:
        loader = RunnerView(self._runner).loader()
        if (keys := self.loaders.last_training_batch) is not None:
            return describe_batch(loader.dataset, keys)
        return describe_samples(batch, None, loader, batch_idx)


def _computed_on_one_rank(evaluator: Any) -> list[BaseMetric]:
    """mmengine computes these on rank 0 alone, and the other ranks take whatever that returns."""
    metrics = evaluator.metrics if type(evaluator).evaluate is Evaluator.evaluate else []
    return [each for each in metrics if getattr(type(each), 'evaluate', 0) is BaseMetric.evaluate]
