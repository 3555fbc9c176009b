"""What a run changes in its model, hooks and data set, and mmengine's checkpoints leave out."""
