"""Reading batches from workers that may die or hang, and from files that may be damaged."""
