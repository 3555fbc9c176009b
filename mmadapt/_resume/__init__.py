"""Taking a run up from its checkpoint."""
