"""Why an attempt at a step is given up."""


class CannotRecoverError(Exception):
    """Retrying this step would not be sound. The message completes "..., and "."""


class StartOverError(Exception):
    """Leaves a step that is to be run in another way. Recovery undoes the attempt as it passes."""

    is_undone = False
