"""Not built yet."""


class AutoBatchSizeHook:
    """Not built yet."""
