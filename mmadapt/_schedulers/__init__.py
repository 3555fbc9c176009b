"""The warmup schedulers and their curves."""
