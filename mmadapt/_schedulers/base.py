"""An mmengine LR scheduler that follows a closed-form curve and still composes with others."""

from __future__ import annotations

import logging
import math
from typing import Any

from mmengine.logging import print_log
from mmengine.optim import _ParamScheduler

from mmadapt._core.errors import AdaptError
from mmadapt._schedulers.muted_lr import MutedLR

ITERATION_LOOP_HINT = (
    'An iteration-based loop counts as one epoch: there, set by_epoch=False and give lengths in '
    'iterations.'
)
_STATE_KEYS = ('step', 'last_step', 'factor', 'peak_lrs', 'lrs')


class CurveScheduler(_ParamScheduler):
    """Sets each group's LR to ``peak * curve(t)``, so that no error builds up from step to step.

    The peak is the group's LR when the schedule begins. Whenever something else has changed the LR
    since the last step, the peak moves in proportion, which is how stock schedulers compose.
    """

    def __init__(
        self,
        optimizer: Any,
        begin: float,
        end: float,
        last_step: int,
        by_epoch: bool,
        verbose: bool,
    ) -> None:
        if by_epoch and end == 1:
            if self.curve(0) == 0:
                raise AdaptError(
                    'warmup with end=1 and by_epoch=True would hold the LR at 0 for the whole '
                    f'run. Set convert_to_iter_based=True. {ITERATION_LOOP_HINT}'
                )
            self._warn(f'lasts one epoch, so the LR never moves. {ITERATION_LOOP_HINT}')
        groups = getattr(optimizer, 'param_groups', [])
        self._head_start = last_step + 1
        self._peaks = [group.get('initial_lr', group['lr']) for group in groups]
        self._factor = 1.0
        if last_step >= 0 and self._peaks != [group['lr'] for group in groups]:
            self._factor = self.curve(math.ceil(begin) - begin + last_step)
        super().__init__(optimizer, 'lr', begin, end, last_step, by_epoch, verbose)

    def curve(self, t: float) -> float:
        """The share of the peak LR, ``t`` steps after ``begin``."""
        raise NotImplementedError

    @property
    def steps_taken(self) -> int:
        """Steps since the start of the run, whether or not this schedule was active."""
        return self._global_step

    def state_dict(self) -> dict[str, Any]:
        """The position on the curve, in plain values. The curve itself comes from the config."""
        return dict(
            step=self._global_step,
            last_step=self.last_step,
            factor=float(self._factor),
            peak_lrs=[float(peak) for peak in self._current_peaks()],
            lrs=[float(group['lr']) for group in self.optimizer.param_groups],
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go back to a saved position and its LRs, even if the optimizer was not restored."""
        groups = self.optimizer.param_groups
        name = type(self).__name__
        if missing := [key for key in _STATE_KEYS if key not in state_dict]:
            raise AdaptError(
                f'{name} cannot resume from the state of another kind of scheduler (it lacks '
                f'{", ".join(missing)}). Resume with the param_scheduler that wrote the '
                'checkpoint, or take only its weights with load_from.'
            )
        if len(state_dict['lrs']) != len(groups):
            raise AdaptError(
                f'{name} was saved with {len(state_dict["lrs"])} param groups, and the optimizer '
                f'has {len(groups)}. Resume with the paramwise_cfg that wrote the checkpoint.'
            )
        self._global_step = state_dict['step']
        self.last_step = state_dict['last_step']
        self._factor = state_dict['factor']
        self._peaks = list(state_dict['peak_lrs'])
        for group, lr, peak in zip(groups, state_dict['lrs'], self._peaks):
            if self._is_muting():
                group['lr'] = MutedLR(lr, peak)
            elif group['lr'] != lr:  # An equal LR may be one that another warmup has muted.
                group['lr'] = lr
        self._last_value = [group['lr'] for group in groups]

    def _get_value(self) -> list[float]:
        self._peaks = self._current_peaks()
        self._factor = self.curve(self._position())
        if self._is_muting():
            return [MutedLR(0.0, getattr(peak, 'unmuted', peak)) for peak in self._peaks]
        return [peak * self._factor for peak in self._peaks]

    def _warn(self, problem: str) -> None:
        print_log(f'{type(self).__name__} {problem}', logger='current', level=logging.WARNING)

    def _position(self) -> float:
        return self._global_step - self.begin + self._head_start

    def _is_muting(self) -> bool:
        # Only the start of a warmup is a 0 that the curve rises from.
        return self._factor == 0 and self._position() == 0

    def _current_peaks(self) -> list[float]:
        lrs = [group['lr'] for group in self.optimizer.param_groups]
        # A group that was added during the run has its own LR as its peak.
        return [*map(self._peak_behind, lrs, self._peaks), *lrs[len(self._peaks) :]]

    def _peak_behind(self, lr: float, peak: float) -> float:
        if isinstance(lr, MutedLR):
            return lr / self._factor if self._factor else lr.unmuted
        if lr == peak * self._factor:
            return peak
        return lr / self._factor if self._factor else lr
