"""The options of FaultToleranceHook, as a config or a command line spells them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.sizes import is_unset

_ON_NAN = ('stop', 'skip', 'rollback', 'ignore')
_NUMBER = r'(\d+(?:\.\d+)?(?:e\+?\d+)?)'
_UNITS = ('d|days?', 'h|hrs?|hours?', 'm|mins?|minutes?', 's|secs?|seconds?')
# Each gives days, hours, minutes and seconds.
_DURATIONS = (
    re.compile(''.join(rf'(?:{_NUMBER} ?(?:{unit}),? *)?' for unit in _UNITS)),
    re.compile(r'(?:(\d+)(?:[-:]| days?, ))?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)'),
    re.compile(r'(\d+)-(\d+)(?::([0-5]\d))?()'),  # as in Slurm
    re.compile(rf'()()(){_NUMBER}'),
)
# Other tools read a bare number as hours or minutes, and no job is meant to be this short.
_LEAST_BARE_MAX_TIME = 300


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
        is_auto = str(worker_timeout).strip().lower() == 'auto'
        return cls(
            parse_max_time(max_time, 'max_time'),
            on_nan.strip().lower(),
            _parse_count(max_bad_samples, 'max_bad_samples'),
            None if is_auto else parse_seconds(worker_timeout, 'worker_timeout'),
        )


def parse_max_time(value: Any, option: str) -> float:
    seconds = parse_seconds(value, option)
    if seconds < _LEAST_BARE_MAX_TIME and re.fullmatch(_NUMBER, text := str(value).strip()):
        raise AdaptError(
            f"{option}={text} would be {text} seconds. Give its unit: '{text}h', '{text}m' or "
            f"'{text}s'."
        )
    return seconds


def parse_seconds(value: Any, option: str) -> float:
    """Infinite for None. A ``timedelta`` prints as one of the forms, and so may be given too."""
    text = str(value).strip().lower()
    if is_unset(value) or text in ('inf', 'infinite', 'unlimited'):
        return math.inf
    for pattern in _DURATIONS:
        if match := pattern.fullmatch(text):
            parts = zip(match.groups(), (86400, 3600, 60, 1))
            if seconds := sum(float(part or 0) * unit for part, unit in parts):
                return seconds
    if match := re.fullmatch(r'(\d+):([0-5]\d)', text):
        raise AdaptError(
            f'{option}={value!r} is not a length of time that all read alike: Slurm means minutes '
            f"and seconds by it. Give '{match[1]}h{match[2]}m' or '{match[1]}m{match[2]}s'."
        )
    raise AdaptError(
        f"{option}={value!r} is not a length of time. Give '11h30m', '11:30:00', a number of "
        'seconds above 0, or None for no limit.'
    )


def _parse_count(value: Any, option: str) -> int:
    text = str(value).strip()
    if not re.fullmatch(_NUMBER, text) or not float(text).is_integer():
        raise AdaptError(f'{option}={value!r} must be a number of samples, such as 0 or 20.')
    return int(float(text))
