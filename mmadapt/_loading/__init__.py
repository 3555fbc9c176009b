"""Making image samples, and bringing batches to the main process, for less CPU."""
