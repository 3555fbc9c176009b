"""The modes that keep the recipe's global batch."""
