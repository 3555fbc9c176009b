"""Decoding video ahead of time into a bounded cache."""
