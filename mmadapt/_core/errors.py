"""The exception that tells a user's mistake from a bug."""


class AdaptError(ValueError):
    """A failure that the user can fix. The command line shows its message and no traceback."""
