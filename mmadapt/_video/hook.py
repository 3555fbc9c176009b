"""Not built yet."""


class FrameCacheHook:
    """Not built yet."""
