"""Measuring memory, limiting it, and recognising its end."""
