"""Not built yet."""


class WarmupCosineLR:
    """Not built yet."""


class WarmupExponentialLR:
    """Not built yet."""
