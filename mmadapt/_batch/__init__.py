"""Choosing the batch size, and surviving when memory runs out anyway."""
