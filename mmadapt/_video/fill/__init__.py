"""Filling the cache ahead of a run."""
