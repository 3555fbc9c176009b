"""Learning-rate schedules that begin with a linear warmup."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from mmengine.optim.scheduler.param_scheduler import INF
from mmengine.registry import PARAM_SCHEDULERS

from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import is_unset, parse_flag
from mmadapt._schedulers.base import ITERATION_LOOP_HINT, CurveScheduler
from mmadapt._schedulers.curves import snap, warmup_cosine, warmup_exponential

_DEFAULT_WARMUP = 5
_RANGES: dict[str, Callable[[float], bool]] = {
    'of 0 or more': lambda value: value >= 0,
    'above 0': lambda value: value > 0,
    'in [0, 1]': lambda value: 0 <= value <= 1,
    'in (0, 1]': lambda value: 0 < value <= 1,
}


def _number(option: str, value: Any, allowed: str) -> float:
    number = math.nan
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError):
            number = float(value)
    if not (math.isfinite(number) and _RANGES[allowed](number)):
        raise AdaptError(f'{option}={value!r} is not allowed. Give a number {allowed}.')
    return int(number) if number.is_integer() else number


def _span(warmup: Any, begin: Any, end: Any, by_epoch: bool) -> tuple[float, float, float]:
    """Check the three lengths that both schedules share."""
    warmup = 0 if is_unset(warmup) else _number('warmup', warmup, 'of 0 or more')
    begin = _number('begin', begin, 'of 0 or more')
    end = INF if is_unset(end) or end == math.inf else _number('end', end, 'above 0')
    hint = f' {ITERATION_LOOP_HINT}' if by_epoch and end == 1 else ''
    if end <= begin:
        raise AdaptError(f'end={end} must be larger than begin={begin}.{hint}')
    if snap(begin + warmup) >= end:
        raise AdaptError(
            f'warmup={warmup} must be shorter than the schedule, which runs from begin={begin} to '
            f'end={end} (in {"epochs" if by_epoch else "iterations"}).{hint}'
        )
    return warmup, begin, end


class _WarmupLR(CurveScheduler):
    """What the two schedules share: the warmup, and the conversion from epochs to iterations."""

    # The subclass's own option that is a length.
    _period_option: str
    _converted_from_one_epoch = False

    @classmethod
    def build_iter_from_epoch(
        cls,
        *args: Any,
        warmup: float = _DEFAULT_WARMUP,
        begin: float = 0,
        end: float = INF,
        by_epoch: bool = True,
        epoch_length: int | None = None,
        **kwargs: Any,
    ) -> _WarmupLR:
        """Build a schedule that moves at every iteration from lengths in epochs, unrounded."""
        if not parse_flag(by_epoch, 'by_epoch'):
            raise AdaptError('convert_to_iter_based=True needs lengths in epochs: by_epoch=True.')
        scale = _number('epoch_length', epoch_length, 'above 0')
        # Checked before they are converted, so that an error quotes what the user wrote.
        warmup, begin, end = _span(warmup, begin, end, by_epoch=True)
        option = cls._period_option
        if not is_unset(kwargs.get(option)):
            kwargs[option] = snap(_number(option, kwargs[option], 'above 0') * scale)
        kwargs.update(
            warmup=snap(warmup * scale),
            begin=snap(begin * scale),
            end=end if end == INF else snap(end * scale),
            by_epoch=False,
        )
        scheduler = cls(*args, **kwargs)
        scheduler._converted_from_one_epoch = end == 1
        return scheduler

    def step(self) -> None:
        """Move one step along the curve."""
        super().step()
        # The Runner fills in end=1 for an iteration-based loop, and that cannot be told from a
        # deliberate end=1 until the run outlasts it.
        if self._converted_from_one_epoch and self.steps_taken == self.end + 1:
            self._warn(f'ended after one epoch, but the run goes on. {ITERATION_LOOP_HINT}')


@PARAM_SCHEDULERS.register_module()
class WarmupExponentialLR(_WarmupLR):
    """A linear warmup, then a decay by ``gamma`` every ``step_size`` steps.

    With ``t`` counted from ``begin``, each param group's LR is multiplied by::

        start_factor + (1 - start_factor) * t / warmup    while t < warmup
        gamma ** floor((t - warmup) / step_size)          afterwards

    Lengths are in epochs if ``by_epoch``, otherwise in iterations, and may be fractional.

    Args:
        optimizer: The optimizer or its wrapper.
        step_size: The length of one decay period.
        gamma: The decay over one period, in (0, 1].
        warmup: The length of the warmup; 0 for none.
        start_factor: The share of the LR that the warmup starts from, in [0, 1].
        staircase: Whether to decay once per period, or smoothly.
        begin: The step at which the schedule starts.
        end: The step at which it stops. The Runner fills in the length of the run.
        last_step: The step before the first one, to continue without a saved state.
        by_epoch: Whether a step is an epoch or an iteration.
        verbose: Whether to log each change.
    """

    _period_option = 'step_size'

    def __init__(
        self,
        optimizer: Any,
        *,
        step_size: float,
        gamma: float = 0.97,
        warmup: float = _DEFAULT_WARMUP,
        start_factor: float = 0.0,
        staircase: bool = True,
        begin: float = 0,
        end: float = INF,
        last_step: int = -1,
        by_epoch: bool = True,
        verbose: bool = False,
    ) -> None:
        by_epoch = parse_flag(by_epoch, 'by_epoch')
        self.step_size = _number('step_size', step_size, 'above 0')
        self.gamma = _number('gamma', gamma, 'in (0, 1]')
        self.start_factor = _number('start_factor', start_factor, 'in [0, 1]')
        self.staircase = parse_flag(staircase, 'staircase')
        self.warmup, begin, end = _span(warmup, begin, end, by_epoch)
        super().__init__(optimizer, begin, end, last_step, by_epoch, verbose)

    def curve(self, t: float) -> float:
        """The share of the peak LR, ``t`` steps after ``begin``."""
        return warmup_exponential(
            t,
            warmup=self.warmup,
            start_factor=self.start_factor,
            step_size=self.step_size,
            gamma=self.gamma,
            staircase=self.staircase,
        )


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_WarmupLR):
    """A linear warmup, then a cosine decay that stays on its floor.

    With ``t`` counted from ``begin`` and ``r = eta_min_ratio``, each param group's LR is
    multiplied by::

        start_factor + (1 - start_factor) * t / warmup            while t < warmup
        r + (1 - r) * (1 + cos(pi * (t - warmup) / T_max)) / 2    for the next T_max steps
        r                                                         afterwards

    Lengths are in epochs if ``by_epoch``, otherwise in iterations, and may be fractional.

    Args:
        optimizer: The optimizer or its wrapper.
        T_max: The length of the decay. By default ``end - begin - warmup``.
        warmup: The length of the warmup; 0 for none.
        start_factor: The share of the LR that the warmup starts from, in [0, 1].
        eta_min_ratio: The share of the LR that the decay ends on, in [0, 1].
        begin: The step at which the schedule starts.
        end: The step at which it stops. The Runner fills in the length of the run.
        last_step: The step before the first one, to continue without a saved state.
        by_epoch: Whether a step is an epoch or an iteration.
        verbose: Whether to log each change.
    """

    _period_option = 'T_max'

    def __init__(
        self,
        optimizer: Any,
        *,
        T_max: float | None = None,
        warmup: float = _DEFAULT_WARMUP,
        start_factor: float = 0.0,
        eta_min_ratio: float = 0.0,
        begin: float = 0,
        end: float = INF,
        last_step: int = -1,
        by_epoch: bool = True,
        verbose: bool = False,
    ) -> None:
        by_epoch = parse_flag(by_epoch, 'by_epoch')
        self.start_factor = _number('start_factor', start_factor, 'in [0, 1]')
        self.eta_min_ratio = _number('eta_min_ratio', eta_min_ratio, 'in [0, 1]')
        self.warmup, begin, end = _span(warmup, begin, end, by_epoch)
        if is_unset(T_max):
            self.T_max = end - begin - self.warmup
            if end == INF:
                self._warn('has neither end nor T_max, so the LR will not decay.')
        else:
            self.T_max = _number('T_max', T_max, 'above 0')
        super().__init__(optimizer, begin, end, last_step, by_epoch, verbose)

    def curve(self, t: float) -> float:
        """The share of the peak LR, ``t`` steps after ``begin``."""
        return warmup_cosine(
            t,
            warmup=self.warmup,
            start_factor=self.start_factor,
            period=self.T_max,
            floor=self.eta_min_ratio,
        )
