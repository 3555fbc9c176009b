"""Not built yet."""


class OOMRecoveryHook:
    """Not built yet."""
