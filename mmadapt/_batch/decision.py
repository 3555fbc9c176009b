"""The decision, as it is stored in auto_batch_size.json and in every checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from mmadapt._core.errors import AdaptError
from mmadapt._core.search import Trial

VERSION = 2
# A reader of version 1 would resume a planned run without its plan.
_SINCE_VERSION_2 = ('recipe', 'plan', 'plans', 'differences')
META_KEY = 'mmadapt'


@dataclass
class Decision:
    """See docs/batch-size.md for the fields. Released ones keep their names and meanings."""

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

    def to_plain(self) -> dict[str, Any]:
        if self.plan is not None:
            return {'version': VERSION, **asdict(self)}
        return {
            'version': 1,
            **{k: v for k, v in asdict(self).items() if k not in _SINCE_VERSION_2},
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Decision:
        if plain.get('version') not in range(1, VERSION + 1):
            raise AdaptError(
                f"The checkpoint's batch-size record has version {plain.get('version')!r}, and "
                f'this mmadapt reads up to version {VERSION}. Upgrade mmadapt to resume it.'
            )
        known = {each.name: plain[each.name] for each in fields(cls) if each.name in plain}
        return cls(**{**known, 'trials': [Trial(**trial) for trial in plain['trials']]})


@dataclass(frozen=True)
class Choice:
    """A decision, with what the probe learnt on the way that is not stored."""

    decision: Decision
    samples_per_second: float
    batches_vary: bool
    loader_options: dict[str, Any] = field(default_factory=dict)
    configured_samples_per_second: float | None = None
