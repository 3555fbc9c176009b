"""Calls of a model's or a metric's step that can be attempted several times."""
