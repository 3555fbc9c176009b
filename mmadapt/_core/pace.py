"""How fast samples pass through a loader and a device, and how many workers that takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

# Samples differ in cost, and a device that waits loses more than a spare worker costs.
_HEADROOM = 1.25
# A worker that is off the CPU for less than this is taken to need a whole core.
_LEAST_WAITING_SHARE = 0.2


@dataclass(frozen=True)
class Cost:
    """What one sample takes, on the clock and of the host's processors."""

    seconds: float
    cpu_seconds: float

    def times(self, factor: float) -> Cost:
        return Cost(self.seconds * factor, self.cpu_seconds * factor)

    @property
    def waiting_seconds(self) -> float:
        return max(self.seconds - self.cpu_seconds, 0.0)


@dataclass(frozen=True)
class Pace:
    """One rank's steps, fed by its loader.

    Attributes:
        load: In one worker.
        cores: Those that the rank has for its steps and its workers together.
    """

    step: Cost
    load: Cost
    workers: int
    cores: float

    @property
    def loader_seconds(self) -> float:
        """The time between two samples of a loader that never has to wait for the device."""
        return max(self.load.seconds / max(self.workers, 1), self.load.cpu_seconds / self.cores)

    @property
    def seconds(self) -> float:
        """The time between two samples in the run."""
        if not self.workers:
            return self.step.seconds + self.load.seconds
        shared = (self.step.cpu_seconds + self.load.cpu_seconds) / self.cores
        return max(self.step.seconds, self.loader_seconds, shared)

    @property
    def is_starved(self) -> bool:
        return self.loader_seconds > self.step.seconds

    @property
    def workers_needed(self) -> int:
        """The fewest that keep the device busy, given enough cores."""
        return max(math.ceil(_HEADROOM * self.load.seconds / self.step.seconds), 1)

    @property
    def workers_for_the_cores(self) -> int:
        """As many as keep all cores busy. One that waits for storage leaves its core to others."""
        waits = self.load.waiting_seconds > _LEAST_WAITING_SHARE * self.load.seconds
        per_core = self.load.seconds / max(self.load.cpu_seconds, 1e-9) if waits else 1
        return max(math.floor(self.cores * per_core + 0.5), 1)
