"""The options of FaultToleranceHook, as a config or a command line spells them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import is_unset

_ON_NAN = ('stop', 'skip', 'rollback', 'ignore')
_NUMBER = r'(\d+(?:\.\d+)?)'
_DURATIONS = (
    re.compile(rf'(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?'),
    re.compile(r'(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)'),
    re.compile(rf'()()(){_NUMBER}'),
)


@dataclass(frozen=True)
class Options:
    """Times are in seconds. A ``worker_timeout`` of None follows the run's own waits."""

    max_time: float
    on_nan: str
    max_bad_samples: int
    worker_timeout: float | None

    @classmethod
    def parse(
        cls, *, max_time: Any, on_nan: Any, max_bad_samples: Any, worker_timeout: Any
    ) -> Options:
        if str(on_nan).strip().lower() not in _ON_NAN:
            raise AdaptError(
                f"on_nan={on_nan!r} is unknown. Give 'stop', 'skip', 'rollback' or 'ignore'."
            )
        if not str(max_bad_samples).isdecimal():
            raise AdaptError(f'max_bad_samples={max_bad_samples!r} must be a whole number from 0.')
        is_auto = str(worker_timeout).strip().lower() == 'auto'
        return cls(
            parse_seconds(max_time, 'max_time'),
            on_nan.strip().lower(),
            int(max_bad_samples),
            None if is_auto else parse_seconds(worker_timeout, 'worker_timeout'),
        )


def parse_seconds(value: Any, option: str) -> float:
    """Infinite for None. ``'11:30'`` is refused, since Slurm reads that as minutes and seconds."""
    if is_unset(value):
        return math.inf
    for pattern in _DURATIONS:
        if match := pattern.fullmatch(str(value).strip().lower()):
            parts = zip(match.groups(), (86400, 3600, 60, 1))
            if seconds := sum(float(part or 0) * unit for part, unit in parts):
                return seconds
    raise AdaptError(
        f"{option}={value!r} is not a length of time. Give '11h30m', '11:30:00' or a number of "
        'seconds above 0.'
    )
