"""Drawing auto_batch_size.png."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mmadapt._batch.decision import Decision

_GIB = 2**30


def plot_trials(decision: Decision, path: Path) -> None:
    """Memory against batch size: the trials, their fitted line, the ceiling and the choice."""
    # Not pyplot, which would pick a backend for the whole process.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(6.4, 4), dpi=110, layout='tight')
    axes = figure.subplots()
    limit, ceiling = (decision.memory_limit_bytes or 0) / _GIB, (decision.ceiling_bytes or 0) / _GIB
    measured = [
        (t.batch_size, t.peak_bytes / _GIB, t.fits) for t in decision.trials if t.peak_bytes
    ]
    right = 1.1 * max(trial.batch_size for trial in decision.trials)
    if 1 < len(measured) == len({size for size, *_ in measured}):  # Remedies repeat a size.
        sizes, peaks, _ = zip(*measured)
        line = np.polynomial.Polynomial.fit(sizes, peaks, 1)
        axes.plot([0, right], [line(0), line(right)], color='grey', lw=1, label='fitted line')
    groups = (
        ('fits', 'o', 'tab:blue', [(size, peak) for size, peak, fits in measured if fits]),
        (
            'over the ceiling',
            's',
            'tab:orange',
            [(s, peak) for s, peak, fits in measured if not fits],
        ),
        (
            'could not run',
            'x',
            'tab:red',
            [(t.batch_size, limit) for t in decision.trials if not t.peak_bytes],
        ),
    )
    for label, marker, color, points in groups:
        if points:
            axes.plot(*zip(*points), marker, color=color, label=label)
    axes.axhline(ceiling, color='tab:red', ls='--', lw=1, label=f'ceiling, {ceiling:.2f} GiB')
    chosen = decision.plan['piece_size'] if decision.plan else decision.batch_size
    axes.axvline(chosen, color='tab:green', lw=1, label=f'chosen, {chosen}')
    axes.set(xlabel='samples in a forward pass', ylabel='peak memory (GiB)', xlim=(0, right))
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title(
        f'Batch size {decision.configured_batch_size} \N{RIGHTWARDS ARROW} {decision.batch_size}, '
        f'limited by {decision.limited_by}'
    )
    axes.legend(loc='best')
    figure.savefig(path)
