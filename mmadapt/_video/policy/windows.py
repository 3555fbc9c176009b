"""How many epochs one decode serves.

A sample made now for a later epoch is held until then. A video decoded once for L epochs holds
(L - 1) / 2 records on average, so a budget of b epochs' worth of records buys windows of about
2b + 1 epochs, provided that the videos' windows do not all start together.
"""

from __future__ import annotations

import math

# Multiples of these, modulo 1, cover the unit interval evenly and independently of each other.
_GOLDEN = 0.6180339887498949
_PLASTIC = 0.7548776662466927


def mean_window(budget_epochs: float) -> float:
    """The mean window that holds ``budget_epochs`` records per sample, with whole-epoch windows.

    It is 2b + 1 where that is a whole number, and a little less in between.
    """
    short = math.floor(2 * budget_epochs + 1)
    longer_share = short * (budget_epochs - (short - 1) / 2) / (short - budget_epochs)
    return short + longer_share


def window_in_run(budget_epochs: float, reads: float) -> float:
    """The mean window of a sample that is read this often: all of them, if the budget holds it."""
    return reads if budget_epochs >= reads - 1 else min(reads, mean_window(budget_epochs))


def phase(sample: int) -> float:
    """The sample's place in [0, 1). Any run of samples is spread evenly."""
    return sample * _GOLDEN % 1


def window_length(sample: int, epoch: int, window: float, *, cold: bool) -> int:
    """How many epochs, from ``epoch`` on, a decode of this sample's video should serve.

    Args:
        sample: The sample's index.
        epoch: The epoch that has no record.
        window: The result of ``mean_window``.
        cold: Whether this is the run's first epoch, in which every video is decoded.
    """
    offset = phase(sample)
    boundary = (math.floor(epoch / window + offset) + 1 - offset) * window
    length = max(1, math.ceil(boundary) - epoch)
    if not cold and length <= window / 3:
        # The last window was cut short for want of room. Its stub is not worth a decode.
        return int(window + (sample + epoch) * _PLASTIC % 1)
    return length
