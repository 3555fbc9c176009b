"""Why a step cannot be attempted again."""


class CannotRecoverError(Exception):
    """Retrying this step would not be sound. The message completes "..., and "."""
