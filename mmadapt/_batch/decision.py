"""The decision, as it is stored in auto_batch_size.json and in every checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.pace import Pace
from mmadapt._core.search import Trial

VERSION = 2
_SINCE_VERSION_2 = (
    'recipe',
    'plan',
    'plans',
    'differences',
    'rules',
    'options',
    'source',
    'loading',
)
# Two configs that agree in these count their lengths and LRs alike.
_UNITS = ('configured_batch_size', 'scale', 'lr_factor', 'source')
_IN_MARK = (*_UNITS, 'mode', 'batch_size', 'world_size', 'limited_by', 'recipe', 'plan', 'rules')


@dataclass
class Decision:
    """See docs/reference/probe.md for the fields. Released ones keep their names and meanings."""

    mode: str
    configured_batch_size: int
    batch_size: int
    scale: float
    lr_factor: float
    memory_limit_bytes: int | None
    limited_by: str
    world_size: int
    trials: list[Trial] = field(default_factory=list)
    ceiling_bytes: int | None = None
    validation: dict[str, Any] | None = None
    changes: list[dict[str, Any]] = field(default_factory=list)
    recipe: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    plans: list[dict[str, Any]] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    rules: dict[str, Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    source: dict[str, Any] | None = None
    version: int = VERSION
    loading: dict[str, Any] | None = None

    def to_plain(self) -> dict[str, Any]:
        later = _SINCE_VERSION_2 if self.version == 1 else ()
        return {
            'version': self.version,
            **{k: v for k, v in asdict(self).items() if k not in later},
        }

    def to_mark(self) -> dict[str, Any]:
        """What an adapted config says of itself. It is enough to adapt the original again."""
        return {name: value for name in _IN_MARK if (value := getattr(self, name)) is not None}

    @classmethod
    def from_mark(cls, mark: Mapping[str, Any]) -> Decision:
        return cls(memory_limit_bytes=None, **{k: v for k, v in mark.items() if k in _IN_MARK})

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Decision:
        if plain.get('version') not in range(1, VERSION + 1):
            raise AdaptError(
                f"The checkpoint's batch-size record has version {plain.get('version')!r}, and "
                f'this mmadapt reads up to version {VERSION}. Upgrade mmadapt to resume it.'
            )
        known = {each.name: plain[each.name] for each in fields(cls) if each.name in plain}
        return cls(**{**known, 'trials': [Trial(**trial) for trial in plain['trials']]})


def units_of(mark: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What tells one adaptation from another. ``None`` is a config as its user wrote it."""
    return {name: mark.get(name) for name in _UNITS} if mark else None


@dataclass(frozen=True)
class Feeding:
    """How the loaders will keep up with the device. A pace is None if it could not be timed.

    Attributes:
        limit: What keeps the training loader from having more workers.
        adds_fast_pipeline: Whether FastPipelineHook has made it faster; None if it was not tried.
    """

    train: Pace | None = None
    val: Pace | None = None
    limit: str = 'num_workers'
    adds_fast_pipeline: bool | None = None

    @property
    def workers(self) -> dict[str, int]:
        paces = dict(train=self.train, val=self.val)
        return {loop: pace.workers for loop, pace in paces.items() if pace}

    def to_plain(self) -> dict[str, Any] | None:
        if self.train is None:
            return None
        fast = bool(self.adds_fast_pipeline)
        return dict(num_workers=self.workers, cores=self.train.cores, adds_fast_pipeline=fast)


@dataclass(frozen=True)
class Choice:
    """A decision, with what the probe learnt on the way that is not stored."""

    decision: Decision
    samples_per_second: float
    batches_vary: bool
    loader_options: dict[str, Any] = field(default_factory=dict)
    configured_samples_per_second: float | None = None
    feeding: Feeding = field(default_factory=Feeding)
    val_loader_options: dict[str, Any] = field(default_factory=dict)
    origin: str = ''  # where the global batch comes from, in words
