"""The options of AutoBatchSizeHook, checked and in one spelling."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.recipe_batch import CONFIGURED, LARGEST_BATCH
from mmadapt._core.rulebook import parse_rules
from mmadapt._core.scaling import LR_EXPONENTS
from mmadapt._core.sizes import is_unset, parse_bytes

# The modes that fix a global batch, and run it in pieces.
RECIPE_MODES = ('auto', 'exact', 'finetune')


@dataclass(frozen=True)
class Options:
    mode: str
    memory_limit: int | None
    memory_fraction: float
    min_batch_size: int
    max_batch_size: int | None
    multiple_of: int
    max_scale: float | None
    lr_scaling: str
    base_batch_size: int | None
    rules: dict[str, dict[str, str]] = field(default_factory=dict)
    keeps_configured: bool = False
    num_workers: int | str = 'auto'

    @property
    def remedy(self) -> str:
        """That of the OOMRecoveryHook which the mode adds."""
        return 'exact' if self.mode == 'exact' else 'auto'

    @classmethod
    def parse(cls, **typed: Any) -> Options:
        """Raise an AdaptError that names the first bad option, its value and what is allowed."""

        def optional(name: str, read: Any) -> Any:
            return None if is_unset(typed[name]) else read(typed[name], name)

        keeps_configured = str(typed['base_batch_size']).strip().lower() == CONFIGURED
        options = cls(
            mode=_choice(typed['mode'], 'mode', (*RECIPE_MODES, 'full', 'safe', 'none')),
            memory_limit=optional('memory_limit', parse_bytes),
            memory_fraction=_fraction(typed['memory_fraction'], 'memory_fraction'),
            min_batch_size=optional('min_batch_size', whole_number) or 1,
            max_batch_size=optional('max_batch_size', whole_number),
            multiple_of=optional('multiple_of', whole_number) or 1,
            max_scale=optional('max_scale', _scale),
            lr_scaling=_choice(typed['lr_scaling'], 'lr_scaling', LR_EXPONENTS),
            base_batch_size=None if keeps_configured else optional('base_batch_size', _base),
            rules=parse_rules(typed.get('rules')),
            keeps_configured=keeps_configured,
            num_workers=_workers(typed.get('num_workers', 'auto')),
        )
        smallest = -(-options.min_batch_size // options.multiple_of) * options.multiple_of
        if options.max_batch_size is not None and options.max_batch_size < smallest:
            raise AdaptError(
                f'max_batch_size={typed["max_batch_size"]!r} must be at least {smallest}, given '
                f'min_batch_size={options.min_batch_size} and multiple_of={options.multiple_of}.'
            )
        return options


def _choice(value: Any, name: str, allowed: Collection[str]) -> str:
    word = 'none' if is_unset(value) else str(value).strip().lower()
    if word not in allowed:
        raise AdaptError(f'{name}={value!r} must be one of {", ".join(map(repr, allowed))}.')
    return word


def _number(value: Any) -> float:
    """The value as a number, or NaN, which fails every comparison."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool):
            return float(value)
    return float('nan')


def whole_number(value: Any, name: str) -> int:
    number = _number(value)
    if not (number >= 1 and number.is_integer()):
        raise AdaptError(f'{name}={value!r} must be a whole number of at least 1, or None.')
    return int(number)


def _base(value: Any, name: str) -> int:
    number = _number(value)
    if not (1 <= number <= LARGEST_BATCH and number.is_integer()):
        raise AdaptError(
            f'{name}={value!r} must be a whole number of at least 1 and at most {LARGEST_BATCH:,}, '
            f'{CONFIGURED!r} or None. It counts the samples in one update.'
        )
    return int(number)


def _workers(value: Any) -> int | str:
    word = CONFIGURED if is_unset(value) else str(value).strip().lower()
    if word in ('auto', CONFIGURED):
        return word
    if not (_number(value) >= 0 and _number(value).is_integer()):
        raise AdaptError(
            f"num_workers={value!r} must be 'auto', {CONFIGURED!r} or a whole number of at least 0."
        )
    return int(_number(value))


def positive_number(value: Any, name: str) -> float:
    if not 0 < _number(value) < float('inf'):
        raise AdaptError(f'{name}={value!r} must be a number above 0.')
    return _number(value)


def _fraction(value: Any, name: str) -> float:
    number = _number(value)
    if not 0 < number <= 1:
        raise AdaptError(f'{name}={value!r} must be above 0 and at most 1, such as 0.9.')
    return number


def _scale(value: Any, name: str) -> float | None:
    number = _number(value)
    if not number >= 1:
        raise AdaptError(f'{name}={value!r} must be a number of at least 1, or None for no limit.')
    return None if number == float('inf') else number
