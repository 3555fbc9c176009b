"""Keeping a run through signals, lost workers, NaN, bad samples and short host memory."""
