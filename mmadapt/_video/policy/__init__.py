"""What to keep: the budget, and the epochs that one decode serves."""
