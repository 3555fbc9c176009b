"""A simulated GPU, and the seeded training jobs that peers.py runs on it."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

GIB = 2**30
SAMPLES = 50_000
RUN_STEPS = 2_000
# Some searches can circle for ever on noisy readings.
MAX_TRIALS = 200

KINDS = (
    'affine',
    'convex',
    'stepped',
    'noisy',
    'configured too large',
    'configured too small',
    'half the card taken',
    'only size 1 fits',
    'late heavy batches',
)
# No search can see these coming, so they are reported apart from the totals.
UNFORESEEABLE = 'late heavy batches, not annotated'


@dataclass(frozen=True)
class Case:
    """One training job on one card. Memory is in bytes."""

    name: str
    card: float
    available: float  # the card, less what another process holds
    resident: float  # weights and optimizer state, which stay between steps
    fixed: float  # the resident part, and workspaces that do not depend on the batch
    activations: Callable[[int], float]
    configured: int
    noise: float = 0.0  # each step needs up to this share more, or less
    heavy: float = 1.0  # the activations of the heaviest batch, against an ordinary one
    heavy_step: int = -1
    annotated: bool = False  # whether the annotations reveal the heaviest batch


class NoAnswerError(Exception):
    """The search did not end."""


class Device:
    """Runs the steps of one case, and counts what a search costs."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.trials = self.samples = self.ooms = self.peak = 0
        self._rng = random.Random(case.name)

    def begin_trial(self) -> None:
        self.trials += 1
        self.peak = 0
        if self.trials > MAX_TRIALS:
            raise NoAnswerError

    def step(self, size: int, *, heaviest: bool = False) -> None:
        case = self.case
        need = case.fixed + case.activations(size) * (case.heavy if heaviest else 1)
        need = int(need * (1 + self._rng.uniform(-case.noise, case.noise)))
        self.samples += size
        self.peak = max(self.peak, min(need, int(case.available)))
        if need > case.available:
            self.ooms += 1
            raise RuntimeError('CUDA out of memory. This device is simulated.')

    def train(self, size: int) -> None:
        """A whole run. It meets the same noise whichever search came before it."""
        self._rng = random.Random(f'{self.case.name} run')
        for step in range(RUN_STEPS):
            self.step(size, heaviest=step == self.case.heavy_step)


def draw_case(kind: str, seed: int) -> Case:
    rng = random.Random(f'{kind} {seed}')
    card = rng.choice([8, 12, 16, 24, 40, 80]) * GIB
    available = card / 2 if kind == 'half the card taken' else card
    fixed = available * rng.uniform(0.03, 0.4)
    room = available - fixed
    # The size at which an ordinary batch would fill the memory.
    full = 2 ** rng.uniform(3, 10)
    octaves = {'configured too large': (1, 3), 'configured too small': (-5, -2)}.get(kind, (-3, 1))
    case = Case(
        name=f'{kind} {seed}',
        card=card,
        available=available,
        resident=fixed * rng.uniform(0.6, 1),
        fixed=fixed,
        activations=lambda size: room * size / full,
        configured=2 ** max(round(math.log2(full) + rng.uniform(*octaves)), 1),
    )
    if kind == 'convex':
        bent, power = rng.uniform(0.1, 0.8), rng.uniform(1.2, 3)
        return replace(
            case,
            activations=lambda size: (
                room * ((1 - bent) * size / full + bent * (size / full) ** power)
            ),
        )
    if kind == 'stepped':
        # Memory comes in blocks, and from some size on a kernel takes a larger workspace.
        block, jump, jump_at = rng.uniform(0.01, 0.1), rng.uniform(0, 0.15), rng.uniform(0.1, 0.9)

        def stepped(size: int) -> float:
            share = size / full + (jump if size / full > jump_at else 0)
            return room * block * math.ceil(share / block)

        return replace(case, activations=stepped)
    if kind == 'noisy':
        return replace(case, noise=rng.uniform(0.01, 0.05))
    if kind == 'only size 1 fits':
        one = rng.uniform(0.52 * room, 0.9 * available - fixed)
        return replace(case, activations=lambda size: one * size, configured=2 ** rng.randint(1, 4))
    if kind.startswith('late heavy batches'):
        return replace(
            case,
            heavy=rng.uniform(1.1, 1.8),
            heavy_step=rng.randrange(100, RUN_STEPS),
            annotated=kind != UNFORESEEABLE,
        )
    return case


def worked_examples() -> list[Case]:
    """A 24 GiB card, and a job that needs 2 GiB and a fixed amount per sample."""

    def example(name: str, available: float, largest: int, configured: int) -> Case:
        each = (available - 2 * GIB) / (largest + 1e-6)
        return Case(name, 24 * GIB, available, 2 * GIB, 2 * GIB, lambda n: each * n, configured)

    return [
        example('Grow from 16; 220 would fit', 24 * GIB, 220, 16),
        example('Shrink from 64; 22 would fit', 24 * GIB, 22, 64),
        example('Half the card taken; from 16; 100 would fit', 12 * GIB, 100, 16),
    ]
