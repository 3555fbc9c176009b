"""Recovery from running out of memory in the middle of a run."""
