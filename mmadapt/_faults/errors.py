"""How a run stops."""


class FaultError(RuntimeError):
    """The run could not go on. Says where, why, and what was saved."""


class Stop(BaseException):
    """Carries a stop out of the loop, past any ``except Exception``, to where the run is saved.

    Attributes:
        status: The exit status where every rank stops in order. None for one rank's failure.
    """

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status
