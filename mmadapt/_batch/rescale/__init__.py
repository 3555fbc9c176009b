"""The modes that change the batch and rescale the recipe."""
