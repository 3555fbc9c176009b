"""Measuring steps on the heaviest batches, and leaving no trace."""
